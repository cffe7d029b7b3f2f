"""JSON as it is sent."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from fastapi import Response
from pydantic_core import to_json

Json: TypeAlias = dict[str, Any]


def encode(value: object) -> bytes:
    """ASCII only, because some clients also end a line of a stream at U+0085 and U+2028."""
    return to_json(value, ensure_ascii=True)


def event(value: object) -> bytes:
    return b"data: %b\n\n" % encode(value)


def json_response(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(encode(value), status, headers, "application/json")
