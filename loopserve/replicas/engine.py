"""Many replicas behind the calls that `LLM` and the command line make of one `Engine`."""

import itertools
import os
import secrets
import weakref
from collections.abc import Collection, Generator, Iterator, Sequence
from concurrent.futures import as_completed, wait
from contextlib import contextmanager, suppress
from dataclasses import fields
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, cast

from loopserve.checks import Checker
from loopserve.config import EngineConfig
from loopserve.engine.input_processor import InputProcessor, Prompt
from loopserve.engine.interrupts import interrupts_held
from loopserve.engine.machine import Machine
from loopserve.engine.residency import WEIGHTS
from loopserve.engine.updates import NamedTensors
from loopserve.errors import CheckpointError, ConfigError, EngineStateError, InvalidRequestError, LoopserveError
from loopserve.outputs import RequestOutput
from loopserve.params import SamplingParams
from loopserve.replicas.dispatch import Dispatcher
from loopserve.replicas.group import Group, Member, describe
from loopserve.replicas.messages import Outline
from loopserve.replicas.parcels import pack
from loopserve.replicas.ticket import Ticket

if TYPE_CHECKING:
    from loopserve.replicas.cluster import Cluster

_CLOSE_SECONDS = 10.0

_check = Checker(ConfigError)


class ReplicatedEngine:
    """Requests are checked and tokenised here, once, so every replica would run exactly the same job.

    Suspends and updates happen only while no request is open, so no request meets two versions of the weights.
    """

    def __init__(self, config: EngineConfig, replicas: int, address: str | None, timeout: float) -> None:
        replicas = _check.integer("replicas", replicas, 1)
        timeout = _check.number("timeout", timeout, 0, float("inf"), above=True)
        if address is not None and not isinstance(address, str):
            raise _check.refuse("ray_address", "a string", address)
        self._cluster = cluster = _open_cluster(config, replicas, address)
        self._group = group = Group(cluster.actors, timeout)
        self._release = weakref.finalize(self, _release, cluster, group, os.getpid())
        try:
            outlines = _load(group, config, cluster.device)
        except BaseException:
            cluster.close()
            self._release.detach()
            raise
        # Pools are sized from free memory, so they may differ. Whatever the smallest takes can be redone anywhere.
        self._machine = machine = min(outlines, key=lambda outline: outline.capacity.records)
        self._input_processor = InputProcessor(cast(Machine, machine), config.max_model_len)
        self._dispatcher = Dispatcher(group, machine.capacity.slots)
        self._tickets: dict[str, Ticket] = {}
        self._numbers, self._labels = itertools.count(), itertools.count()
        self._out_of_service: str | None = None

        self.config = config
        self.tokenizer = machine.tokenizer
        self.num_loops = machine.model.shape.num_loops

    def check_request(self, prompt: Prompt, params: SamplingParams | None = None) -> None:
        self._input_processor.accept("", prompt, params)

    def add_request(self, request_id: str, prompt: Prompt, params: SamplingParams | None = None) -> None:
        self._require_service()
        if request_id in self._tickets:
            raise InvalidRequestError(f"the request id {request_id!r} is already in use")
        self._tickets[request_id] = ticket = self._prepare(request_id, prompt, params)
        self._dispatcher.add(ticket)

    def abort_request(self, request_id: str) -> None:
        if (ticket := self._tickets.pop(request_id, None)) is not None:
            self._abort([ticket])

    def step(self) -> list[RequestOutput]:
        """Waits briefly, and returns the requests of which a sample has finished."""
        with self._critical():
            news = self._dispatcher.advance()
            for ticket in news:
                if not ticket.unfinished:
                    del self._tickets[ticket.label]
        return [ticket.report() for ticket in news]

    def suspend(self, mode: str, **options: Any) -> None:
        """If one replica refuses, those that this call suspended are resumed."""
        with interrupts_held():
            running = [member for member, asleep in self._ask("is_suspended").items() if not asleep]
            answers = self._ask("suspend", mode, options)
            if any(answers.values()):
                self._ask("resume", None, members=[member for member in running if member in answers])
            _raise_refusal(answers)

    def resume(self, tags: Collection[str] | None) -> None:
        _raise_refusal(self._ask("resume", None if tags is None else _check.items("tags", tags)))

    def update_weights(self, named_tensors: NamedTensors) -> None:
        """Whatever may fail on some replicas only, or part way, comes before the first write."""
        self._require_idle()
        parcels = [self._cluster.share(parcel) for parcel in pack(named_tensors)]
        if not parcels:
            raise CheckpointError("the update holds no weights")
        _raise_refusal(self._ask("check_weights", *parcels))
        self.resume([WEIGHTS])
        with interrupts_held():
            answers = self._ask("update_weights", *parcels)
            if all(answers.values()):
                _raise_refusal(answers)
            for member, refusal in answers.items():
                if refusal:
                    self._group.drop(member, f"it refused weights that others took: {refusal}")

    def ask(self, method: str) -> list[Any]:
        return list(self._ask(method).values())

    def close(self) -> None:
        self._out_of_service, self._tickets = "the replicas are closed", {}
        with interrupts_held():
            self._release()

    def _complete(
        self, prompts: Sequence[Prompt], params: Sequence[SamplingParams | None]
    ) -> Generator[RequestOutput, None, None]:
        """Run a batch, and yield its results in order."""
        _raise_refusal(self._ask("require_awake"))
        tickets: list[Ticket] = []
        try:
            for prompt, own in zip(prompts, params, strict=True):
                tickets.append(self._prepare(str(next(self._labels)), prompt, own))
        except InvalidRequestError as error:
            raise (InvalidRequestError(f"prompt {len(tickets)}: {error}") if len(prompts) > 1 else error) from None
        try:
            for ticket in tickets:
                self._dispatcher.add(ticket)
            for ticket in tickets:
                while ticket.unfinished:
                    with self._critical():
                        self._dispatcher.advance()
                yield ticket.report()
        finally:
            self._abort(tickets)

    def _prepare(self, label: str, prompt: Prompt, params: SamplingParams | None) -> Ticket:
        ticket = Ticket(next(self._numbers), self._input_processor.accept(label, prompt, params), self.tokenizer)
        if ticket.job.params.seed is None:  # drawn here, so that a request that is redone has the same one
            ticket.job.params.seed = secrets.randbits(64)
        return ticket

    def _abort(self, tickets: list[Ticket]) -> None:
        if self._out_of_service is None and self._group.members:
            with self._critical():
                self._dispatcher.abort(tickets)

    def _ask(self, method: str, *arguments: object, members: list[Member] | None = None) -> dict[Member, Any]:
        self._require_idle()
        with self._critical():
            answers = self._group.ask(method, *arguments, members=members)
        self._require_service()
        return answers

    @contextmanager
    def _critical(self) -> Iterator[None]:
        """Calls and the record of them change together in here. After an error, what a replica holds is unknown."""
        self._require_service()
        with interrupts_held():
            try:
                yield
            except BaseException as error:
                self._out_of_service = f"a call to the replicas was cut short ({error!r}): close them and start anew"
                raise

    def _require_service(self) -> None:
        if self._out_of_service is not None:
            raise EngineStateError(self._out_of_service)
        self._group.require_members()

    def _require_idle(self) -> None:
        self._require_service()
        if self._tickets:
            raise EngineStateError("the replicas have unfinished requests")


def _open_cluster(config: EngineConfig, replicas: int, address: str | None) -> "Cluster":
    if find_spec("ray") is None:
        raise ConfigError("replicas need Ray, which is in the extra 'ray': pip install 'loopserve[ray]'")
    from loopserve.replicas.cluster import Cluster

    return Cluster(config, replicas, address)


def _load(group: Group, config: EngineConfig, device: str) -> list[Outline]:
    """All must load. There is no time limit, as the model may have to be downloaded."""
    options = {item.name: getattr(config, item.name) for item in fields(config)} | {"device": device}
    if config.model != "demo" and (isinstance(config.model, os.PathLike) or os.path.lexists(config.model)):
        options["model"] = os.path.abspath(os.path.expanduser(config.model))  # a replica has another working folder
    outlines = []
    for call in as_completed([member.actor.call("load", options) for member in group.members]):
        if (error := call.exception()) is not None:
            raise EngineStateError(f"a replica could not start: {describe(error)}") from error
        if isinstance(outline := call.result(), LoopserveError):
            raise outline
        outlines.append(outline)
    return outlines


def _raise_refusal(answers: dict[Member, LoopserveError | None]) -> None:
    for refusal in answers.values():
        if refusal is not None:
            raise refusal


def _release(cluster: "Cluster", group: Group, owner: int) -> None:
    """Each engine gets the chance to stop the workers that it has started."""
    if os.getpid() != owner:  # a fork that exits
        return
    try:
        with suppress(Exception):
            wait([member.actor.call("close") for member in group.members], _CLOSE_SECONDS)
    finally:
        group.members.clear()
        cluster.close()
