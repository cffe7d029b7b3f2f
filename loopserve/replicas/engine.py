"""Implements `EngineProtocol` on several replicas."""

import os
import weakref
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import as_completed, wait
from contextlib import suppress
from dataclasses import fields, replace
from functools import cached_property
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from loopserve.config import EngineConfig
from loopserve.engine.base import BaseEngine, takes_turns
from loopserve.engine.protocol import ModelInfo, NamedTensors
from loopserve.engine.request import Request
from loopserve.engine.suspend import checked_tags
from loopserve.engine.weight_sources import Loaded
from loopserve.errors import CheckpointError, ConfigError, EngineStateError, LoopserveError
from loopserve.outputs import EngineStats, RequestOutput
from loopserve.replicas.dispatch import Dispatcher
from loopserve.replicas.group import ReplicaGroup, ReplicaHandle, describe
from loopserve.replicas.messages import ReplicaStatus, serialize
from loopserve.settings.checks import Checker
from loopserve.system.extras import missing_extra
from loopserve.system.interrupts import interrupts_held

if TYPE_CHECKING:
    from loopserve.replicas.cluster import Cluster

_CLOSE_SECONDS = 10.0
_SAME_ON_ALL = ("record_bytes", "weight_version")

_check = Checker(ConfigError)


class ReplicatedEngine(BaseEngine):
    """Requests are checked and tokenised here, once, so every replica would run exactly the same tokens and settings.

    Suspends and updates happen only while no open request has started, so no request meets two versions of the weights.
    """

    def __init__(self, config: EngineConfig, replicas: int, address: str | None, timeout: float) -> None:
        replicas = _check.integer("replicas", replicas, 1)
        timeout = _check.number("timeout", timeout, 0, float("inf"), above=True)
        if address is not None and not isinstance(address, str):
            raise _check.refuse("ray_address", "a string", address)
        self._cluster = cluster = _open_cluster(config, replicas, address)
        self._group = group = ReplicaGroup(cluster.actors, timeout)
        self._release = weakref.finalize(self, _release, cluster, group, os.getpid())
        try:
            loaded = _load(group, config, cluster.device)
        except BaseException:
            cluster.close()
            self._release.detach()
            raise
        # Pools are sized from free memory, so they may differ. A request that fits the smallest can run anywhere.
        super().__init__(config, min(loaded, key=lambda info: info.capacity.records))
        self._dispatcher = Dispatcher(group, self.info.capacity.slots, self.tokenizer)

    def drain(self) -> list[RequestOutput]:
        """Nothing is left to wait for: replicas send whole samples, and a step returns each as it comes."""
        return []

    @property
    def is_suspended(self) -> bool:
        return any(status.is_suspended for status in self._statuses().values())

    @takes_turns
    def suspend(
        self,
        mode: str = "offload",
        *,
        weights: str | None = None,
        keep_graphs: bool = True,
        prefix_cache_bytes: int = 2**30,
    ) -> None:
        """If one replica refuses, those that this call suspended are resumed."""
        options = {"weights": weights, "keep_graphs": keep_graphs, "prefix_cache_bytes": prefix_cache_bytes}
        with interrupts_held():
            running = [member for member, status in self._statuses().items() if not status.is_suspended]
            answers = self._ask("suspend", mode, options)
            if any(answers.values()):
                self._ask("resume", None, members=[member for member in running if member in answers])
            _raise_refusal(answers)

    def resume(self, tags: Collection[str] | None = None) -> None:
        _raise_refusal(self._ask("resume", checked_tags(tags)))

    @takes_turns
    def update_weights(self, named_tensors: NamedTensors, keep_kv: bool = False) -> None:
        """Every step that could fail part way, or on only some replicas, runs before the first write.

        No open request has started, so there is no KV for `keep_kv` to keep.
        """
        _check.flag("keep_kv", keep_kv)
        self._require_idle()
        tensors = [self._cluster.share(tensor) for tensor in serialize(named_tensors, self.config, self._loaded)]
        if not tensors:
            raise CheckpointError("the update holds no weights")
        _raise_refusal(self._ask("check_weights", *tensors))
        self.resume(["weights"])
        with interrupts_held():
            answers = self._ask("update_weights", *tensors)
            if all(answers.values()):
                _raise_refusal(answers)
            for member, refusal in answers.items():
                if refusal:
                    self._group.drop(member, f"it refused weights that others took: {refusal}")

    @property
    def weights_complete(self) -> bool:
        return all(status.weights_complete for status in self._statuses().values())

    def reset_prefix_cache(self) -> None:
        self._ask("reset_prefix_cache")

    def stats(self) -> EngineStats:
        """The replicas' counts, added up."""
        each = self.stats_by_replica()
        counts = [item.name for item in fields(EngineStats) if item.type is int]
        sums = {name: sum(getattr(stats, name) for stats in each) for name in counts if name not in _SAME_ON_ALL}
        return replace(
            each[0], rows_per_depth=tuple(map(sum, zip(*(stats.rows_per_depth for stats in each), strict=True))), **sums
        )

    def stats_by_replica(self) -> list[EngineStats]:
        return [status.stats for status in self._statuses().values()]

    def check_health(self) -> None:
        super().check_health()
        self._group.require_members()

    def check_ready(self) -> None:
        _raise_refusal({member: status.refusal for member, status in self._statuses().items()})

    @takes_turns
    def close(self) -> None:
        self._out_of_service, self._requests = "the replicas are closed", {}
        with interrupts_held():
            self._release()

    @cached_property
    def _loaded(self) -> Loaded:
        """The replicas say what they loaded, since the model's name may have come to mean another folder or commit."""
        loaded: Loaded = next(iter(self._ask("loaded").values()))
        return loaded

    def _enqueue(self, request: Request) -> None:
        self._dispatcher.add(request)

    def _advance(self, before_wait: Callable[[], None] | None = None) -> None:
        self.check_health()
        if self._is_on_hold():
            self.check_ready()
        with self._critical():
            if before_wait is not None:
                before_wait()
            for request in self._dispatcher.advance():
                self._note_update(request)

    def _cancel(self, requests: Sequence[Request]) -> None:
        self._dispatcher.abort(requests)
        for request in requests:
            for sample in request.samples:
                if sample.finish_reason is None:
                    sample.finish("abort")

    def _is_on_hold(self) -> bool:
        return any(status.refusal for status in (self._dispatcher.statuses or self._statuses()).values())

    @takes_turns
    def _statuses(self) -> dict[ReplicaHandle, ReplicaStatus]:
        """Busy replicas are not interrupted: their latest reports are used instead."""
        self.check_health()
        if not self._dispatcher.has_started:
            self._dispatcher.statuses = self._ask("status")
        return {member: status for member, status in self._dispatcher.statuses.items() if member in self._group.members}

    @takes_turns
    def _ask(
        self, method: str, *arguments: object, members: list[ReplicaHandle] | None = None
    ) -> dict[ReplicaHandle, Any]:
        self._require_idle()
        self._dispatcher.statuses = {}
        with self._critical():
            answers = self._group.ask(method, *arguments, members=members)
        self.check_health()
        return answers

    def _require_idle(self) -> None:
        self.check_health()
        if self._dispatcher.has_started:
            raise EngineStateError("the replicas have unfinished requests")


def _open_cluster(config: EngineConfig, replicas: int, address: str | None) -> "Cluster":
    if find_spec("ray") is None:
        raise ConfigError(missing_extra("replicas need Ray", "ray"))
    from loopserve.replicas.cluster import Cluster

    return Cluster(config, replicas, address)


def _load(group: ReplicaGroup, config: EngineConfig, device: str) -> list[ModelInfo]:
    """Load the model on every replica. There is no time limit, as the model may have to be downloaded."""
    options = {item.name: getattr(config, item.name) for item in fields(config)} | {"device": device}
    if config.model != "demo" and (isinstance(config.model, os.PathLike) or os.path.lexists(config.model)):
        options["model"] = os.path.abspath(os.path.expanduser(config.model))  # a replica has another working folder
    loaded = []
    for call in as_completed([member.actor.call("load", options) for member in group.members]):
        if (error := call.exception()) is not None:
            raise EngineStateError(f"a replica could not start: {describe(error)}") from error
        if isinstance(info := call.result(), LoopserveError):
            raise info
        loaded.append(info)
    return loaded


def _raise_refusal(answers: dict[ReplicaHandle, LoopserveError | None]) -> None:
    for refusal in answers.values():
        if refusal is not None:
            raise refusal


def _release(cluster: "Cluster", group: ReplicaGroup, owner: int) -> None:
    """Each engine gets the chance to stop the workers that it has started."""
    if os.getpid() != owner:  # a fork that exits
        return
    try:
        with suppress(Exception):
            wait([member.actor.call("close") for member in group.members], _CLOSE_SECONDS)
    finally:
        group.members.clear()
        cluster.close()
