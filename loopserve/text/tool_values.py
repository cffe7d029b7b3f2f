"""How each argument is written in the XML form, where only the schema gives a value's type."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import quote, unquote

from loopserve.errors import InvalidRequestError
from loopserve.text.json_schema import ASSERTIONS
from loopserve.text.tool_formats import PARAMETER_END

_ROOT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
_HIGHEST_MINIMUM = 64  # of a bare string's length, beyond which its lexer is too slow
_LONGEST_CHAIN = 16  # of references and unions


@dataclass(frozen=True)
class BareString:
    """A string that is written without quotes."""

    choices: tuple[str, ...] | None = None
    shortest: int = 0
    longest: int | None = None
    nullable: bool = False


@dataclass(frozen=True)
class Parameter:
    is_required: bool
    schema: Any
    pointer: str
    """Where `schema` lies in the tool's."""
    string: BareString | None
    """None if the value is written as JSON."""


def xml_parameters(name: str, root: dict[str, Any]) -> dict[str, Parameter]:
    schema, pointer = root, ""
    if "properties" not in root and "required" not in root and isinstance(target := _target(root, root), dict):
        schema, pointer = {key: root[key] for key in root if key != "$ref"} | target, root["$ref"][1:]
    if others := (schema.keys() & ASSERTIONS) - _ROOT_KEYWORDS:
        raise InvalidRequestError(
            f"tools: the parameters of {name!r} have {min(others)!r} at their top, which calls in XML cannot follow"
        )
    properties, required = schema.get("properties", {}), schema.get("required", [])
    is_listed = isinstance(properties, dict) and isinstance(required, list)
    if not (is_listed and all(isinstance(key, str) and key in properties for key in required)):
        raise InvalidRequestError(f"tools: the parameters of {name!r} must list each required key under properties")
    if any("\n" in key for key in properties):  # the parser could take its tag for another's
        raise InvalidRequestError(f"tools: a parameter of {name!r} has a line break in its name, which XML cannot hold")
    needed = set(required)
    return {
        key: Parameter(key in needed, own, f"{pointer}/properties/{_escaped(key)}", _bare_string(own, root))
        for key, own in properties.items()
        if own is not False or key in needed
    }


def _escaped(key: str) -> str:
    return quote(key.replace("~", "~0").replace("/", "~1"), safe="")


def _target(schema: Mapping[str, Any], root: Any) -> Any:
    """What the schema's `$ref` points to, if that is a plain path in the same document."""
    reference = schema.get("$ref")
    if not (isinstance(reference, str) and reference.startswith("#/")):
        return None
    for step in unquote(reference[2:]).split("/"):
        root = root.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(root, dict) else None
    return root


def _bare_string(schema: Any, root: dict[str, Any], depth: int = 0) -> BareString | None:
    """None unless the schema allows only strings and maybe null, under limits that bare text can be held to."""
    if not isinstance(schema, dict) or depth > _LONGEST_CHAIN:
        return None
    own = {key: value for key, value in schema.items() if key in ASSERTIONS}
    match own:
        case {"$ref": _} if len(own) == 1:
            return _bare_string(_target(own, root), root, depth + 1)
        case {"allOf": [only]} if len(own) == 1:
            return _bare_string(only, root, depth + 1)
        case {"anyOf": [other, {"type": "null"} as null] | [{"type": "null"} as null, other]} if len(own) == 1:
            found = _bare_string(other, root, depth + 1) if null.keys() & ASSERTIONS == {"type"} else None
            return found and replace(found, nullable=True)
    kind = own.pop("type", None)
    takes_null = kind in (["string", "null"], ["null", "string"])
    if not (kind in (None, "string", ["string"]) or takes_null):
        return None
    if own.keys() in ({"enum"}, {"const"}):
        values = own.get("enum", [own.get("const")])
        texts = tuple(value for value in values if value is not None) if isinstance(values, list) else ()
        if not texts or not all(isinstance(text, str) and PARAMETER_END not in text for text in texts):
            return None
        return BareString(texts, nullable=None in values and (takes_null or kind is None))
    are_counts = all(type(value) is int and value >= 0 for value in own.values())
    if kind is None or not (own.keys() <= {"minLength", "maxLength"} and are_counts):
        return None
    shortest, longest = own.get("minLength", 0), own.get("maxLength")
    if shortest > (_HIGHEST_MINIMUM if longest is None else min(longest, _HIGHEST_MINIMUM)):
        return None
    return BareString(None, shortest, longest, takes_null)
