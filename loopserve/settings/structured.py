"""The forms that `SamplingParams.structured_outputs` may take, and their check. The engine compiles the result."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NoReturn, TypedDict
from weakref import WeakValueDictionary

from loopserve.errors import InvalidRequestError
from loopserve.settings.checks import Checker

MAX_CONSTRAINT_CHARS = 2**19
MAX_PROPERTIES = 4096  # in one object. Compile time is quadratic in their number
KINDS = ("json", "json_object", "regex", "choice", "grammar")
_WHITESPACE = ("whitespace_pattern", "disable_any_whitespace")

_check = Checker(InvalidRequestError)


class StructuredOutputsParams(TypedDict, total=False):
    """Give exactly one of `json`, `json_object`, `regex`, `choice` and `grammar`."""

    json: Any
    """A JSON Schema: a mapping, its text, or a pydantic model class."""
    json_object: bool | None
    regex: str | None
    choice: Sequence[str] | None
    grammar: str | None
    whitespace_pattern: str | None
    disable_any_whitespace: bool


def _refuse_change(*_: object, **__: object) -> NoReturn:
    raise TypeError("structured_outputs cannot be changed in place, because requests share it: assign a new value")


class _Array(list[Any]):
    """Read-only. A deep copy is a plain list."""

    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse_change
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse_change

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


class _Object(dict[str, Any]):
    """Read-only. A deep copy is a plain dict."""

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse_change

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class _Constraint(_Object):
    @cached_property
    def text(self) -> str:
        return json.dumps(self)


_in_use: WeakValueDictionary[str, _Constraint] = WeakValueDictionary()


def as_text(constraint: Mapping[str, Any]) -> str:
    return constraint.text if isinstance(constraint, _Constraint) else json.dumps(constraint)


def shared(constraint: Mapping[str, Any]) -> Mapping[str, Any]:
    """The one read-only copy of a constraint that all prompts, samples and copies of settings refer to."""
    text = as_text(constraint)
    if (found := _in_use.get(text)) is None:
        found = _in_use[text] = _Constraint(json.loads(text, object_hook=_read_only_object))
        found.text = text
    return found


def _read_only_object(members: dict[str, Any]) -> _Object:
    return _Object({key: _read_only(value) for key, value in members.items()})


def _read_only(value: Any) -> Any:
    return _Array(map(_read_only, value)) if isinstance(value, list) else value


def checked(value: object) -> Mapping[str, Any]:
    """The constraint in JSON's types, with only the keys that are set."""
    if isinstance(value, _Constraint):
        return value
    if not isinstance(value, Mapping):
        raise _check.refuse("structured_outputs", f"a mapping with one of the keys {', '.join(KINDS)}", value)
    given = {key: part for key, part in value.items() if part is not None and part is not False}
    if unknown := [key for key in given if key not in (*KINDS, *_WHITESPACE)]:
        raise _check.refuse("each key of structured_outputs", f"one of {', '.join(KINDS + _WHITESPACE)}", unknown[0])
    if len(kinds := [key for key in KINDS if key in given]) != 1:
        raise InvalidRequestError(
            f"structured_outputs needs exactly one of {', '.join(KINDS)}; got {' and '.join(kinds) or 'none'}"
        )
    if len(given) > (2 if kinds[0].startswith("json") else 1):
        raise InvalidRequestError(f"structured_outputs takes one of {' and '.join(_WHITESPACE)}, and only for JSON")
    try:
        return shared({key: _CHECKS.get(key, _text)(f"structured_outputs.{key}", part) for key, part in given.items()})
    except RecursionError:
        raise InvalidRequestError("structured_outputs.json is nested too deeply") from None


def _text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise _check.refuse(name, "a string", value)
    if len(value) > MAX_CONSTRAINT_CHARS:
        raise InvalidRequestError(f"{name} has {len(value)} characters, and the limit is {MAX_CONSTRAINT_CHARS}")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise InvalidRequestError(f"{name} is not valid Unicode: it has a lone surrogate") from None
    return value


def _choices(name: str, value: object) -> list[str]:
    choices = _check.items(name, value, MAX_CONSTRAINT_CHARS)
    if not choices or not all(isinstance(choice, str) for choice in choices):
        raise _check.refuse(name, "a list of at least one string", value)
    _text(name, "".join(choices))
    return choices


def _schema(name: str, value: Any) -> dict[str, Any]:
    if isinstance(value, type) and hasattr(value, "model_json_schema"):
        value = value.model_json_schema()
    try:
        schema = json.loads(_text(name, value).removeprefix("\ufeff")) if isinstance(value, str) else value
        if not isinstance(schema, Mapping):
            raise _check.refuse(name, "a JSON Schema: an object, its text or a pydantic model class", value)
        text = json.dumps(dict(schema), ensure_ascii=False, allow_nan=False, separators=(",", ":"))
        copy: dict[str, Any] = json.loads(_text(name, text), object_hook=_within_limit)
    except InvalidRequestError:
        raise
    except (TypeError, ValueError) as error:
        raise InvalidRequestError(f"{name} is not valid JSON: {error}") from None
    return copy


def _within_limit(part: dict[str, Any]) -> dict[str, Any]:
    if isinstance(properties := part.get("properties"), dict):
        _check.items("an object's list of properties in structured_outputs.json", properties.keys(), MAX_PROPERTIES)
    return part


_CHECKS = {"json": _schema, "choice": _choices, "json_object": _check.flag, "disable_any_whitespace": _check.flag}
