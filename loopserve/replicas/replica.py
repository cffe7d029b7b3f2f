"""One engine, as the process that holds it serves it."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

from loopserve.engine import Engine
from loopserve.engine.alternatives import LazyLogprobs
from loopserve.engine.request import Request
from loopserve.errors import LoopserveError
from loopserve.llm import LLM
from loopserve.outputs import EngineStats, Logprob
from loopserve.replicas.messages import ModelOutline, Order, Outline, Report, Result
from loopserve.replicas.parcels import Parcel, unpack

ROUND_SECONDS = 0.025


class Replica:
    """A method returns a refusal, which leaves the engine in service. If it raises, the replica is given up."""

    _llm: LLM
    _engine: Engine

    def __init__(self) -> None:
        self._requests: dict[int, Request] = {}
        self._unsent: dict[int, set[int]] = {}
        """The samples of each request whose results are still to go."""

    def load(self, options: dict[str, Any]) -> Outline | LoopserveError:
        try:
            self._llm = LLM(**options)
        except LoopserveError as error:
            return error
        self._engine = self._llm.engine
        machine = self._engine._machine
        model = ModelOutline(machine.model.shape, machine.model.exit_threshold)
        return Outline(model, machine.tokenizer, machine.eos, machine.capacity, machine.record_bytes)

    def work(self, order: Order) -> Report:
        engine = self._engine
        for number in order.aborts:
            self._forget(number)
        for number, (job, wanted) in order.jobs.items():
            self._requests[number] = request = Request(str(number), None, job.prompt.tolist(), job, engine.tokenizer)
            self._unsent[number] = wanted
            engine._submit(request)
        results: list[Result] = []
        deadline = time.monotonic() + ROUND_SECONDS
        while engine.has_unfinished_requests():
            for output in engine.step():
                number = int(output.request_id)
                results += self._finished(number, output.prompt_logprobs)
                if not self._unsent[number]:
                    self._forget(number)
            # A slot that comes free with nothing waiting for it should be filled at once.
            if time.monotonic() >= deadline or (results and not self.stats().waiting):
                break
        return Report(results, self._hand_back() if order.shares else [], self.stats().waiting)

    def require_awake(self) -> LoopserveError | None:
        return self._refusal(self._engine._require_awake)

    def is_suspended(self) -> bool:
        return self._engine.is_suspended

    def suspend(self, mode: str, options: dict[str, Any]) -> LoopserveError | None:
        return self._refusal(lambda: self._engine.suspend(mode, **options))

    def resume(self, tags: list[str] | None) -> LoopserveError | None:
        return self._refusal(lambda: self._engine.resume(tags))

    def check_weights(self, *parcels: Parcel) -> LoopserveError | None:
        return self._refusal(lambda: self._engine._updates.checked([unpack(parcel) for parcel in parcels]))

    def update_weights(self, *parcels: Parcel) -> LoopserveError | None:
        """As a list, so that the engine checks every tensor before it writes one."""
        return self._refusal(lambda: self._engine.update_weights([unpack(parcel) for parcel in parcels]))

    def reset_prefix_cache(self) -> None:
        self._engine.reset_prefix_cache()

    def stats(self) -> EngineStats:
        return self._engine.stats()

    def close(self) -> None:
        self._llm.close()

    def _finished(self, number: int, scores: list[dict[int, Logprob] | None] | None) -> list[Result]:
        samples, unsent = self._requests[number].samples, self._unsent[number]
        results = []
        for at in unsent:
            if (reason := (one := samples[at]).finish_reason) is not None:
                top = cast(LazyLogprobs | None, one.data.logprobs)
                results.append(
                    Result(
                        number,
                        at,
                        replace(one.data, logprobs=None),
                        None if top is None else top.entries,
                        reason,
                        one.stop_reason,
                        one.cached_tokens,
                        None if at else scores,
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
            self._engine._require_service()
            return error
        return None
