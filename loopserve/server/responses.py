"""Encodes JSON responses and server-sent events, and turns exceptions into errors in OpenAI's format."""

import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any, TypeAlias

import msgspec
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import Send

from loopserve.errors import (
    DeviceMemoryError,
    EngineDeadError,
    EngineStateError,
    InvalidRequestError,
    LoopserveError,
    PromptTooLongError,
)
from loopserve.server.settings import BATCH_BYTES

Json: TypeAlias = dict[str, Any]

_LONGEST_MESSAGE = 1000  # a message may quote the request
_ENCODED_TOGETHER = 32
_NOT_ASCII = re.compile(r"[^\x00-\x7f]+")
_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


def encode(value: object) -> bytes:
    """An iterator becomes an array. Its items are encoded a few at a time, so they never all exist."""
    return msgspec.json.encode(value, enc_hook=_encodable)


def _encodable(value: object) -> object:
    if isinstance(value, str):  # a subclass, such as NumPy's
        return str.__str__(value)
    if not isinstance(value, Iterator):
        raise TypeError(f"JSON cannot hold a {type(value).__name__}")
    array = bytearray(b"[")
    while items := list(islice(value, _ENCODED_TOGETHER)):
        array += (b"," if len(array) > 1 else b"") + encode(items)[1:-1]
    array += b"]"
    return msgspec.Raw(array)


def event(value: object) -> bytes:
    """ASCII only, because some clients also end a line of a stream at U+0085 and U+2028."""
    if not (data := encode(value)).isascii():
        data = _NOT_ASCII.sub(lambda found: json.dumps(found[0])[1:-1], data.decode()).encode()
    return b"data: %b\n\n" % data


def json_response(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(encode(value), status, headers, "application/json")


async def write_body(send: Send, data: bytes, is_last: bool, on_progress: Callable[[], None]) -> None:
    """Write in batches, since a connection would buffer any amount for as long as its reader stalls."""
    for start in range(0, len(data) or 1, BATCH_BYTES):
        has_more = not is_last or start + BATCH_BYTES < len(data)
        await send({"type": "http.response.body", "body": data[start : start + BATCH_BYTES], "more_body": has_more})
        if has_more:
            on_progress()


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def body(self) -> Json:
        kind = _TYPES.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        param = self.param and _quotable(self.param)
        return {"error": {"message": _quotable(str(self)), "type": kind, "param": param, "code": self.code}}

    def response(self) -> Response:
        return json_response(self.body(), self.status, _HEADERS.get(self.status))


def _quotable(text: str) -> str:
    return text[:_LONGEST_MESSAGE].encode(errors="backslashreplace").decode()


def invalid_field(location: Sequence[int | str], message: str) -> ApiError:
    field = ".".join(part for part in location if isinstance(part, str))
    return ApiError(400, f"{'.'.join(map(str, location))}: {message}", field)


@contextmanager
def naming_fields(fields: Collection[str], otherwise: str, constraint: str = "structured_outputs") -> Iterator[None]:
    """Turn an `InvalidRequestError` into a 400. Its `param` stays if it is in `fields`, or becomes `otherwise`.

    `constraint` is the field from which the engine's `structured_outputs` came.
    """
    try:
        yield
    except InvalidRequestError as error:
        message, param = str(error), error.param if error.param in fields else otherwise
        if constraint != "structured_outputs":
            message = message.replace("structured_outputs.json", constraint).replace("structured_outputs", constraint)
        if error.param == "structured_outputs":
            message, param = message if constraint in message else f"{constraint}: {message}", constraint
        code = "context_length_exceeded" if isinstance(error, PromptTooLongError) else None
        raise ApiError(400, message, param, code) from None


def handle_errors(app: FastAPI) -> None:
    for kind in (ApiError, LoopserveError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _respond)


async def _respond(request: Request, error: Exception) -> Response:
    headers: Mapping[str, str] = {}
    match error:
        case ApiError():
            known = error
        case EngineDeadError() | DeviceMemoryError():
            known = ApiError(503, str(error))
        case EngineStateError():
            known = ApiError(409, str(error))
        case LoopserveError():
            known = ApiError(400, str(error))
        case RequestValidationError():
            first = error.errors()[0]
            known = invalid_field(first["loc"][1:2], first["msg"])
        case HTTPException():
            known = ApiError(error.status_code, f"{error.detail}: {request.method} {request.scope['path']}")
            headers = error.headers or {}
        case _:
            known = ApiError(500, "the server failed to answer: see its log")
    response = known.response()
    response.headers.update(headers)
    return response
