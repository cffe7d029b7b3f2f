"""Lark rules for a schema's values as Python prints them, which is how some XML templates write arrays and objects.

A part of the schema that these rules cannot follow exactly is written as JSON in its place.
"""

from typing import Any

from loopserve.text.bare_strings import ANY, STRING_KEYWORDS, BareStrings, NotBareError, either
from loopserve.text.json_schema import ASSERTIONS, NUMERIC, Schema, target, types_of
from loopserve.text.lark_rules import Rules
from loopserve.text.tool_values import PYTHON_WORDS, pointer_step
from loopserve.text.validation import fault, json_string

_HEX = "[0-9a-f]"
_ESCAPE = rf"\\([\\'nrt]|x{_HEX}{{2}}|u[0-9a-cef]{_HEX}{{3}}|U000{_HEX}{{5}})"
_TEXT = rf"/([^'\\\x00-\x1f]|{_ESCAPE})*/"
_PLAIN_TEXT = r"/[^'\\\x00-\x1f]*/"
_FOLLOWED = {"type", "items", "minItems", "maxItems", "properties", "required", "additionalProperties"}
_FOLLOWED |= NUMERIC | STRING_KEYWORDS  # which say nothing of arrays and objects


class PythonLiterals:
    def __init__(self, rules: Rules, root: Schema, prefix: str) -> None:
        self._rules, self._root, self._prefix = rules, root, prefix
        self._strings = BareStrings(root)
        self._names: dict[int, str] = {}

    def containers(self, schema: Any, pointer: str) -> list[str]:
        """The rules for the arrays and the objects of a part of the schema."""
        schema = {} if schema is True else schema
        keywords = schema.keys() & ASSERTIONS if isinstance(schema, dict) else {"not"}
        if keywords == {"$ref"} and (whole := target(schema, self._root)) is not None:
            return self.containers(whole, schema["$ref"][1:])
        for union in ("anyOf", "oneOf"):
            if keywords == {union} and isinstance(schema[union], list):
                branches = enumerate(schema[union])
                return [rule for at, part in branches for rule in self.containers(part, f"{pointer}/{union}/{at}")]
        if keywords - _FOLLOWED:
            return []
        writers = {"array": self._array, "object": self._object}
        return [rule for kind, write in writers.items() if kind in types_of(schema) for rule in write(schema, pointer)]

    def _value(self, schema: Any, pointer: str) -> str:
        if id(schema) in self._names:
            return self._names[id(schema)]
        name = self._names[id(schema)] = f"{self._prefix}_{len(self._names)}"
        options = [self._rules.json_part(self._root, schema, pointer), *self.containers(schema, pointer)]
        options += [f'"{python}"' for python, word in PYTHON_WORDS.items() if not fault(word, self._root, schema)]
        try:
            strings = self._strings.of(schema).strings
        except NotBareError:
            strings = None
        if strings is not None:
            text = _TEXT if strings == ANY else f"({strings} & {_PLAIN_TEXT})"
            options.append(self._rules.add(f'''"'" {text} "'"''', "QUOTED"))
        self._rules.define(name, " | ".join(options))
        return name

    def _array(self, schema: Schema, pointer: str) -> list[str]:
        items, least, most = schema.get("items", True), schema.get("minItems", 0), schema.get("maxItems")
        if items is False or most == 0:
            return []
        item = self._value(items, f"{pointer}/items")
        more = "" if most == 1 else f'(", " {item}){{{max(least - 1, 0)},{"" if most is None else most - 1}}}'
        return [self._rules.add(f'"[" {item} {more} "]"')]

    def _object(self, schema: Schema, pointer: str) -> list[str]:
        listed, required = schema.get("properties", {}), set(schema.get("required", []))
        if not required <= listed.keys():
            return []
        opening, rest = "", ""  # the members from here on, as the first in the object and after another
        if (others := schema.get("additionalProperties", True)) is not False:
            unlisted = f"({_PLAIN_TEXT} & ~{either([*listed])})" if listed else _TEXT
            key = self._rules.add(f'''"'" {unlisted} "'"''', "KEY")
            member = f'{key} ": " {self._value(others, f"{pointer}/additionalProperties")}'
            rest = self._rules.add(f'(", " {member})*')
            opening = self._rules.add(f"{member} {rest}")
        for name, part in reversed(listed.items()):
            if part is False:
                continue
            member = f'{json_string(repr(name))} ": " {self._value(part, f"{pointer}/properties/{pointer_step(name)}")}'
            is_optional = name not in required
            opening = self._rules.add(f"{member} {rest}" + f" | {opening}" * bool(is_optional and opening))
            rest = self._rules.add(f'(", " {member}){"?" * is_optional} {rest}')
        return [self._rules.add(f'"{{" {opening} "}}"')] if opening else []
