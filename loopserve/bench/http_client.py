"""A client for the benchmark. It does little work while the clock runs, so that the server is the bottleneck."""

import asyncio
import json
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import repeat
from typing import Any, NamedTuple

from loopserve.bench.workloads import Request
from loopserve.errors import LoopserveError
from loopserve.sampling_params import SamplingParams

_FIELDS = ("n", "temperature", "top_p", "seed", "max_tokens", "ignore_eos", "exit_trace", "logit_bias", "logprobs")
_SILENCE_SECONDS = 600


class Call(NamedTuple):
    message: bytes
    params: SamplingParams
    prompts: int = 1


@dataclass(frozen=True)
class HttpTiming:
    seconds: float
    """The time from the first submission to the last token."""
    tokens: int
    chunks: int

    @property
    def rate(self) -> float:
        return self.tokens / self.seconds


def post(path: str, body: object = None) -> bytes:
    data = b"" if body is None else json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\ncontent-length: {len(data)}"
    return head.encode() + b"\r\n\r\n" + data


def completion(requests: Sequence[Request], stream: bool) -> Call:
    """One call with all the prompts and the first one's settings. A prompt is scored by `echo`, as lm-eval does it."""
    prompts, params = [prompt for prompt, _ in requests], requests[0][1]
    body = {"prompt": prompts if len(prompts) > 1 else prompts[0], "stream": stream, **_settings(params)}
    if params.prompt_logprobs is not None:
        body |= {"echo": True, "logprobs": params.prompt_logprobs}
    return Call(post("/v1/completions", body), params, len(prompts))


def chat(prompt: Mapping[str, Any], params: SamplingParams) -> Call:
    body = {**prompt, **_settings(params)}
    if params.logprobs is not None:
        body |= {"logprobs": True, "top_logprobs": params.logprobs}
    return Call(post("/v1/chat/completions", body), params)


def episode_turn(prompt: Mapping[str, Any], params: SamplingParams) -> Call:
    body = {"token_ids": prompt["prompt_token_ids"], "prompt_exit_depths": prompt.get("prompt_exit_depths")}
    return Call(post("/inference/v1/generate", body | {"sampling_params": _settings(params)}), params)


def _settings(params: SamplingParams) -> dict[str, Any]:
    return {name: value for name in _FIELDS if (value := getattr(params, name)) is not None}


class _Connection(asyncio.Protocol):
    """Keeps each reply's body, to be decoded after the clock has stopped. The parser calls the `on_` methods."""

    def __init__(self) -> None:
        from httptools import HttpResponseParser  # comes with the server's extra

        self._parser = HttpResponseParser(self)
        self._body: list[bytes] = []
        self._reply: asyncio.Future[bytes] | None = None
        self.times: list[float] = []
        """When events have come."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        self.transport = transport

    async def ask(self, message: bytes) -> bytes:
        self._body, self._reply = [], asyncio.get_running_loop().create_future()
        self.transport.write(message)
        body = await asyncio.wait_for(self._reply, _SILENCE_SECONDS)
        if (status := self._parser.get_status_code()) != 200:
            raise LoopserveError(f"the server refused a call with {status}: {body[-500:]!r}")
        return body

    def data_received(self, data: bytes) -> None:
        if b"data: {" in data:
            self.times.append(time.perf_counter())
        self._parser.feed_data(data)

    def on_body(self, data: bytes) -> None:
        self._body.append(data)

    def on_message_complete(self) -> None:
        if self._reply and not self._reply.done():
            self._reply.set_result(b"".join(self._body))

    def connection_lost(self, error: Exception | None) -> None:
        if self._reply and not self._reply.done():
            self._reply.set_exception(LoopserveError("the server closed a connection before its answer ended"))


def run(port: int, calls: Sequence[Call], connections: int) -> HttpTiming:
    """Starts from an empty prefix cache. Call `i` goes to connection `i % connections`, after its earlier calls."""
    seconds, replies = asyncio.run(_exchange(port, calls, connections))
    return HttpTiming(seconds, *_checked(calls, replies))


def replay(port: int, requests: Sequence[Request], arrivals: Sequence[float]) -> list[list[float]]:
    """As `timing.replay`. Each request opens a connection when it is due."""
    calls = [completion([request], stream=True) for request in requests]

    async def send(call: Call, start: float, arrival: float) -> tuple[bytes, list[float]]:
        await asyncio.sleep(start + arrival - time.perf_counter())
        connection = await _connect(port)
        with closing(connection.transport):
            reply = await connection.ask(call.message)
        return reply, [moment - start for moment in connection.times]

    async def send_all() -> list[tuple[bytes, list[float]]]:
        await _reset_prefix_cache(port)
        return await asyncio.gather(*map(send, calls, repeat(time.perf_counter()), arrivals))

    replies, times = zip(*asyncio.run(send_all()), strict=True)
    _checked(calls, replies)
    return list(times)


def _checked(calls: Sequence[Call], replies: Sequence[bytes]) -> tuple[int, int]:
    """The tokens and chunks of all replies. Every prompt's answer must have replayed its exit trace."""
    tokens = chunks = 0
    for call, reply in zip(calls, replies, strict=True):
        lines = (line.removeprefix(b"data: ") for line in reply.splitlines())
        events = [json.loads(line) for line in lines if line.startswith(b"{")]
        if not events or "error" in events[-1]:
            raise LoopserveError(f"the server failed a call: {reply[-500:]!r}")
        depths: dict[int, list[int]] = defaultdict(list)
        for choice in (choice for event in events for choice in event["choices"]):
            depths[choice["index"]] += choice["exit_depths"]
        trace = list(call.params.exit_trace or ())  # its first entry is not replayed, since the prompt gives that token
        if [(len(each), each[1:]) for each in depths.values()] != [(len(trace), trace[1:])] * call.prompts:
            raise LoopserveError("an answer's exit depths are not those of its trace")
        tokens, chunks = tokens + sum(map(len, depths.values())), chunks + len(events)
    return tokens, chunks


async def _connect(port: int) -> _Connection:
    return (await asyncio.get_running_loop().create_connection(_Connection, "127.0.0.1", port))[1]


async def _reset_prefix_cache(port: int) -> None:
    connection = await _connect(port)
    with closing(connection.transport):
        await connection.ask(post("/reset_prefix_cache"))


async def _exchange(port: int, calls: Sequence[Call], count: int) -> tuple[float, list[bytes]]:
    await _reset_prefix_cache(port)
    replies = [b""] * len(calls)
    connections = [await _connect(port) for _ in range(count)]

    async def drive(first: int, connection: _Connection) -> None:
        for index in range(first, len(calls), count):
            replies[index] = await connection.ask(calls[index].message)

    try:
        start = time.perf_counter()
        await asyncio.gather(*map(drive, range(count), connections))
        return time.perf_counter() - start, replies
    finally:
        for connection in connections:
            connection.transport.close()
