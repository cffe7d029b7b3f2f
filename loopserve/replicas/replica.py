"""One engine, as the process that holds it serves it."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

from loopserve.config import EngineConfig
from loopserve.engine import Engine
from loopserve.engine.logprobs import LazyLogprobs
from loopserve.engine.protocol import ModelInfo
from loopserve.engine.request import Request
from loopserve.errors import LoopserveError
from loopserve.replicas.messages import ReplicaStatus, SampleResult, WorkOrder, WorkReport
from loopserve.replicas.weights import SerializedTensor, deserialize

ROUND_SECONDS = 0.025


class Replica:
    """A method returns an error that leaves the engine in service. If it raises one, the replica is given up."""

    _engine: Engine

    def __init__(self) -> None:
        self._requests: dict[int, Request] = {}
        self._unsent: dict[int, set[int]] = {}
        """The samples of each request whose results are still to go."""

    def load(self, options: dict[str, Any]) -> ModelInfo | LoopserveError:
        try:
            self._engine = Engine(EngineConfig(**options))
        except LoopserveError as error:
            return error
        return self._engine.info

    def work(self, order: WorkOrder) -> WorkReport:
        engine = self._engine
        for number in order.aborts:
            self._forget(number)
        for number, (group, wanted) in order.groups.items():
            self._requests[number] = request = Request(
                str(number), None, group.prompt.tolist(), group, engine.tokenizer
            )
            self._unsent[number] = wanted
            engine.submit(request)
        results: list[SampleResult] = []
        deadline = time.monotonic() + ROUND_SECONDS
        while engine.has_unfinished_requests():
            for output in engine.step():
                number = int(output.request_id)
                results += self._finished(number)
                if not self._unsent[number]:
                    self._forget(number)
            # A slot that comes free with nothing waiting for it should be filled at once.
            if time.monotonic() >= deadline or (results and not engine.stats().waiting):
                break
        return WorkReport(results, self._hand_back() if order.shares else [], self.status())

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
        """As a list, so that the engine checks every tensor before it writes one."""
        return self._refusal(lambda: self._engine.update_weights([deserialize(serialized) for serialized in tensors]))

    def reset_prefix_cache(self) -> None:
        self._engine.reset_prefix_cache()

    def close(self) -> None:
        self._engine.close()

    def _finished(self, number: int) -> list[SampleResult]:
        samples, unsent = self._requests[number].samples, self._unsent[number]
        results = []
        for at in unsent:
            if (reason := (one := samples[at]).finish_reason) is not None:
                top = cast(LazyLogprobs | None, one.data.logprobs)
                results.append(
                    SampleResult(
                        number,
                        at,
                        replace(one.data, logprobs=None),
                        None if top is None else top.entries,
                        reason,
                        one.stop_reason,
                        one.cached_tokens,
                        {} if at else self._requests[number].prompt_logprobs,
                    )
                )
        unsent.difference_update(result.sample for result in results)
        return results

    def _hand_back(self) -> list[int]:
        """The newer half of the requests of which no sample has been admitted."""
        unstarted = [number for number, request in self._requests.items() if request.samples[0].cached_tokens is None]
        numbers = unstarted[len(unstarted) // 2 :]
        for number in numbers:
            self._forget(number)
        return numbers

    def _forget(self, number: int) -> None:
        if self._requests.pop(number, None) is not None:
            del self._unsent[number]
            self._engine.abort_request(str(number))

    def _refusal(self, action: Callable[[], object]) -> LoopserveError | None:
        try:
            action()
        except LoopserveError as error:
            self._engine.check_health()
            return error
        return None
