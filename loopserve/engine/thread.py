"""The thread that steps an engine for `AsyncLLM`. Other threads queue calls, which it runs between two steps."""

import atexit
import logging
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TypeVar
from weakref import WeakSet

from loopserve.engine.protocol import EngineProtocol
from loopserve.engine.request import Request
from loopserve.errors import EngineDeadError, EngineOnHoldError, EngineStateError
from loopserve.outputs import RequestOutput

POLL_SECONDS = 0.05

T = TypeVar("T")

_log = logging.getLogger("loopserve.engine")


class EngineThread:
    """Any thread may read the public attributes. The two callbacks run on this thread."""

    def __init__(
        self,
        engine: EngineProtocol,
        on_outputs: Callable[[list[RequestOutput]], None],
        on_failure: Callable[[str], None],
    ) -> None:
        self._engine, self._on_outputs, self._on_failure = engine, on_outputs, on_failure
        self._calls: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._held: dict[str, Request] = {}  # requests that arrived while none could be admitted
        self._admitted: dict[str, None] = {}
        self._outputs: list[RequestOutput] = []
        self._drained: Future[None] | None = None  # for a caller that waits until the engine has no requests
        self._stopping = False

        self.pauses: set[str] = set()
        """Reasons not to step. Only queued calls change them."""
        self.admitting = self.stepping = True
        """Whether new requests go to the engine, and whether the engine may step."""
        self.lacks_weights = False
        """Whether incomplete weights are the only reason not to step."""
        self.failure: str | None = None
        self.stats, self.held_samples = engine.stats(), 0
        self._thread = threading.Thread(target=self._run, name="loopserve engine", daemon=True)
        self._thread.start()
        _threads.add(self)

    def stop(self, wait: bool = True) -> None:
        """Stop the thread after the calls that are queued. No call may follow."""
        self._calls.put(lambda: setattr(self, "_stopping", True))
        if wait:
            self._thread.join()

    def submit(self, requests: Iterable[Request]) -> None:
        def run() -> None:
            for request in requests if self.failure is None else ():
                self._held[request.request_id] = request
                self.held_samples += len(request.samples)
                if self.admitting and self.stepping:
                    self._admit(request.request_id)

        self._calls.put(run)

    def abort(self, request_ids: Iterable[str]) -> None:
        self._calls.put(lambda: self.abort_now(request_ids))

    def call(self, function: Callable[[], T]) -> Future[T]:
        """Run `function` between two steps. The public attributes show its effect by the time the future resolves."""
        future: Future[T] = Future()

        def run() -> None:
            if not future.set_running_or_notify_cancel():
                return
            try:
                if self.failure is not None:
                    raise EngineDeadError(self.failure)
                self._publish()  # the call may take long
                try:
                    result = function()
                finally:
                    self._refresh_state()
            except BaseException as error:  # a caller's iterator of weights may raise anything
                future.set_exception(error if self.failure is None else EngineDeadError(self.failure))
            else:
                future.set_result(result)

        self._calls.put(run)
        return future

    def abort_now(self, request_ids: Iterable[str] | None = None) -> None:
        """Only for a function given to `call`. Without ids, it aborts every request that the engine has admitted."""
        # Newest first, or a request would restart its prefill when an earlier one with the same prefix leaves.
        for request_id in reversed(list(self._admitted if request_ids is None else request_ids)):
            if request_id in self._held:
                self._admit(request_id)
            if self.failure is None and (last := self._engine.abort_request(request_id)) is not None:
                self._buffer_outputs([last])

    def close_admission(self) -> Future[None]:
        """Only for a function given to `call`. Resolves when no request is left. Set `admitting` to undo it."""
        if self._engine.has_unfinished_requests() and not self.stepping:
            raise EngineStateError("cannot wait for requests that are on hold: use mode keep or abort")
        self.admitting, self._drained = False, Future()
        self._drained.set_running_or_notify_cancel()
        return self._drained

    def _run(self) -> None:
        engine, calls = self._engine, self._calls
        # If the device runs ahead, a step's outputs are published during the next step, just before it waits. The
        # event loop then has the GIL while this thread has no use for it.
        overlaps = engine.info.runs_ahead
        while not self._stopping:
            try:
                # Only the calls that are here now, so that a flood of them cannot keep the engine from stepping.
                for _ in range(calls.qsize() or (0 if self._has_work() else 1)):
                    self._next_call()()
                if self._has_work():
                    self._buffer_outputs(engine.step(self._publish if overlaps else None))
                if not (overlaps and self._has_work()):
                    self._publish()
            except EngineOnHoldError:  # another thread has suspended the engine directly
                self._refresh_state()
            except Exception as error:
                self._fail(error)
        if self._drained is not None:
            self._drained.set_exception(EngineDeadError("the engine is closed"))

    def _next_call(self) -> Callable[[], None]:
        """While requests are on hold, the wait is short: another thread may resume the engine directly."""
        with suppress(Empty):
            return self._calls.get(timeout=POLL_SECONDS if self._held or self._admitted else None)
        return self._refresh_state

    def _has_work(self) -> bool:
        return self.stepping and self._engine.has_unfinished_requests()

    def _admit(self, request_id: str) -> None:
        request = self._held.pop(request_id)
        self.held_samples -= len(request.samples)
        self._admitted[request_id] = None
        self._engine.submit(request)

    def _buffer_outputs(self, outputs: list[RequestOutput]) -> None:
        self._outputs += outputs
        for output in outputs:
            if output.finished:
                self._admitted.pop(output.request_id, None)

    def _refresh_state(self) -> None:
        """Update the public attributes from the engine's state, and admit held requests if it can step."""
        engine = self._engine
        try:
            engine.check_health()
            awake = not (self.pauses or engine.is_suspended)
            self.lacks_weights = awake and not engine.weights_complete
            self.stepping = awake and not self.lacks_weights
            self._buffer_outputs(engine.drain())
            if self.stepping and self.admitting:
                for request_id in list(self._held):
                    self._admit(request_id)
            self._publish()
        except Exception as error:
            self._fail(error)

    def _publish(self) -> None:
        if self.failure is not None:
            return
        self.stats = self._engine.stats()
        if self._outputs:
            outputs, self._outputs = self._outputs, []
            self._on_outputs(outputs)
        if self._drained is not None and not self._engine.has_unfinished_requests():
            self._drained.set_result(None)
            self._drained = None

    def _fail(self, error: Exception) -> None:
        _log.error("The engine has failed", exc_info=error)
        self.failure = f"the engine has failed, and must be started anew: {error!r}"
        self.stepping, self._held, self._admitted, self.held_samples = False, {}, {}, 0
        if self._drained is not None:
            self._drained.set_exception(EngineDeadError(self.failure))
            self._drained = None
        self._on_failure(self.failure)


_threads: WeakSet[EngineThread] = WeakSet()


@atexit.register
def _stop_threads() -> None:
    """A daemon thread that is inside PyTorch when the interpreter ends aborts the process."""
    for thread in list(_threads):
        thread.stop()
