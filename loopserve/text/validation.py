"""Checks finished JSON with jsonschema, in bounded time, since llguidance allows a few values that it should not.

Python's `re` can take exponential time under the GIL, so llguidance's regexes match all patterns.
"""

import json
import math
import reprlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cache
from typing import TYPE_CHECKING, Any

from loopserve.text.json_schema import Schema

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MAX_STEPS = 10**6  # keywords applied to values. Unions of references can multiply them
_LONGEST_MESSAGE = 200


class _TooCostlyError(Exception):
    pass


@dataclass
class _Run:
    steps: int = 0
    patterns: dict[str, "LLMatcher"] = field(default_factory=dict)


_run: ContextVar[_Run] = ContextVar("validation")


def fault(text: str, root: Schema, part: Any = None) -> str | None:
    """Why the text is not valid under a simplified schema, or under a `part` of it. None if it is valid."""
    from referencing import Registry

    token = _run.set(_Run())
    try:
        validator = _validator_class()(root, registry=Registry())  # the default registry would download a `$ref`
        errors = validator.evolve(schema=root if part is None else part).iter_errors(
            json.loads(text, parse_constant=_refuse_constant)
        )
        error = next(errors, None)
    except _TooCostlyError:
        return f"checking it takes more than {MAX_STEPS} steps"
    except Exception as cause:  # the text is not JSON or is too deep, or the schema is malformed
        return f"{type(cause).__name__}: {cause}"[:_LONGEST_MESSAGE]
    finally:
        _run.reset(token)
    if error is None:
        return None
    return f"{error.json_path[:_LONGEST_MESSAGE]} is {reprlib.repr(error.instance)}, against {error.validator or False}"


def load_validator() -> None:
    """Import jsonschema ahead of the first check, which running samples wait for."""
    _validator_class()


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is no JSON")


@cache
def _validator_class() -> Any:
    from jsonschema import Draft202012Validator, ValidationError, validators

    def any_of(validator: Any, branches: list[Any], value: Any, _: Schema) -> Iterator[ValidationError]:
        """Leaves a branch at its first error. jsonschema collects all, which is exponential in nested unions."""
        if all(next(validator.descend(value, branch), None) is not None for branch in branches):
            yield ValidationError("no branch fits")

    def multiple_of(validator: Any, step: float, value: Any, _: Schema) -> Iterator[ValidationError]:
        """In decimals, as the schema is written. jsonschema divides floats, and so refuses 0.3 for 0.1."""
        if validator.is_type(value, "number") and abs(value) != math.inf:
            exact = Fraction(repr(step))
            if type(value)(round(Fraction(value) / exact) * exact) != value:
                yield ValidationError("not a multiple")

    def pattern(validator: Any, regex: str, value: Any, _: Schema) -> Iterator[ValidationError]:
        if isinstance(value, str) and not _matches(regex, value):
            yield ValidationError("no match")

    keywords: dict[str, Any] = Draft202012Validator.VALIDATORS | {
        "anyOf": any_of,
        "oneOf": any_of,  # llguidance takes one only if its branches exclude each other
        "multipleOf": multiple_of,
        "pattern": pattern,
        "patternProperties": _pattern_properties,
        "additionalProperties": _additional_properties,
    }
    del keywords["unevaluatedProperties"]  # it uses `re`, and llguidance refuses it
    counted = {name: _counted(check) for name, check in keywords.items()}
    return validators.create(Draft202012Validator.META_SCHEMA, counted, type_checker=Draft202012Validator.TYPE_CHECKER)


def _counted(check: Callable[..., Any]) -> Callable[..., Any]:
    def counted(*arguments: Any) -> Any:
        run = _run.get()
        run.steps += 1
        if run.steps > MAX_STEPS:
            raise _TooCostlyError
        return check(*arguments)

    return counted


def _pattern_properties(validator: Any, patterns: Schema, value: Any, _: Schema) -> Iterator[Any]:
    for key in value if isinstance(value, dict) else ():
        for pattern, schema in patterns.items():
            if _matches(pattern, key):
                yield from validator.descend(value[key], schema, path=key)


def _additional_properties(validator: Any, others: Any, value: Any, schema: Schema) -> Iterator[Any]:
    listed, patterns = schema.get("properties", ()), schema.get("patternProperties", ())
    for key in value if isinstance(value, dict) else ():
        if key not in listed and not any(_matches(pattern, key) for pattern in patterns):
            yield from validator.descend(value[key], others, path=key)


@_counted
def _matches(pattern: str, text: str) -> bool:
    from llguidance import LLMatcher

    vocabulary, compiled = _bytes_vocabulary(), _run.get().patterns
    if pattern not in compiled:
        source = LLMatcher.grammar_from_json_schema({"type": "string", "pattern": pattern})
        compiled[pattern] = LLMatcher(vocabulary, source, log_level=0)
    tokens = [*json_string(text).encode(), vocabulary.eos_token]
    return compiled[pattern].validate_tokens(tokens) == len(tokens)


def json_string(text: str) -> str:
    """As llguidance wants it, in JSON and in Lark."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


@cache
def _bytes_vocabulary() -> "LLTokenizer":
    from llguidance import LLTokenizer

    return LLTokenizer("byte")
