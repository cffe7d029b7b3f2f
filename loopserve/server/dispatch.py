"""The event loop's side of the engine: which call each output belongs to, and when that call is woken."""

import asyncio
import itertools
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from loopserve.engine import Engine
from loopserve.engine.request import Request
from loopserve.outputs import RequestOutput
from loopserve.server.errors import ApiError
from loopserve.server.metrics import Metrics
from loopserve.server.worker import Worker

# Writing chunks holds the interpreter lock, which the engine needs to keep a GPU fed. So each round of chunks is
# followed by a rest. It ends before the next tick unless the server is short of time; then chunks grow instead.
REST_PER_SECOND_OF_WORK = 2
LONGEST_REST = 0.05
STREAMS_PER_ROUND = 16  # so that a round is shorter than the queued ticks, and holds up no new call for long


class Ticket:
    """One call's news. Outputs are cumulative, so the latest of each prompt is all that a slow reader costs."""

    def __init__(self, prompts: int, streams: bool, arrived: float) -> None:
        self.streams, self.arrived = streams, arrived
        self.unread: dict[int, RequestOutput] = {}
        self.unfinished = prompts
        self.error: ApiError | None = None
        self.changed = asyncio.Event()

    def fail(self, error: ApiError) -> None:
        self.error = self.error or error
        self.changed.set()


@dataclass(slots=True)
class _Route:
    ticket: Ticket
    index: int
    first_token: float | None = None


class Dispatcher:
    def __init__(self, engine: Engine, max_open_samples: int) -> None:
        self.worker = Worker(engine, self._post_news, self._post_failure)
        self.metrics = Metrics(self.worker, engine.loop_limit)
        self.open_samples, self._max_open_samples = 0, max_open_samples
        self._routes: dict[str, _Route] = {}  # until a request's last output, which an aborted one has too
        self._labels = itertools.count()
        self._due: dict[Ticket, None] = {}  # the longest waiting first
        self._resting = False
        self._closed: str | None = None

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.worker.start()

    def close(self, reason: str) -> None:
        """End every open call with an error, and take no more."""
        self._closed = reason
        for route in self._routes.values():
            route.ticket.fail(ApiError(503, reason))

    def labels(self, count: int) -> list[str]:
        """Never reused, so a late abort cannot hit another request."""
        return [str(next(self._labels)) for _ in range(count)]

    @contextmanager
    def place(self, samples: int) -> Iterator[None]:
        """Room in the queue, from before a call's prompts are tokenised until its answer is written."""
        limit = self._max_open_samples
        if samples > limit:
            raise ApiError(400, f"n times the number of prompts is {samples}, and the limit is {limit}", "n")
        if self.open_samples + samples > limit:
            message = f"the queue is full: {self.open_samples} samples are open, and the limit is {limit}"
            raise ApiError(429, message, code="queue_full")
        self.open_samples += samples
        try:
            yield
        finally:
            self.open_samples -= samples

    @contextmanager
    def running(self, requests: Sequence[Request], streams: bool, arrived: float) -> Iterator[Ticket]:
        """However the block ends, what is left of the requests is aborted."""
        if (reason := self._closed or self.worker.refusal) is not None:
            raise ApiError(503, reason)
        ticket = Ticket(len(requests), streams, arrived)
        for index, request in enumerate(requests):
            self._routes[request.label] = _Route(ticket, index)
        self.worker.submit(requests)
        try:
            yield ticket
        finally:
            if ticket.unfinished:
                self.worker.abort([request.label for request in requests])

    def _post_news(self, outputs: list[RequestOutput]) -> None:
        self._loop.call_soon_threadsafe(self._deliver, outputs)

    def _post_failure(self, reason: str) -> None:
        self._loop.call_soon_threadsafe(self.close, reason)

    def _deliver(self, outputs: list[RequestOutput]) -> None:
        now = time.monotonic()
        for output in outputs:
            route = self._routes[output.request_id]
            ticket = route.ticket
            ticket.unread[route.index] = output
            if route.first_token is None and any(sample.token_ids for sample in output.outputs):
                route.first_token = now
                self.metrics.first_token(output, now - ticket.arrived)
                if ticket.streams:
                    ticket.changed.set()
            if output.finished:
                del self._routes[output.request_id]
                self.metrics.finished(output, now - ticket.arrived, now - (route.first_token or now))
                ticket.unfinished -= 1
                if ticket.streams or not ticket.unfinished:
                    ticket.changed.set()
            elif ticket.streams:
                self._due[ticket] = None
        if not self._resting:
            self._wake_streams()

    def _wake_streams(self) -> None:
        self._resting = bool(self._due)
        if self._due:
            for ticket in list(itertools.islice(self._due, STREAMS_PER_ROUND)):
                del self._due[ticket]
                ticket.changed.set()
            # The woken tasks run in the loop's next pass, and their writes go out at its end.
            self._loop.call_soon(self._loop.call_soon, self._rest, time.monotonic())

    def _rest(self, started: float) -> None:
        worked = time.monotonic() - started
        self._loop.call_later(min(REST_PER_SECOND_OF_WORK * worked, LONGEST_REST), self._wake_streams)
