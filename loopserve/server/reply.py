"""Runs a generation call and writes its answer, whole or as server-sent events."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from functools import partial

from fastapi import Request as HttpRequest
from fastapi import Response
from starlette.types import Receive, Scope, Send

from loopserve.engine.request import Request
from loopserve.engine.streams import OutputStream
from loopserve.errors import EngineDeadError, InvalidRequestError
from loopserve.outputs import RequestOutput
from loopserve.server.calls import Call, Size, check_samples
from loopserve.server.headers import REQUEST_ID, usable_id
from loopserve.server.intake import QUICK_TO_PARSE, QUICK_TO_TOKENIZE
from loopserve.server.quotas import Reservation
from loopserve.server.responses import ApiError, naming_fields, write_body
from loopserve.server.service import Service
from loopserve.server.settings import BATCH_BYTES, ENTRY_BYTES, STALL_SECONDS

# Up to these sizes, work is done on the event loop: handing it to a thread would cost more than doing it.
FEW_SAMPLES = 16
FEW_SCORES = 256
FEW_COPIED_ENTRIES = 4096

_JSON_HEADERS = [(b"content-type", b"application/json")]
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Reply(Response):
    """Uses ASGI directly, so that a chunk costs one wake-up and one write. It is also its own stream's `Listener`."""

    _call: Call
    _is_small: bool
    _send: Send
    _client_left: asyncio.Task[None]

    def __init__(self, parse: Callable[[bytes], Call], service: Service) -> None:
        super().__init__()
        self._parse, self._service, self._reservation = parse, service, Reservation()
        self._arrived, self._unfinished = time.monotonic(), 0
        self._deadline: asyncio.Timeout | None = None
        self._open_ended: dict[str, tuple[Request, int]] = {}
        """By id, each request that may outgrow its reservation, and the new tokens that it has for each sample."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, self._send = self._service, send
        with self._reservation:
            requests = await self._admit(HttpRequest(scope, receive))
            streaming, self._unfinished = self._call.body.stream, len(requests)
            with service.run(requests, streaming, self) as stream:
                self._client_left = asyncio.create_task(_fail_on_disconnect(receive, stream))
                try:
                    async with asyncio.timeout(None) as self._deadline:
                        await (self._stream(stream) if streaming else self._whole(stream))
                except TimeoutError:
                    service.count_dropped_reply()
                finally:
                    self._deadline = None
                    self._open_ended.clear()
                    self._client_left.cancel()
                    del self._client_left  # its traceback leads back here, which would keep the outputs in memory

    def first_token(self, output: RequestOutput, now: float) -> None:
        self._service.metrics.first_token(output, now - self._arrived)

    def finished(self, output: RequestOutput, first_token: float, now: float) -> None:
        self._service.metrics.finished(output, now - self._arrived, now - first_token)
        self._reservation.release(self._service.samples, len(output.outputs))
        if (open_ended := self._open_ended.pop(output.request_id, None)) is not None:
            self._count_excess(output, *open_ended)
        self._unfinished -= 1
        self._extend_deadline()

    def _count_excess(self, output: RequestOutput, request: Request, reserved_tokens: int) -> None:
        """A long answer counts in full while it waits for its reader, so that such answers cannot pile up."""
        mean = sum(sample.until.tokens for sample in output.outputs) // len(output.outputs)
        if mean > reserved_tokens:
            actual, reserved = self._call.size(request, mean), self._call.size(request, reserved_tokens)
            self._reservation.overdraw(self._service.tokens, actual.tokens - reserved.tokens)
            self._reservation.overdraw(self._service.logprobs, actual.logprobs - reserved.logprobs)

    def _extend_deadline(self) -> None:
        """Restart the time limit for the reader, which applies once the call's samples have ended."""
        if not self._unfinished and self._deadline is not None and not self._deadline.expired():
            self._deadline.reschedule(asyncio.get_running_loop().time() + STALL_SECONDS)

    async def _admit(self, request: HttpRequest) -> list[Request]:
        service = self._service
        async with service.intake.receive(request, self._reservation) as received:
            call = self._call = await received.run(partial(self._parse, received.data), QUICK_TO_PARSE)
            name = request.scope[REQUEST_ID]
            if call.body.request_id and not usable_id(request.headers.get("x-request-id")):
                name = call.body.request_id
                request.scope[REQUEST_ID] = usable_id(name) or request.scope[REQUEST_ID]
            call.head[call.id_field] = f"{call.id_prefix}{name}"
            samples = len(call.prompts) * call.params.n
            if samples > (limit := service.samples.limit):
                raise ApiError(400, f"n times the number of prompts is {samples}, and the limit is {limit}", "n")
            self._reservation.take(service.samples, samples)
            if call.copied_entries:
                self._reservation.take(service.bytes, call.copied_entries * ENTRY_BYTES)
            if call.is_constrained:
                requests, size = await service.intake.compile(received, self._prepare)
            else:
                quick_below = QUICK_TO_TOKENIZE if call.has_text else QUICK_TO_PARSE
                is_light = samples <= FEW_SAMPLES and call.copied_entries <= FEW_COPIED_ENTRIES
                requests, size = await received.run(self._prepare, quick_below if is_light else 0)
        self._reservation.take(service.tokens, size.tokens)
        self._reservation.take(service.logprobs, size.logprobs)
        self._is_small = samples <= FEW_SAMPLES and (size.logprobs == 0 or call.params.prompt_logprobs is None)
        return requests

    def _prepare(self) -> tuple[list[Request], Size]:
        """Returns the requests, and the room to reserve for them."""
        call, service, requests = self._call, self._service, []
        name, largest, expected = secrets.token_hex(16), Size(), Size()  # a client's id need not be unique
        with naming_fields(vars(call.body), call.prompt_field, call.constraint_field):
            for index, prompt in enumerate(call.prompts):
                try:
                    request = service.engine.prepare_request(f"{name}-{index}", call.resolve(prompt), call.params)
                except InvalidRequestError as error:
                    if len(call.prompts) > 1:
                        error.args = (f"{error} (at index {index})",)
                    raise
                requests.append(request)
                largest = largest.plus(call.size(request, request.group.max_tokens))
                expected = expected.plus(call.size(request, new_tokens := call.expected_tokens(request)))
                if new_tokens < request.group.max_tokens:
                    self._open_ended[request.request_id] = request, new_tokens
                service.check_size(largest)
        call.drop_input()
        return requests, expected

    async def _whole(self, stream: OutputStream) -> None:
        outputs, _ = await stream.read()
        for output in outputs.values():
            check_samples(output.outputs)  # while the status can still say so
        parts, is_light = self._call.answer(outputs), self._is_small and self._has_few_scores(outputs)
        data, is_all = await self._format(parts, is_light)
        length = [(b"content-length", b"%d" % len(data))] if is_all else []
        await self._send({"type": "http.response.start", "status": 200, "headers": _JSON_HEADERS + length})
        if not is_all:
            await self._write(data)
            data = await self._write_batches(parts, is_light=False)
        await self._write(data, is_last=True)

    async def _stream(self, stream: OutputStream) -> None:
        call = self._call
        await self._send({"type": "http.response.start", "status": 200, "headers": list(_STREAM_HEADERS)})
        try:
            while True:
                unread, is_last = await stream.read()
                data = await self._write_batches(call.events(unread), self._has_few_scores(unread))
                if is_last:
                    break
                if data:
                    await self._write(data)
            data += call.last_events(None)
        except ApiError as error:
            data = call.last_events(error)
        except EngineDeadError as error:
            data = call.last_events(ApiError(503, str(error)))
        await self._write(data, is_last=True)

    def _has_few_scores(self, unread: Mapping[int, RequestOutput]) -> bool:
        call = self._call
        scores = call.scores_per_token(call.params.max_loops or self._service.engine.num_loops)
        return not scores or (not call.echoes and call.backlog(unread) * scores <= FEW_SCORES)

    async def _format(self, parts: Iterator[bytes], is_light: bool) -> tuple[bytes, bool]:
        if is_light:
            return _next_batch(parts)
        return await asyncio.get_running_loop().run_in_executor(self._service.formatters, _next_batch, parts)

    async def _write_batches(self, parts: Iterator[bytes], is_light: bool) -> bytes:
        """Write all but the last batch, and return that. The rest is not formatted once the client has left."""
        while not self._client_left.done():
            data, is_last = await self._format(parts, is_light)
            if is_last:
                return data
            await self._write(data)
            is_light = False
        return b""

    def _write(self, data: bytes, is_last: bool = False) -> Awaitable[None]:
        """This waits for a reader that has stalled, while the stream keeps only the latest outputs."""
        return write_body(self._send, data, is_last, self._extend_deadline)


def _next_batch(parts: Iterator[bytes]) -> tuple[bytes, bool]:
    """The next parts, joined, and whether they are known to be the last."""
    batch, size = [], 0
    for part in parts:
        batch.append(part)
        if (size := size + len(part)) >= BATCH_BYTES:
            return b"".join(batch), False
    return b"".join(batch), True


async def _fail_on_disconnect(receive: Receive, stream: OutputStream) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    stream.fail(ApiError(400, "the client has left"))
