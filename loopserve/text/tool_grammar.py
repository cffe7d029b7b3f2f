"""The Lark grammar of a reply that may call tools, in llguidance's dialect."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from loopserve.errors import InvalidRequestError
from loopserve.text.json_schema import NAMED_SCHEMAS, enforceable
from loopserve.text.tool_formats import OPEN, PARAMETER_END, PYTHON_TAG, LlamaJson, Xml
from loopserve.text.tool_values import BareString, Parameter, xml_parameters
from loopserve.text.tools import MAX_TOOLS_CHARACTERS, ToolUse

_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_COMMON = ("ANY: /(?s:.*)/", "SOME: /(?s:.+)/", r"SPACE: /[ \n]{1,4}/")


def tool_grammar(use: ToolUse, tag_ids: Mapping[str, int], answer: dict[str, Any] | None = None) -> str:
    """`tag_ids` has the format's tags that are tokens. `answer` is the schema of a reply that calls no tool."""
    schemas = {name: _enforceable(f"tools: in the parameters of {name!r}", own) for name, own in use.schemas.items()}
    writer, answer = _Writer(replace(use, schemas=schemas), tag_ids), _enforceable("beside tools", answer)
    try:
        start = writer.llama(answer) if isinstance(use.format, LlamaJson) else writer.tagged(answer)
    except RecursionError:
        raise InvalidRequestError("tools are nested too deeply") from None
    return "\n".join([f"start: {start}", *_COMMON, *writer.rules])


def _enforceable(where: str, schema: Any) -> Any:
    try:
        return enforceable(schema)
    except ValueError as error:
        raise InvalidRequestError(f"{where}, the JSON schema is invalid or not supported: {error}") from None


class _Writer:
    def __init__(self, use: ToolUse, tag_ids: Mapping[str, int]) -> None:
        self._use, self._format, self._tag_ids = use, use.format, tag_ids
        self.rules: list[str] = []
        self._copied = 0  # characters of schemas that were repeated for their references

    def tagged(self, answer: dict[str, Any] | None) -> str:
        use, tag = self._use, _literal(OPEN)
        if not use.may_call:
            return self._rule(f"SOME & ~(ANY {tag} ANY)", "TEXT") + "?"
        gaps = _either(opener.removeprefix(OPEN) for opener in self._format.openers)
        bodies = " | ".join(f"{_literal(self._format.header(name))} {self._arguments(name)}" for name in use.schemas)
        closers = " | ".join(map(self._with_tokens, self._format.closers))
        call = self._rule(f"{gaps} ({bodies}) ({closers})")
        opener = self._with_tokens(OPEN)
        calls = call + f" (SPACE? {opener} {call})*" * use.allows_many + " SPACE?"
        if use.choice == "required":
            return f"SPACE? {opener} {calls}"
        if answer is not None:
            return f"SPACE? ({opener} {calls} | {self._json(answer)})"
        # A model can also spell the tag with other tokens, which reads the same and so must start a call too.
        self.rules.append(f"spelt[lazy]: ANY {tag}")
        return f"SOME? | (spelt{f' | SOME? {opener}' * (OPEN in self._tag_ids)}) {calls}"

    def llama(self, answer: dict[str, Any] | None) -> str:
        use = self._use
        tag = f"<[{self._tag_ids[PYTHON_TAG]}]>" if PYTHON_TAG in self._tag_ids else _literal(PYTHON_TAG)
        heads = {name: f'{{"name": "{name}"' for name in use.schemas}
        text = self._rule(rf"SOME & ~(/\s*/ {_either([PYTHON_TAG, *heads.values()])} ANY)", "TEXT")
        if not use.may_call:
            return f"{text}?"
        rests = {
            name: self._rule(f'{_literal(self._format.header(name).removeprefix(head))} {self._arguments(name)} "}}"')
            for name, head in heads.items()
        }
        call = self._rule(" | ".join(f"{_literal(heads[name])} {rest}" for name, rest in rests.items()))
        more = f" ({_literal(self._format.separator)} {call})*" * use.allows_many
        if use.choice == "required":
            return f"SPACE? {tag}? {call}{more}"
        if answer is None:
            # The lexer never backs up, so white space must be in the lexeme that competes with the text.
            firsts = (f"{self._rule(f'SPACE? {_literal(heads[name])}', 'HEAD')} {rest}" for name, rest in rests.items())
            return f"{text}? | ({' | '.join(firsts)} | {tag} {call}){more}"
        # For the same reason, a call that competes with a JSON answer must be JSON throughout.
        if isinstance(properties := answer.get("properties", {}), dict) and "parameters" not in properties:
            answer = answer | {"properties": properties | {"parameters": False}}  # or it could pass for a call
        whole = " | ".join(self._json(_call_schema(name, schema)) for name, schema in use.schemas.items())
        return f"SPACE? ({tag}? ({whole}){more} | {self._json(answer)})"

    def _rule(self, body: str, prefix: str = "rule", options: str = "") -> str:
        """Adds a rule, or with a prefix in capitals a lexeme, and returns its name."""
        name = f"{prefix}_{len(self.rules)}"
        self.rules.append(f"{name}{options}: {body}")
        return name

    def _json(self, schema: Any) -> str:
        schema = schema if isinstance(schema, dict) else {"allOf": [schema]}
        return self._rule(f"%json {json.dumps(schema | {'x-guidance': _SPACING}, ensure_ascii=False)}")

    def _with_tokens(self, text: str) -> str:
        """Text that may end with a tag. One that is a token must be named by its id: no string matches it."""
        for tag, token in self._tag_ids.items():
            if text.endswith(tag):
                return f"{_literal(text.removesuffix(tag))} <[{token}]>" if text != tag else f"<[{token}]>"
        return _literal(text)

    def _arguments(self, name: str) -> str:
        schema = self._use.schemas[name]
        if not isinstance(self._format, Xml):
            return self._json(schema)
        return " ".join(
            f"({_literal(Xml.parameter(key))} {self._value(own, schema)}){'' if own.is_required else '?'}"
            for key, own in xml_parameters(name, schema).items()
        )

    def _value(self, parameter: Parameter, root: dict[str, Any]) -> str:
        """An XML parameter's value, with its closing tag."""
        if parameter.string is not None:
            return self._bare_string(parameter.string)
        schema = parameter.schema
        if '"$ref"' in json.dumps(schema):
            self._copied += len(json.dumps(root))
            if self._copied > MAX_TOOLS_CHARACTERS:
                raise InvalidRequestError(
                    "tools is too large for calls in XML, where each parameter with a $ref counts as its tool's whole "
                    f"schema: the limit is {MAX_TOOLS_CHARACTERS} characters"
                )
            schema = {"$defs": {"tool": _moved(root, "/$defs/tool")}, "$ref": f"#/$defs/tool{parameter.pointer}"}
        return f"{self._json(schema)} {_literal(PARAMETER_END)}"

    def _bare_string(self, string: BareString) -> str:
        if string.choices is not None:
            body = _either(string.choices)
        else:
            body = "ANY" if string.longest is None else f"/(?s:.{{0,{string.longest - string.shortest}}})/"
            if string.shortest:
                # The closing tag must not start too early. To exclude it from all of a long text costs too much.
                body = rf"(/(?s:.{{{string.shortest}}})/ & ~/(?s:.*\n(<.*)?)/) {body}"
        null = ' | "null"' * string.nullable
        return self._rule(f"({body}{null}) {_literal(PARAMETER_END)}", options="[lazy]")


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _either(texts: Iterable[str]) -> str:
    choices = list(texts)
    some = " | ".join(_literal(text) for text in choices if text) or '""'
    return f"({some}){'?' * ('' in choices)}"


def _moved(schema: Any, pointer: str) -> Any:
    """A copy whose references find their targets once it stands at this place in another schema."""
    if isinstance(schema, list):
        return [_moved(item, pointer) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved: dict[str, Any] = {}
    for key, value in schema.items():
        if key == "$ref" and isinstance(value, str) and (value == "#" or value.startswith("#/")):
            moved[key] = f"#{pointer}{value[1:]}"
        elif key in NAMED_SCHEMAS and isinstance(value, dict):
            moved[key] = {name: _moved(own, pointer) for name, own in value.items()}
        elif key not in ("$id", "$schema"):
            moved[key] = value if key in ("const", "enum") else _moved(value, pointer)
    return moved


def _call_schema(name: str, schema: dict[str, Any]) -> dict[str, Any]:
    properties = {"name": {"const": name}, "parameters": _moved(schema, "/properties/parameters")}
    return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
