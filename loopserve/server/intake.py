"""Decides where the work on a request's body runs, so that large bodies hold up neither the event loop nor memory."""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import NamedTuple, TypeVar

from fastapi import Request

from loopserve.server.bodies import read_body
from loopserve.server.quotas import Quota, Reservation
from loopserve.server.responses import ApiError
from loopserve.server.settings import LARGE_BODY_BYTES, MAX_OPEN_BODY_BYTES

SMALL_BODY_BYTES = 4096  # up to here, handing the work to a thread would cost more than doing it
COMPILER_THREADS = 8

T = TypeVar("T")


class Received(NamedTuple):
    data: bytes
    executor: ThreadPoolExecutor | None

    async def run(self, work: Callable[[], T], is_light: bool = True) -> T:
        """With `is_light`, the work for a small body runs on the event loop."""
        if is_light and len(self.data) <= SMALL_BODY_BYTES:
            return work()
        return await asyncio.get_running_loop().run_in_executor(self.executor, work)


class Intake:
    """Large bodies are parsed and tokenised one at a time, since that takes about 100 times their size in memory."""

    def __init__(self, open_bytes: Quota) -> None:
        self._open_bytes = open_bytes
        self.bytes = Quota("bytes of large bodies", MAX_OPEN_BODY_BYTES)
        self._turn = asyncio.Lock()
        # Always the same thread, because the allocator keeps freed memory for the thread that used it.
        self._executor = ThreadPoolExecutor(1, "loopserve-large-bodies")
        self._compilers = ThreadPoolExecutor(COMPILER_THREADS, "loopserve-grammars")

    async def compile(self, received: Received, work: Callable[[], T]) -> T:
        """For work that compiles a grammar. It has threads of its own, so that slow grammars hold up no other call."""
        return await asyncio.get_running_loop().run_in_executor(received.executor or self._compilers, work)

    @asynccontextmanager
    async def receive(self, request: Request, call: Reservation) -> AsyncIterator[Received]:
        """The body's size is added to the `call`'s reservation, since the call may keep any part of it to its end."""

        def reserve(size: int, is_large: bool) -> None:
            call.take(self._open_bytes, size)
            if is_large:
                waiting.take(self.bytes, size)

        with Reservation() as waiting:
            data = await read_body(request, reserve)
            if len(data) <= LARGE_BODY_BYTES:
                yield Received(data, None)
                return
            async with self._turn:
                if await request.is_disconnected():
                    raise ApiError(400, "the client has left")
                yield Received(data, self._executor)
