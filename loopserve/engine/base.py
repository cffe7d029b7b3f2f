"""What every engine shares of `EngineProtocol`: the table of requests, and the lock that threads take turns on."""

import functools
import itertools
import threading
import time
from abc import abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Concatenate, ParamSpec, TypeVar

from loopserve.config import EngineConfig
from loopserve.engine.input_processor import InputProcessor
from loopserve.engine.protocol import EngineProtocol, ModelInfo, Prompt
from loopserve.engine.request import Request
from loopserve.errors import EngineStateError, InvalidRequestError
from loopserve.outputs import RequestOutput
from loopserve.sampling_params import SamplingParams
from loopserve.system.interrupts import interrupts_held

HANDOVER_SECONDS = 1e-4
POLL_SECONDS = 0.005

E = TypeVar("E", bound="BaseEngine")
P = ParamSpec("P")
T = TypeVar("T")


def takes_turns(method: Callable[Concatenate[E, P], T]) -> Callable[Concatenate[E, P], T]:
    """Runs the method under the engine's lock."""

    @functools.wraps(method)
    def locked(engine: E, /, *args: P.args, **kwargs: P.kwargs) -> T:
        if (thread := threading.get_ident()) in engine.callers:
            with engine.lock:
                return method(engine, *args, **kwargs)
        try:
            engine.callers.add(thread)
            with engine.lock:
                return method(engine, *args, **kwargs)
        finally:
            engine.callers.discard(thread)
            if engine.callers:  # Python's locks are not fair, so a thread that steps in a loop would starve the others
                time.sleep(HANDOVER_SECONDS)

    return locked


class BaseEngine(EngineProtocol):
    def __init__(self, config: EngineConfig, info: ModelInfo) -> None:
        self._describe(config, info)
        self.lock = threading.RLock()
        self.callers: set[int] = set()
        """The threads that hold the lock or wait for it."""
        self._requests: dict[str, Request] = {}  # each stays until `step` has returned its last output
        self._updated: dict[Request, None] = {}
        self._abandoned: list[Request] = []  # the next thread to take the lock cancels these
        self._ids = itertools.count()
        self._out_of_service: str | None = None

    def _describe(self, config: EngineConfig, info: ModelInfo) -> None:
        self.info, self.tokenizer = info, info.tokenizer
        self.config = replace(
            config, max_num_seqs=info.capacity.slots, max_num_batched_tokens=info.capacity.prefill_rows
        )
        self.num_loops, self.loop_limit = info.loop_defaults.max_loops, info.shape.loop_limit
        self.max_model_len = info.capacity.positions
        self.input_processor = InputProcessor(info, config)

    def generate(
        self, prompts: Sequence[Prompt], params: Sequence[SamplingParams | None]
    ) -> Generator[RequestOutput, None, None]:
        requests = []
        for index, (prompt, settings) in enumerate(zip(prompts, params, strict=True)):
            try:
                requests.append(self.prepare_request(str(next(self._ids)), prompt, settings))
            except InvalidRequestError as error:
                if len(prompts) > 1:
                    error.args = (f"prompt {index}: {error}",)
                raise
        started: list[Request] = []
        try:
            self._enqueue_all(requests, started)
            for request in requests:
                while request.unfinished:
                    if not self._work_on(request):
                        time.sleep(POLL_SECONDS)
                yield request.report()
        finally:
            self._abandoned.extend(started)  # first, because a second Ctrl-C may end the wait for the lock
            self._cancel_abandoned()
            self._release_cpu_threads()

    def settings_for(self, prompt: Prompt, params: SamplingParams | None) -> SamplingParams:
        return self.input_processor.settings_for(prompt, params)

    def prepare_request(self, request_id: str, prompt: Prompt, params: SamplingParams | None = None) -> Request:
        return self.input_processor.process(request_id, prompt, params, draws_seed=True)

    @takes_turns
    def submit(self, request: Request) -> None:
        self.check_health()
        if request.request_id in self._requests:
            raise InvalidRequestError(f"the request id {request.request_id!r} is already in use")
        with interrupts_held():
            self._requests[request.request_id] = request
            self._enqueue(request)

    def add_request(self, request_id: str, prompt: Prompt, params: SamplingParams | None = None) -> None:
        self.submit(self.prepare_request(request_id, prompt, params))

    def check_request(self, prompt: Prompt, params: SamplingParams | None = None) -> None:
        self.input_processor.process("", prompt, params, draws_seed=False)

    @takes_turns
    def abort_request(self, request_id: str) -> RequestOutput | None:
        if (request := self._requests.get(request_id)) is None:
            return None
        self._abandoned.append(request)
        self._cancel_abandoned()
        self._updated.pop(request, None)
        del self._requests[request_id]
        return request.report()

    def has_unfinished_requests(self) -> bool:
        return bool(self._requests)

    @takes_turns
    def step(self, before_wait: Callable[[], None] | None = None) -> list[RequestOutput]:
        self._cancel_abandoned()
        self._advance(before_wait)
        return self._report()

    def check_health(self) -> None:
        if self._out_of_service is not None:
            raise EngineStateError(self._out_of_service)

    @abstractmethod
    def check_ready(self) -> None:
        """Raise `EngineStateError` unless the engine can generate now."""

    @abstractmethod
    def _enqueue(self, request: Request) -> None: ...

    @abstractmethod
    def _advance(self, before_wait: Callable[[], None] | None = None) -> None:
        """Do one step's work, and call `_note_update` for each request that it changes."""

    @abstractmethod
    def _cancel(self, requests: Sequence[Request]) -> None:
        """Stop the work on these unfinished requests."""

    def _release_cpu_threads(self) -> None:
        """Called after loading and after `generate`, since another thread may compute next. Each step is too often."""

    def _is_on_hold(self) -> bool:
        """Whether requests must wait for a resume or for weights."""
        return False

    @takes_turns
    def _enqueue_all(self, requests: Sequence[Request], started: list[Request]) -> None:
        self._cancel_abandoned()
        self.check_ready()
        with interrupts_held():
            for request in requests:
                self._enqueue(request)
                started.append(request)

    @takes_turns
    def _work_on(self, request: Request) -> bool:
        """One step, which serves other threads' requests too. False if another thread has suspended the engine."""
        if request.unfinished:
            self.check_health()
            if self._is_on_hold():
                return False
            self._advance()
        return True

    @takes_turns
    def _cancel_abandoned(self) -> None:
        # Newest first, or a request would restart its prefill when an earlier one with the same prefix leaves.
        requests = self._abandoned[::-1]
        if not self._out_of_service and (unfinished := [request for request in requests if request.unfinished]):
            with self._critical():
                self._cancel(unfinished)
        del self._abandoned[: len(requests)]

    def _note_update(self, request: Request) -> None:
        if request.wants_report and self._requests.get(request.request_id) is request:
            self._updated[request] = None

    def _report(self) -> list[RequestOutput]:
        outputs = [request.report() for request in self._updated]  # first, so that Ctrl-C here loses no request
        self._updated = {}
        for output in outputs:
            if output.finished:
                del self._requests[output.request_id]
        return outputs

    @contextmanager
    def _critical(self) -> Iterator[None]:
        """Wraps a change to both the engine and its workers. An error fails the engine, as they may disagree."""
        with interrupts_held():
            try:
                yield
            except BaseException as error:
                self._out_of_service = f"the engine has failed ({error!r}): close it and make a new one"
                raise
