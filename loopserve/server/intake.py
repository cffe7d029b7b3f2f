"""Reads a request's body and decides where its work runs, so that large ones hold up neither the loop nor memory."""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import NamedTuple, TypeVar

from fastapi import Request
from starlette.requests import ClientDisconnect

from loopserve.server.quotas import Quota, Reservation
from loopserve.server.responses import ApiError
from loopserve.server.settings import LARGE_BODY_BYTES, MAX_BODY_BYTES, MAX_OPEN_BODY_BYTES, STALL_SECONDS

# Up to these sizes of a body, handing its work to a thread would cost more than doing it.
QUICK_TO_PARSE = 2**15
QUICK_TO_TOKENIZE = 2**12
COMPILER_THREADS = 8
# Only a mounted app meets this, since `HttpProtocol` takes the offer out.
_DROPPED_BODY = (
    "no body arrived: uvicorn's default parser drops it from a request that offers an upgrade, such as to HTTP/2. "
    "Run uvicorn with --http h11, or set the client to HTTP/1.1"
)

T = TypeVar("T")


class Received(NamedTuple):
    data: bytes
    executor: ThreadPoolExecutor | None

    async def run(self, work: Callable[[], T], quick_below: int = 0) -> T:
        """The work runs on the event loop if the body has fewer than `quick_below` bytes."""
        if len(self.data) < quick_below:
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
        with Reservation() as waiting:
            data = await self._read(request, call, waiting)
            if len(data) <= LARGE_BODY_BYTES:
                yield Received(data, None)
                return
            async with self._turn:
                if await request.is_disconnected():
                    raise ApiError(400, "the client has left")
                yield Received(data, self._executor)

    async def _read(self, request: Request, call: Reservation, waiting: Reservation) -> bytes:
        _check_size(declared := int(request.headers.get("content-length", 0)))
        parts, size = [], 0
        try:
            async with asyncio.timeout(STALL_SECONDS):
                async for part in request.stream():
                    if part:
                        _check_size(size := size + len(part))
                        call.take(self._open_bytes, len(part))
                        if size > LARGE_BODY_BYTES:
                            waiting.take(self.bytes, len(part))
                        parts.append(part)
        except TimeoutError:
            raise ApiError(408, f"the body did not arrive within {STALL_SECONDS} seconds") from None
        except ClientDisconnect:
            raise ApiError(400, "the client left before the end of the body") from None
        if not parts and "upgrade" in request.headers and (declared or "transfer-encoding" in request.headers):
            raise ApiError(400, _DROPPED_BODY)
        return b"".join(parts)


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise ApiError(413, f"the body is larger than the limit of {MAX_BODY_BYTES} bytes")
