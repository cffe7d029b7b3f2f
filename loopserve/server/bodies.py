"""Parses a request's body, within limits, into a checked model."""

import json
import reprlib
from collections.abc import Mapping
from functools import cache
from typing import Any, ClassVar, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import from_json

from loopserve.server.responses import ApiError, Json, invalid_field
from loopserve.server.settings import MAX_BODY_ITEMS, MAX_BODY_VALUES
from loopserve.settings.vllm_arguments import refusal


class Body(BaseModel):
    """Null means the default. A field that is not declared is refused, unless it cannot change the answer."""

    # Frozen, because pydantic otherwise makes a deep copy of each default that is a model, for every request.
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False, frozen=True)

    ignored: ClassVar[frozenset[str]] = frozenset()
    """Fields that are accepted and ignored, because they never change the answer."""
    neutral: ClassVar[Mapping[str, tuple[object, ...]]] = {}
    """Fields that are not supported, with the values at which they do nothing."""
    hints: ClassVar[Mapping[str, str]] = {}
    """Advice to append when a field of `neutral` is refused."""

    @model_validator(mode="before")
    @classmethod
    def _drop_ignored_fields(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        declared, kept = cls.model_fields, {}
        for name, value in given.items():
            if value is None or (name in cls.ignored and name not in declared):
                continue
            if name in declared:
                kept[name] = value
            elif name not in cls.neutral:
                raise ApiError(400, f"the field {reprlib.repr(name)} is not supported", name, "unsupported_parameter")
            elif message := refusal(name, value, cls.neutral[name], spell=json.dumps):
                raise ApiError(400, message + cls.hints.get(name, ""), name, "unsupported_value")
        return kept

    @classmethod
    def parse(cls, data: bytes) -> Self:
        _check_counts(data)
        try:
            given = from_json(data)  # which refuses bad UTF-8, lone surrogates and nesting beyond 200 levels
        except ValueError as error:
            raise ApiError(400, f"the body is not valid JSON: {error}") from None
        if not isinstance(given, dict):
            raise ApiError(400, "the body must be a JSON object")
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            first = error.errors(include_input=False, include_url=False)[0]
            raise invalid_field(first["loc"], first["msg"]) from None

    @classmethod
    def openapi(cls) -> Json:
        """The OpenAPI description for a route that parses this body itself, without FastAPI."""
        return {"requestBody": {"required": True, "content": {"application/json": {"schema": _schema_of(cls)}}}}


@cache
def _schema_of(body: type[Body]) -> Any:
    """Building the schemas takes most of the time that making an app does."""
    schema = body.model_json_schema()
    return _inlined(schema, schema.pop("$defs", {}))


def _check_counts(data: bytes) -> None:
    """The parser holds the GIL, so what it would build is counted first, by NumPy, which does not."""
    if len(data) <= MAX_BODY_ITEMS:
        return
    chars = np.frombuffer(data.replace(b"\\\\", b"__").replace(b'\\"', b"__"), np.uint8)
    quotes = chars == ord('"')
    outside = ~np.logical_xor.accumulate(quotes)

    def count(char: str) -> int:
        return int(np.count_nonzero((chars == ord(char)) & outside))

    for what, found, limit in (
        ("lists, objects and strings", count("[") + count("{") + count('"'), MAX_BODY_ITEMS),
        ("values", count(",") + 1, MAX_BODY_VALUES),
    ):
        if found > limit:
            raise ApiError(400, f"the body's JSON has {found} {what}, and the limit is {limit}")


def _inlined(node: Any, definitions: Json) -> Any:
    if isinstance(node, list):
        return [_inlined(item, definitions) for item in node]
    if not isinstance(node, dict):
        return node
    if "$ref" in node:
        return _inlined(definitions[node["$ref"].rpartition("/")[2]], definitions)
    return {key: _inlined(value, definitions) for key, value in node.items()}
