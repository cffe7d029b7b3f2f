"""The event loop's side of `AsyncLLM`: which stream each output belongs to, and when its reader is woken."""

import asyncio
import itertools
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

from loopserve.engine.request import Request
from loopserve.errors import EngineDeadError, EngineStateError
from loopserve.outputs import Cursor, RequestOutput

# Readers hold the GIL, which the engine needs to keep a GPU fed. So each round of wake-ups is followed by a rest. It
# ends before the next tick unless the host is short of time, and then each output carries more tokens instead.
REST_PER_SECOND_OF_WORK = 2
LONGEST_REST = 0.05
STREAMS_PER_ROUND = 16  # so that a round is shorter than the queued ticks, and holds up no new request for long


class Listener(Protocol):
    """Gets a request's first token and its end, even after its reader has left. Times are from `time.monotonic`."""

    def first_token(self, output: RequestOutput, now: float) -> None: ...

    def finished(self, output: RequestOutput, first_token: float, now: float) -> None: ...


class OutputStream:
    """The outputs of some requests. They are cumulative, so a slow reader costs only the latest of each."""

    def __init__(self, requests: int, streaming: bool, listener: Listener | None = None) -> None:
        """Unless `streaming`, the reader is woken only when all requests have finished."""
        self.streaming, self.listener, self.unfinished = streaming, listener, requests
        self.changed = asyncio.Event()
        self._unread: dict[int, RequestOutput] = {}
        self._skipped: dict[int, dict[int, Cursor]] = {}  # by request and sample: where unread output starts
        self._error: Exception | None = None

    async def read(self) -> tuple[dict[int, RequestOutput], bool]:
        """Waits for new output. Returns it by the request's index, and whether it is the last."""
        await self.changed.wait()
        self.changed.clear()
        if self._error is not None:
            raise self._error
        unread, self._unread = self._unread, {}
        while self._skipped:  # `changed` and the `new_` fields must cover the outputs that were never read, too
            index, starts = self._skipped.popitem()
            output = unread[index]
            output.changed = {*starts, *output.changed}
            for sample, since in starts.items():
                output.outputs[sample] = output.outputs[sample].starting_at(since)
        return unread, not self.unfinished

    def put(self, index: int, output: RequestOutput) -> None:
        if (skipped := self._unread.get(index)) is not None:
            starts = self._skipped.setdefault(index, {})
            for sample in skipped.changed:
                starts.setdefault(sample, skipped.outputs[sample].since)
        self._unread[index] = output

    def fail(self, error: Exception) -> None:
        self._error = self._error or error
        self.changed.set()


@dataclass(slots=True)
class _Route:
    stream: OutputStream
    index: int
    first_token: float | None = None


class OutputRouter:
    """`post_outputs` and `post_failure` are for the engine's thread. The rest runs on the event loop."""

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self.routes: dict[str, _Route] = {}
        """By request id, until the request's last output, which an aborted one has too."""
        self._due: dict[OutputStream, None] = {}  # the longest waiting first
        self._resting = False
        self.control_lock = asyncio.Lock()

    def bind(self) -> None:
        """Take the running event loop. Another may follow once it has closed, as with two calls of `asyncio.run`."""
        if (loop := asyncio.get_running_loop()) is not self._loop:
            if self._loop is not None and not self._loop.is_closed():
                raise EngineStateError("this AsyncLLM belongs to another event loop, which is still open")
            self._loop, self.routes, self._due, self._resting, self.control_lock = loop, {}, {}, False, asyncio.Lock()

    def add(self, requests: Sequence[Request], stream: OutputStream) -> None:
        for index, request in enumerate(requests):
            self.routes[request.request_id] = _Route(stream, index)

    def fail(self, reason: str) -> None:
        routes, self.routes = self.routes, {}
        for route in routes.values():
            route.stream.fail(EngineDeadError(reason))

    def post_outputs(self, outputs: list[RequestOutput]) -> None:
        self._post(self._deliver, outputs)

    def post_failure(self, reason: str) -> None:
        self._post(self.fail, reason)

    def _post(self, callback: Callable[[Any], None], argument: object) -> None:
        if self._loop is not None:
            with suppress(RuntimeError):  # the loop has closed, so nobody is waiting
                self._loop.call_soon_threadsafe(callback, argument)

    def _deliver(self, outputs: list[RequestOutput]) -> None:
        now = time.monotonic()
        for output in outputs:
            if (route := self.routes.get(output.request_id)) is None:
                continue
            stream, listener = route.stream, route.stream.listener
            stream.put(route.index, output)
            if route.first_token is None and any(output.outputs[index].until.tokens for index in output.changed):
                route.first_token = now
                if listener is not None:
                    listener.first_token(output, now)
                if stream.streaming:
                    stream.changed.set()
            elif stream.streaming and not output.finished:
                self._due[stream] = None
            if output.finished:
                del self.routes[output.request_id]
                if listener is not None:
                    listener.finished(output, route.first_token or now, now)
                stream.unfinished -= 1
                if stream.streaming or not stream.unfinished:
                    stream.changed.set()
        if not self._resting:
            self._wake_streams()

    def _wake_streams(self) -> None:
        self._resting = bool(self._due)
        if self._due:
            for stream in list(itertools.islice(self._due, STREAMS_PER_ROUND)):
                del self._due[stream]
                stream.changed.set()
            # The woken tasks run in the loop's next pass, and their writes go out at its end.
            loop = asyncio.get_running_loop()
            loop.call_soon(loop.call_soon, self._rest, time.monotonic())

    def _rest(self, started: float) -> None:
        worked = time.monotonic() - started
        asyncio.get_running_loop().call_later(min(REST_PER_SECOND_OF_WORK * worked, LONGEST_REST), self._wake_streams)
