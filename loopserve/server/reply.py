"""Runs a generation call and writes its answer, whole or as server-sent events."""

import asyncio
import time
from collections.abc import Mapping

from fastapi import Response
from starlette.types import Receive, Scope, Send

from loopserve.engine.request import Request
from loopserve.engine.streams import OutputStream
from loopserve.errors import EngineDeadError, InvalidRequestError
from loopserve.outputs import RequestOutput
from loopserve.server.calls import Call
from loopserve.server.responses import ApiError, encode, event, naming_fields
from loopserve.server.service import Service

# Up to these sizes, work is done on the event loop: handing it to a thread would cost more than doing it.
SMALL_BODY_BYTES = 4096
FEW_SAMPLES = 16
FEW_SCORED_TOKENS = 128

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Reply(Response):
    """Uses ASGI directly, so that a chunk costs one wake-up and one write."""

    def __init__(self, call: Call, body_bytes: int, service: Service) -> None:
        super().__init__()
        self._call, self._service = call, service
        self._samples = len(call.prompts) * call.params.n
        self._is_small = body_bytes <= SMALL_BODY_BYTES and self._samples <= FEW_SAMPLES

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        streaming, arrived = self._call.body.stream, time.monotonic()
        with self._service.reserve(self._samples):
            requests = self._prepare() if self._is_small else await asyncio.to_thread(self._prepare)
            with self._service.run(requests, streaming, arrived) as stream:
                watcher = asyncio.create_task(_fail_on_disconnect(receive, stream))
                try:
                    if streaming:
                        await self._stream(stream, send)
                    else:
                        await (await self._whole(stream))(scope, receive, send)
                finally:
                    watcher.cancel()

    def _prepare(self) -> list[Request]:
        call, engine, requests = self._call, self._service.engine, []
        with naming_fields(vars(call.body), call.prompt_field):
            for index, prompt in enumerate(call.prompts):
                try:
                    requests.append(engine.prepare_request(f"{call.head['id']}-{index}", prompt, call.params))
                except InvalidRequestError as error:
                    where = f" (at index {index})" if len(call.prompts) > 1 else ""
                    raise InvalidRequestError(f"{error}{where}") from None
        return requests

    async def _whole(self, stream: OutputStream) -> Response:
        outputs, _ = await stream.read()
        is_light = self._is_small and self._call.params.logprobs is None
        body = self._answer(outputs) if is_light else await asyncio.to_thread(self._answer, outputs)
        return Response(body, media_type="application/json")

    def _answer(self, outputs: Mapping[int, RequestOutput]) -> bytes:
        """Encode one choice at a time, since the encoder holds the GIL."""
        choices = b",".join(map(encode, self._call.choices(dict(sorted(outputs.items())))))
        return b'%b,"choices":[%b]}' % (encode(self._call.head | {"usage": self._call.usage()})[:-1], choices)

    async def _stream(self, stream: OutputStream, send: Send) -> None:
        call, scores_prompts = self._call, self._call.params.prompt_logprobs is not None
        scores = call.params.logprobs is not None
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            while True:
                unread, is_last = await stream.read()
                is_heavy = scores and (scores_prompts or call.backlog(unread) > FEW_SCORED_TOKENS)
                data = await asyncio.to_thread(self._events, unread) if is_heavy else self._events(unread)
                if is_last:
                    break
                if data:  # this waits for a reader that has stalled, while the stream keeps only the latest outputs
                    await send({"type": "http.response.body", "body": data, "more_body": True})
            if call.body.stream_options.include_usage:
                data += event(call.head | {"choices": [], "usage": call.usage()})
        except ApiError as error:
            data = event(error.body())
        except EngineDeadError as error:
            data = event(ApiError(503, str(error)).body())
        await send({"type": "http.response.body", "body": data + b"data: [DONE]\n\n"})

    def _events(self, unread: Mapping[int, RequestOutput]) -> bytes:
        call, events = self._call, []
        for choice in call.choices(unread):
            chunk = {**call.head, "choices": [choice]}
            if call.body.stream_options.continuous_usage_stats:
                chunk["usage"] = call.usage()
            events.append(event(chunk))
        return b"".join(events)


async def _fail_on_disconnect(receive: Receive, stream: OutputStream) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    stream.fail(ApiError(400, "the client has left"))
