"""Checks a chat's `tools`, `tool_choice` and `parallel_tool_calls`."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal
from weakref import WeakValueDictionary

from loopserve.errors import InvalidRequestError, blaming
from loopserve.settings.checks import Checker
from loopserve.text.json_schema import simplified
from loopserve.text.tool_formats import BlockJson, Notation, ToolFormat
from loopserve.text.tool_support import ToolSupport
from loopserve.text.tool_values import Parameter, xml_parameters

MAX_TOOLS = 128
MAX_TOOLS_CHARACTERS = 2**18
SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema", "schema")  # ours, and those of other APIs

_NAME = re.compile(r"[A-Za-z0-9_.:/-]{1,128}")
_COMBINERS = ("$ref", "allOf", "anyOf", "oneOf", "minProperties", "additionalProperties")
_CHOICES = "'none', 'auto', 'required' or {'type': 'function', 'function': {'name': ...}}"

_check = Checker(InvalidRequestError)


@dataclass(frozen=True, eq=False)
class ToolUse:
    described: list[Any]
    """The tools, as the chat template gets them."""
    format: ToolFormat
    choice: Literal["none", "auto", "required"] | None = None
    """None only hands the tools to the template: calls are neither constrained nor read."""
    schemas: Mapping[str, dict[str, Any]] = field(default_factory=dict)
    """By name, the simplified schema of each tool that the model may call, and that the prompt must therefore show."""
    allows_many: bool = True
    notation: Notation = Notation.JSON
    before_choice: "ToolUse | None" = None
    """The same tools as they were checked. Holding them spares other requests that check."""

    @property
    def may_call(self) -> bool:
        return self.choice in ("auto", "required")

    @property
    def calls_in_blocks(self) -> bool:
        return self.may_call and isinstance(self.format, BlockJson)

    @cached_property
    def xml_parameters(self) -> dict[str, dict[str | None, Parameter]]:
        return {name: xml_parameters(name, schema, self.notation) for name, schema in self.schemas.items()}


_in_use: WeakValueDictionary[tuple[object, ...], ToolUse] = WeakValueDictionary()  # so all prompts share one copy


@blaming("tools")
def check_tools(tools: object, choice: object, parallel: object, support: ToolSupport) -> ToolUse | None:
    """None if there are no tools. A `choice` of None is "auto", unless the template has a format that is unknown."""
    many = _check.flag("parallel_tool_calls", parallel) and support.takes_many_calls
    described = [] if tools is None else _check.items("tools", tools, MAX_TOOLS)
    if not described:
        if choice not in (None, "none", "auto"):
            raise _check.refuse("tool_choice", "'none' or 'auto' when there are no tools", choice)
        return None
    text = _as_text(described)
    key = text, support.format, support.notation
    checked = _in_use.get(key) or _in_use.setdefault(key, _parsed(text, support))
    use = _chosen(replace(checked, allows_many=many, before_choice=checked), "auto" if choice is None else choice)
    if choice is None and support.variable is not None and not support.has_format:
        use = replace(use, choice=None)  # the caller reads the calls from the text, as with vLLM's `LLM.chat`
    if use.choice == "auto" and not support.has_format:
        reason = "knows no tools" if support.variable is None else "writes tool calls in an unknown format"
        raise InvalidRequestError(
            f"tool_choice 'auto' needs a model that was trained to call tools, and this chat template {reason}. "
            "Set tool_choice to 'required' or name a function, or start with a chat template or a tool call parser "
            "that fits the model",
            "tool_choice",
        )
    if use.choice == "none" and not support.has_format:
        use = replace(use, choice=None, schemas={})
    return _in_use.setdefault((*key, use.choice, tuple(use.schemas), use.allows_many), use)


def _as_text(tools: list[Any]) -> str:
    with _plain_json():
        text = json.dumps(tools, ensure_ascii=False, allow_nan=False, default=_as_dict)
    if len(text) > MAX_TOOLS_CHARACTERS:
        raise InvalidRequestError(f"tools has {len(text)} characters of JSON, and the limit is {MAX_TOOLS_CHARACTERS}")
    return text


def _parsed(text: str, support: ToolSupport) -> ToolUse:
    with _plain_json():
        described = json.loads(text.encode())
    schemas: dict[str, dict[str, Any]] = {}
    for index, tool in enumerate(described):
        name, schema = _function(f"tools[{index}]", tool)
        if schemas.setdefault(name, schema) is not schema:
            raise InvalidRequestError(f"tools has more than one tool named {name!r}")
    return ToolUse(described, support.format, "auto", schemas, notation=support.notation)


@contextmanager
def _plain_json() -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequestError(f"tools must be plain JSON: {error}") from None


def _as_dict(value: object) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"it holds a {type(value).__name__}")
    return dict(value)


def _function(where: str, tool: object) -> tuple[str, dict[str, Any]]:
    if not (isinstance(tool, dict) and tool.get("type", "function") == "function"):
        raise _check.refuse(where, "a tool of the type 'function'", tool)
    if not isinstance(function := tool.get("function"), dict):
        raise _check.refuse(f"{where}.function", "an object with a name", function)
    name, schema = function.get("name"), function.get("parameters")
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise _check.refuse(f"the name of {where}", "1 to 128 letters, digits and characters of _.:/-", name)
    strays = [key for key in SCHEMA_KEYS if tool.get(key) or function.get(key)]
    if schema is None and strays:
        raise InvalidRequestError(f"{where} has {strays[0]!r}, but its schema must be the function's 'parameters'")
    if not isinstance(function.get("description"), str | None):
        raise _check.refuse(f"the description of {where}", "a string", function["description"])
    if not isinstance(schema, dict | None) or (schema or {}).get("type", "object") != "object":
        raise _check.refuse(f"the parameters of {where}", "a JSON Schema of the type 'object'", schema)
    schema = {**(schema or {}), "type": "object"}
    try:
        return name, simplified(schema) if schema.get("patternProperties") else _closed(simplified(schema))
    except ValueError as error:
        raise InvalidRequestError(f"the schema of {where} is not supported: {error}") from None


def _closed(schema: dict[str, Any]) -> dict[str, Any]:
    """A function takes no arguments beyond those that it lists, unless its schema says so."""
    properties, required = schema.get("properties", {}), schema.get("required", [])
    if any(keyword in schema for keyword in _COMBINERS) or not isinstance(properties, dict):
        return schema
    if not isinstance(required, list) or not all(isinstance(key, str) and key in properties for key in required):
        return schema
    return {**schema, "additionalProperties": False}


def _chosen(use: ToolUse, choice: object) -> ToolUse:
    match choice:
        case "none" | "auto" | "required":
            return replace(use, choice=choice)
        case {"type": "function"}:
            return replace(use, choice="required", schemas=_named(use, [choice]), allows_many=False)
        case {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [_, *_] as listed},
        }:
            return replace(use, choice=mode, schemas=_named(use, listed))
    raise _check.refuse("tool_choice", _CHOICES, choice)


@blaming("tool_choice")
def _named(use: ToolUse, entries: Any) -> dict[str, dict[str, Any]]:
    schemas = {}
    for entry in entries:
        match entry:
            case {"function": {"name": str(name)}} if name in use.schemas:
                schemas[name] = use.schemas[name]
            case {"function": {"name": name}}:
                raise _check.refuse("the name in tool_choice", "that of one of the tools", name)
            case _:
                raise _check.refuse("tool_choice", _CHOICES, entry)
    return schemas
