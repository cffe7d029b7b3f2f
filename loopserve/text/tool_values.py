"""How each argument is written in the XML form, where only the schema gives a value's type."""

import ast
import re
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from loopserve.errors import InvalidRequestError
from loopserve.text.bare_strings import OTHER_TYPES, BareStrings, NotBareError
from loopserve.text.json_schema import ASSERTIONS, Schema, target
from loopserve.text.tool_formats import Notation, as_json
from loopserve.text.validation import fault

PYTHON_WORDS = {"None": "null", "True": "true", "False": "false"}
VALUE_STARTS = "[{-0123456789"
"""The first characters of arrays, objects and numbers."""
_ROOT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
_PYTHON_PART = re.compile(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|None|True|False""")


@dataclass(frozen=True)
class Parameter:
    is_required: bool
    root: Schema
    schema: Any
    pointer: str
    """Where `schema` lies in `root`, which is the tool's whole schema."""
    strings: str | None
    """The Lark terminal of the strings, which are written bare. If it is None, any string is written as JSON."""
    words: dict[str, str]
    """Each way to write null, true or false, with its JSON."""
    types: frozenset[str]
    """The types of the values that are in neither `strings` nor `words`."""
    takes_python: bool
    """Whether an array or an object may be written as Python prints it."""

    def read(self, text: str) -> str:
        """A whole value as JSON. Text that is a valid array, object or number is not a string."""
        try:
            value = _PYTHON_PART.sub(_part_as_json, text) if self.takes_python else text
        except (ValueError, SyntaxError):
            return as_json(text)
        if self.strings is None:
            return value
        is_other = text == text.strip() and not fault(value, self.root, self.schema)
        return value if is_other else as_json(text)


def _part_as_json(match: re.Match[str]) -> str:
    if not match[0].startswith("'"):
        return PYTHON_WORDS.get(match[0], match[0])
    value = as_json(ast.literal_eval(match[0]))
    value.encode()  # raises for half of a surrogate pair
    return value


def xml_parameters(name: str, root: Schema, notation: Notation) -> dict[str | None, Parameter]:
    """By key. None stands for any key that is not listed, if the schema allows one."""
    schema, pointer = root, ""
    if "properties" not in root and "required" not in root and isinstance(whole := target(root, root), dict):
        schema, pointer = {key: root[key] for key in root if key != "$ref"} | whole, root["$ref"][1:]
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
    parts: dict[str | None, tuple[Any, str]] = {
        key: (part, f"{pointer}/properties/{pointer_step(key)}") for key, part in properties.items()
    }
    if schema.get("additionalProperties", False) is not False:
        parts[None] = schema["additionalProperties"], f"{pointer}/additionalProperties"
    reader, needed = BareStrings(root), set(required)
    return {key: _parameter(key in needed, root, *part, reader, notation) for key, part in parts.items()}


def _parameter(
    is_required: bool, root: Schema, schema: Any, pointer: str, reader: BareStrings, notation: Notation
) -> Parameter:
    try:
        strings, types = reader.of(schema)
    except (NotBareError, RecursionError):
        strings, types = None, OTHER_TYPES | {"string"}
    words = {}
    for python, word in PYTHON_WORDS.items():
        if ("null" if word == "null" else "boolean") in types and not fault(word, root, schema):
            words[word] = word
            if strings is None or notation is not Notation.JSON:  # otherwise this template means the string
                words[python] = word
    takes_python = notation is Notation.PYTHON and bool(types & {"array", "object"})
    return Parameter(is_required, root, schema, pointer, strings, words, types - {"null", "boolean"}, takes_python)


def pointer_step(key: str) -> str:
    return quote(key.replace("~", "~0").replace("/", "~1"), safe="")
