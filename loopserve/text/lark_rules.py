"""Collects the rules of a Lark grammar, in llguidance's dialect."""

import json
from typing import Any

from loopserve.errors import InvalidRequestError
from loopserve.text.bare_strings import ANY, SOME
from loopserve.text.json_schema import Schema, enforceable, rewritten

MAX_CHARACTERS = 2**21  # a schema's parts are repeated for each reference to them
_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_OPTIONS |= {"json_allow_general_unicode_escapes": True}


class Rules:
    def __init__(self) -> None:
        self._lines = [f"{ANY}: /(?s:.*)/", f"{SOME}: /(?s:.+)/", r"SPACE: /[ \n]{1,4}/"]
        self._names: dict[tuple[str, str, str], str] = {}
        self._characters = 0

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def add(self, body: str, prefix: str = "rule", options: str = "") -> str:
        """Adds a rule, or with a prefix in capitals a terminal, and returns its name."""
        if (key := (body, prefix, options)) not in self._names:
            self._names[key] = f"{prefix}_{len(self._lines)}"
            self.define(self._names[key] + options, body)
        return self._names[key]

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")
        self._characters += len(body)
        if self._characters > MAX_CHARACTERS:
            raise InvalidRequestError(f"tools is too large: its grammar has more than {MAX_CHARACTERS} characters")

    def json(self, schema: Any, is_compact: bool = False) -> str:
        """The rule for JSON under a simplified schema, with the spacing that most templates write, or with none."""
        options = _OPTIONS | {"item_separator": ",", "key_separator": ":"} if is_compact else _OPTIONS
        schema = enforceable(schema if isinstance(schema, dict) else {"allOf": [schema]})
        return self.add(f"%json {json.dumps(schema | {'x-guidance': options}, ensure_ascii=False)}")

    def json_part(self, root: Schema, part: Any, pointer: str, types: list[str] | None = None) -> str:
        """The same for a part of a schema, which `pointer` leads to, or for its values of some types."""
        whole: Schema = {"allOf": [part]}
        if '"$ref"' in json.dumps(part):
            whole = {"$defs": {"tool": moved(root, "/$defs/tool")}, "$ref": f"#/$defs/tool{pointer}"}
        return self.json(whole if types is None else whole | {"type": types})


def moved(schema: Schema, pointer: str) -> Any:
    """A copy whose references find their targets once it stands at this place in another schema."""

    def move(part: Schema) -> Schema:
        part.pop("$id", None)
        if isinstance(reference := part.get("$ref"), str) and (reference == "#" or reference.startswith("#/")):
            part["$ref"] = f"#{pointer}{reference[1:]}"
        return part

    return rewritten(schema, move)
