"""The thread that owns the engine. Steps and transitions take turns on it, so they never overlap."""

import logging
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import TypeVar

from loopserve.engine import Engine
from loopserve.engine.request import Request
from loopserve.errors import EngineStateError
from loopserve.outputs import RequestOutput
from loopserve.server.errors import ApiError

T = TypeVar("T")

_log = logging.getLogger(__name__)


class Worker:
    """Any thread may post orders and read the public attributes. The callbacks run on the engine's thread."""

    def __init__(
        self, engine: Engine, on_news: Callable[[list[RequestOutput]], None], on_failure: Callable[[str], None]
    ) -> None:
        self._engine, self._on_news, self._on_failure = engine, on_news, on_failure
        self._orders: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._arrivals: dict[str, Request] = {}  # kept from the engine while it admits nothing
        self._news: list[RequestOutput] = []
        self._emptied: Future[None] | None = None
        self._stopping = False

        self.holds: set[str] = set()
        """Reasons not to step. Only orders change them."""
        self.admitting = True
        self.stepping = True
        self.refusal: str | None = None
        """Why new requests should not wait for their turn."""
        self.failure: str | None = None
        self.stats, self.held_samples = engine.stats(), 0

    @property
    def has_failed(self) -> bool:
        """Also true if the engine has lost a rank while it was idle, which no step has met yet."""
        try:
            self._engine._require_service()
        except EngineStateError:
            return True
        return self.failure is not None

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._orders.put(lambda: setattr(self, "_stopping", True))
        self._thread.join()

    def submit(self, requests: Iterable[Request]) -> None:
        def order() -> None:
            for request in requests:
                if self.admitting and self.stepping:
                    self._engine._submit(request)
                elif self.failure is None:
                    self._arrivals[request.label] = request
                    self.held_samples += len(request.samples)

        self._orders.put(order)

    def abort(self, labels: Iterable[str]) -> None:
        self._orders.put(lambda: self._abort(labels))

    def call(self, transition: Callable[[], T]) -> Future[T]:
        """Run `transition` between two steps. The public attributes show its effect by the time that it resolves."""
        future: Future[T] = Future()

        def order() -> None:
            if not future.set_running_or_notify_cancel():
                return
            try:
                if self.failure is not None:
                    raise ApiError(503, self.failure)
                try:
                    result = transition()
                finally:
                    self._review()
            except Exception as error:
                future.set_exception(error if self.failure is None else ApiError(503, self.failure))
            else:
                future.set_result(result)

        self._orders.put(order)
        return future

    def abort_admitted(self) -> None:
        """For use in a transition."""
        self._abort(list(self._engine._requests))

    def close_admission(self) -> Future[None]:
        """For use in a transition. Resolves when the engine has no requests left. Set `admitting` to undo it."""
        if self._engine.has_unfinished_requests() and not self.stepping:
            raise EngineStateError("cannot wait for requests that are on hold: use mode keep or abort")
        self.admitting, self._emptied = False, Future()
        self._emptied.set_running_or_notify_cancel()
        return self._emptied

    def _run(self) -> None:
        engine, orders = self._engine, self._orders
        # With ticks queued on a device, a step's news is handed over during the next, just before it waits. The event
        # loop then has the interpreter lock while this thread has no use for it.
        overlaps = engine._runner.depth > 1
        if overlaps:
            engine._before_waiting = self._publish
        while not self._stopping:
            try:
                # Only the orders that are here now, so that a flood of them cannot keep the engine from stepping.
                for _ in range(orders.qsize() or (0 if self._has_work() else 1)):
                    orders.get()()
                if self._has_work():
                    news = engine.step()
                    self._news += news
                if not (overlaps and self._has_work()):
                    self._publish()
            except Exception as error:
                self._fail(error)
        engine._before_waiting = lambda: None

    def _has_work(self) -> bool:
        return self.stepping and self._engine.has_unfinished_requests()

    def _abort(self, labels: Iterable[str]) -> None:
        if self.failure is not None:
            return
        for label in reversed(list(labels)):  # the last first, so that none restarts for want of an earlier prefix
            if label in self._arrivals:
                self._admit(label)
            if (last := self._engine.abort_request(label)) is not None:
                self._news.append(last)

    def _admit(self, label: str) -> None:
        request = self._arrivals.pop(label)
        self.held_samples -= len(request.samples)
        self._engine._submit(request)

    def _review(self) -> None:
        """After a transition: find out what the engine can do now."""
        engine = self._engine
        try:
            engine._require_service()
            self.stepping, self.refusal = not (self.holds or engine.is_suspended), None
            if self.stepping:
                try:
                    engine._require_awake()
                except EngineStateError:
                    self.stepping = False
                    self.refusal = "the weights are incomplete: write all of them with /update_weights_from_disk"
            if not self.stepping:
                engine._drain()
            elif self.admitting:
                for label in list(self._arrivals):
                    self._admit(label)
            self._news += engine._report()
            self._publish()
        except Exception as error:
            self._fail(error)

    def _publish(self) -> None:
        if self.failure is not None:
            return
        self.stats = self._engine.stats()
        if self._news:
            news, self._news = self._news, []
            self._on_news(news)
        if self._emptied is not None and not self._engine.has_unfinished_requests():
            self._emptied.set_result(None)
            self._emptied = None

    def _fail(self, error: Exception) -> None:
        _log.error("The engine has failed", exc_info=error)
        self.failure = self.refusal = f"the engine has failed, and the server must be restarted: {error!r}"
        self.stepping, self._arrivals, self.held_samples = False, {}, 0
        if self._emptied is not None:
            self._emptied.set_exception(ApiError(503, self.failure))
            self._emptied = None
        self._on_failure(self.failure)
