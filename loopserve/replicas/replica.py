"""The Ray actor that holds one engine."""

import time
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, cast

from loopserve.config import EngineConfig
from loopserve.engine import Engine
from loopserve.engine.logprobs import LazyLogprobs
from loopserve.engine.protocol import ModelInfo
from loopserve.engine.request import Request
from loopserve.engine.weight_sources import Loaded
from loopserve.errors import LoopserveError
from loopserve.replicas.messages import (
    ReplicaStatus,
    SampleResult,
    SerializedTensor,
    WorkOrder,
    WorkReport,
    deserialize,
)

ROUND_SECONDS = 0.025


class Replica:
    """Methods return the errors that leave the engine usable. If a method raises, the replica is dropped."""

    _engine: Engine

    def __init__(self) -> None:
        self._requests: dict[int, Request] = {}
        self._unsent: dict[int, set[int]] = {}
        """For each request, the samples whose results have not been sent."""

    def load(self, options: dict[str, Any]) -> ModelInfo | LoopserveError:
        try:
            self._engine = Engine(EngineConfig(**options))
        except LoopserveError as error:
            return error
        return self._engine.info

    def loaded(self) -> Loaded:
        return self._engine.updater.loaded

    def work(self, order: WorkOrder) -> WorkReport:
        engine = self._engine
        for serial in order.aborts:
            self._forget(serial)
        for serial, (group, wanted) in order.groups.items():
            self._requests[serial] = request = engine.input_processor.build(
                str(serial), None, group.prompt.tolist(), group
            )
            self._unsent[serial] = wanted
            engine.submit(request)
        results: list[SampleResult] = []
        deadline = time.monotonic() + ROUND_SECONDS
        while engine.has_unfinished_requests():
            for output in engine.step():
                serial = int(output.request_id)
                results += self._finished(serial, output.changed)
                if not self._unsent[serial]:
                    self._forget(serial)
            # A slot that comes free with nothing waiting for it should be filled at once.
            if time.monotonic() >= deadline or (results and not engine.stats().waiting):
                break
        return WorkReport(results, self._hand_back() if order.rebalance else [], self.status())

    def status(self) -> ReplicaStatus:
        engine = self._engine
        return ReplicaStatus(
            engine.is_suspended, engine.weights_complete, self._refusal(engine.check_ready), engine.stats()
        )

    def suspend(self, mode: str, options: dict[str, Any]) -> LoopserveError | None:
        return self._refusal(lambda: self._engine.suspend(mode, **options))

    def resume(self, tags: list[str] | None) -> LoopserveError | None:
        return self._refusal(lambda: self._engine.resume(tags))

    def check_weights(self, *tensors: SerializedTensor) -> LoopserveError | None:
        return self._refusal(lambda: self._engine.updater.checked([deserialize(serialized) for serialized in tensors]))

    def update_weights(self, *tensors: SerializedTensor) -> LoopserveError | None:
        """The tensors go in a list, so that the engine checks every tensor before it writes one."""
        return self._refusal(lambda: self._engine.update_weights([deserialize(serialized) for serialized in tensors]))

    def reset_prefix_cache(self) -> None:
        self._engine.reset_prefix_cache()

    def close(self) -> None:
        self._engine.close()

    def _finished(self, serial: int, changed: Collection[int]) -> list[SampleResult]:
        request, unsent = self._requests[serial], self._unsent[serial]
        results = []
        for index in unsent.intersection(changed):
            sample = request.samples[index]
            if (reason := sample.finish_reason) is not None:
                top = cast(LazyLogprobs | None, sample.data.logprobs)
                data, entries = replace(sample.data, logprobs=None), None if top is None else top.entries
                scores = None if index else request.prompt_scores
                results.append(
                    SampleResult(serial, index, data, entries, reason, sample.stop_reason, sample.cached_tokens, scores)
                )
        unsent.difference_update(result.sample for result in results)
        return results

    def _hand_back(self) -> list[int]:
        """Give up the newer half of the requests of which no sample has been admitted, and return their serials."""
        unstarted = [serial for serial, request in self._requests.items() if request.samples[0].cached_tokens is None]
        serials = unstarted[len(unstarted) // 2 :]
        for serial in serials:
            self._forget(serial)
        return serials

    def _forget(self, serial: int) -> None:
        if self._requests.pop(serial, None) is not None:
            del self._unsent[serial]
            self._engine.abort_request(str(serial))

    def _refusal(self, action: Callable[[], object]) -> LoopserveError | None:
        try:
            action()
        except LoopserveError as error:
            self._engine.check_health()
            return error
        return None
