"""What a schema allows, split into its strings, as a Lark terminal for text without quotes, and its other types."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from loopserve.text.json_schema import ASSERTIONS, NUMERIC, STRUCTURE, Schema, target, type_of, types_of
from loopserve.text.validation import json_string

ANY, SOME = "ANY", "SOME"
"""The names that a grammar must give to the terminals for any text, and for any that is not empty."""
OTHER_TYPES = frozenset({"null", "boolean", "number", "array", "object"})
_LONGEST_TERMINAL = 2**19  # characters. References can double it at each level
STRING_KEYWORDS = frozenset({"minLength", "maxLength", "pattern"})
_KNOWN = STRUCTURE | NUMERIC | STRING_KEYWORDS | {"type", "enum", "const", "$ref", "allOf", "anyOf", "oneOf"}
_REGEX_PART = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|\((?:\?(?:P?<\w+>|:))?|.", re.DOTALL)
_FLAGS = re.compile(r"\(\?[isu]+\)")


class Values(NamedTuple):
    strings: str | None
    """The terminal for the schema's strings, or None if it allows none."""
    types: frozenset[str]
    """The types of the values that are not strings. It may include types that the schema forbids."""


class NotBareError(Exception):
    """The schema's strings have no terminal."""


class BareStrings:
    """Reads the parts of one simplified schema."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._known: dict[int, Values | None] = {}

    def of(self, schema: Any) -> Values:
        if isinstance(schema, bool):
            return Values(ANY, OTHER_TYPES) if schema else Values(None, frozenset())
        if id(schema) not in self._known:
            self._known[id(schema)] = None  # for a schema that refers to itself
            self._known[id(schema)] = self._read(schema)
        if (values := self._known[id(schema)]) is None:
            raise NotBareError
        return values

    def _read(self, schema: Any) -> Values:
        if not isinstance(schema, dict) or (schema.keys() & ASSERTIONS) - _KNOWN:
            raise NotBareError
        if not all(isinstance(name, str) and name in {"string", *OTHER_TYPES} for name in types_of(schema)):
            raise NotBareError
        types = frozenset(types_of(schema))
        parts = [Values(ANY if "string" in types else None, types & OTHER_TYPES)]
        parts += [_listed([schema["const"]])] if "const" in schema else []
        parts += [_listed(_list(schema["enum"]))] if "enum" in schema else []
        parts += [self.of(target(schema, self._root))] if "$ref" in schema else []
        parts += map(self.of, _list(schema.get("allOf", [])))
        parts += [self._union(_list(schema[key]), key == "oneOf") for key in ("anyOf", "oneOf") if key in schema]
        types = frozenset.intersection(*(part.types for part in parts))
        if any(part.strings is None for part in parts):
            return Values(None, types)
        terminals = [part.strings for part in parts if part.strings and part.strings != ANY]
        if schema.keys() & {"minLength", "maxLength"}:
            terminals.append(_of_length(schema.get("minLength", 0), schema.get("maxLength")))
        if "pattern" in schema:
            terminals.append(_containing(schema["pattern"]))
        return Values(_joined(terminals, " & ") if terminals else ANY, types)

    def _union(self, branches: list[Any], is_exclusive: bool) -> Values:
        found = [self.of(branch) for branch in branches]
        terminals = [values.strings for values in found if values.strings is not None]
        if is_exclusive and len(terminals) > 1:  # only different constants are sure not to overlap
            constants = [branch.get("const") for branch in branches if isinstance(branch, dict)]
            if len({text for text in constants if isinstance(text, str)}) < len(terminals):
                raise NotBareError
        strings = ANY if ANY in terminals else _joined(terminals, " | ") if terminals else None
        return Values(strings, frozenset().union(*(values.types for values in found)))


def _list(value: Any) -> list[Any]:
    if not isinstance(value, list):
        raise NotBareError
    return value


def _joined(terminals: Sequence[str], operator: str) -> str:
    if sum(map(len, terminals)) > _LONGEST_TERMINAL:
        raise NotBareError
    return terminals[0] if len(terminals) == 1 else f"({operator.join(terminals)})"


def either(texts: Sequence[str]) -> str:
    some = " | ".join(json_string(text) for text in texts if text) or '""'
    return f"(({some})?)" if "" in texts else f"({some})"


def _listed(values: list[Any]) -> Values:
    texts = [value for value in values if isinstance(value, str)]
    return Values(either(texts) if texts else None, frozenset(map(type_of, values)) & OTHER_TYPES)


def _of_length(least: Any, most: Any) -> str:
    if not (type(least) is int and type(most) in (int, type(None)) and 0 <= least <= (least if most is None else most)):
        raise NotBareError
    if (least, most) == (1, None):
        return SOME
    return f"/(?s:.{{{least},{'' if most is None else most}}})/"


def _containing(pattern: Any) -> str:
    """A schema's pattern may match anywhere, unless it has anchors. Lark's regexes match all of a text."""
    from llguidance import regex_to_lark

    if not isinstance(pattern, str):
        raise NotBareError
    flags = found[0] if (found := _FLAGS.match(pattern)) else ""
    regex = _padded(_REGEX_PART.findall(pattern.removeprefix(flags)), "(?s:.*)", "(?s:.*)")
    return f"/{regex_to_lark(flags + regex, 'dw')}/"


def _padded(parts: list[str], before: str, after: str) -> str:
    """Each alternative with any text on the sides where it has no anchor."""
    alternatives: list[list[str]] = [[]]
    depth = 0
    for part in parts:
        depth += part.startswith("(") - (part == ")")
        if depth < 0:
            raise NotBareError
        if part == "|" and not depth:
            alternatives.append([])
        else:
            alternatives[-1].append(part)
    written = []
    for inner in alternatives:
        start, inner = ("", inner[1:]) if inner[:1] == ["^"] else (before, inner)
        end, inner = ("", inner[:-1]) if inner[-1:] == ["$"] else (after, inner)
        if "^" not in inner and "$" not in inner:
            written.append(f"{start}(?:{''.join(inner)}){end}")
        elif inner[0].startswith("(") and inner[-1] == ")":
            written.append(_padded(inner[1:-1], start, end))
        else:
            raise NotBareError
    return f"(?:{'|'.join(written)})"
