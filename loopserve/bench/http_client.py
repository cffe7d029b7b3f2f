"""A client for streamed completions. It does little work, so that the server is the bottleneck."""

import asyncio
import json
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import repeat

from loopserve.bench.workloads import Request
from loopserve.errors import LoopserveError

_FIELDS = ("n", "temperature", "top_p", "seed", "max_tokens", "ignore_eos", "exit_trace")
_END = b"\r\n0\r\n\r\n"  # ends a chunked body, and cannot occur inside JSON
_SILENCE_SECONDS = 600


@dataclass(frozen=True)
class HttpTiming:
    seconds: float
    """The time from the first submission to the last token."""
    tokens: int
    chunks: int
    characters: int

    @property
    def rate(self) -> float:
        return self.tokens / self.seconds


def post(path: str, body: object = None) -> bytes:
    data = b"" if body is None else json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\ncontent-length: {len(data)}"
    return head.encode() + b"\r\n\r\n" + data


class _Connection(asyncio.Protocol):
    """Keeps what arrives, to be decoded after the clock has stopped."""

    def __init__(self) -> None:
        self._received = bytearray()
        self._reply: asyncio.Future[bytes] | None = None
        self.times: list[float] = []
        """When events have come."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        self.transport = transport

    def ask(self, message: bytes) -> asyncio.Future[bytes]:
        self._received, self._reply = bytearray(), asyncio.get_running_loop().create_future()
        self.transport.write(message)
        return self._reply

    def data_received(self, data: bytes) -> None:
        self._received += data
        if b"data: {" in data:
            self.times.append(time.perf_counter())
        if self._received.endswith((_END, b"}")) and self._reply and not self._reply.done():
            received = bytes(self._received)
            if received.endswith(_END) or b"text/event-stream" not in received[:512]:
                self._reply.set_result(received)

    def connection_lost(self, error: Exception | None) -> None:
        if self._reply and not self._reply.done():
            self._reply.set_exception(LoopserveError("the server closed a connection before its answer ended"))


def run(port: int, requests: Sequence[Request], concurrency: int) -> HttpTiming:
    """Starts from an empty prefix cache, and checks that every exit trace was replayed."""
    seconds, replies = asyncio.run(_exchange(port, _messages(requests), concurrency))
    return HttpTiming(seconds, *_checked(requests, replies))


def replay(port: int, requests: Sequence[Request], arrivals: Sequence[float]) -> list[list[float]]:
    """As `timing.replay`. Each request opens a connection when it is due."""

    async def send(message: bytes, start: float, arrival: float) -> tuple[bytes, list[float]]:
        await asyncio.sleep(start + arrival - time.perf_counter())
        connection = await _connect(port)
        with closing(connection.transport):
            reply = await asyncio.wait_for(connection.ask(message), _SILENCE_SECONDS)
        return reply, [moment - start for moment in connection.times]

    async def send_all(messages: list[bytes]) -> list[tuple[bytes, list[float]]]:
        await _reset_prefix_cache(port)
        return await asyncio.gather(*map(send, messages, repeat(time.perf_counter()), arrivals))

    replies, times = zip(*asyncio.run(send_all(_messages(requests))), strict=True)
    _checked(requests, replies)
    return list(times)


def _messages(requests: Sequence[Request]) -> list[bytes]:
    return [
        post("/v1/completions", {"prompt": prompt, "stream": True} | {name: getattr(params, name) for name in _FIELDS})
        for prompt, params in requests
    ]


def _checked(requests: Sequence[Request], replies: Sequence[bytes]) -> tuple[int, int, int]:
    """The tokens, chunks and characters of all replies."""
    tokens = chunks = characters = 0
    for (_, params), reply in zip(requests, replies, strict=True):
        events = [json.loads(line[6:]) for line in reply.splitlines() if line.startswith(b"data: {")]
        if not events or "error" in events[-1]:
            raise LoopserveError(f"the server refused a request: {reply[-500:]!r}")
        choices = [choice for event in events for choice in event["choices"]]
        depths = [depth for choice in choices for depth in choice["exit_depths"]]
        if depths[1:] != list(params.exit_trace or ())[1:]:
            raise LoopserveError("an answer's exit depths are not those of its trace")
        tokens, chunks = tokens + len(depths), chunks + len(events)
        characters += sum(len(choice["text"]) for choice in choices)
    return tokens, chunks, characters


async def _connect(port: int) -> _Connection:
    return (await asyncio.get_running_loop().create_connection(_Connection, "127.0.0.1", port))[1]


async def _reset_prefix_cache(port: int) -> None:
    connection = await _connect(port)
    with closing(connection.transport):
        if not (reply := await connection.ask(post("/reset_prefix_cache"))).startswith(b"HTTP/1.1 200"):
            raise LoopserveError(f"the server did not reset its prefix cache: {reply!r}")


async def _exchange(port: int, messages: Sequence[bytes], concurrency: int) -> tuple[float, list[bytes]]:
    await _reset_prefix_cache(port)
    queue, replies = enumerate(messages), [b""] * len(messages)
    connections = [await _connect(port) for _ in range(concurrency)]

    async def drive(connection: _Connection) -> None:
        for index, message in queue:
            replies[index] = await asyncio.wait_for(connection.ask(message), _SILENCE_SECONDS)

    try:
        start = time.perf_counter()
        await asyncio.gather(*map(drive, connections))
        return time.perf_counter() - start, replies
    finally:
        for connection in connections:
            connection.transport.close()
