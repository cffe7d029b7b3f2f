"""Finds out what a chat template does with tools, by rendering a chat that has a call and its result."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from loopserve.text.tool_formats import FORMATS, OPEN, Notation, ToolFormat, as_json

_NAME, _QUESTION, _VALUE, _RESULT = "probe_name", "ProbeQuestion", "ProbeValue", "ProbeResult"
_ARGUMENTS = {"key": _VALUE}
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": ["key"]}
_TOOLS = [{"type": "function", "function": {"name": _NAME, "description": "A tool.", "parameters": _SCHEMA}}]
_BARE_TOOLS = [{"type": "function", "function": {"name": _NAME}}]


@dataclass(frozen=True)
class ToolSupport:
    variable: str | None
    """The variable from which the template reads the tools' descriptions."""
    shows_history: bool
    """False if the template leaves out a chat's first turn."""
    shows_calls: bool
    shows_results: bool
    takes_mappings: bool
    """Whether a call's arguments go to the template as a mapping, or as a string of JSON."""
    takes_many_calls: bool
    takes_bare_tools: bool
    """False if the template fails on a tool without a description or parameters."""
    has_format: bool
    """False if nothing says how the model writes a call. `format` is then tagged JSON."""
    format: ToolFormat
    notation: Notation


def probe(
    source: str, variables: Collection[str], render: Callable[[dict[str, Any]], str | None], parser: str | None
) -> ToolSupport:
    """`render` gives None if the template fails. `variables` are the names that it reads. `parser` names a format."""
    variable = next((name for name in ("tools", "xml_tools") if name in variables), None)

    def chat(arguments: object, count: int = 1, tools: object = _TOOLS) -> str | None:
        ids = [f"probecal{number}" for number in range(count)]  # Mistral wants nine letters or digits
        calls = [{"id": id_, "type": "function", "function": {"name": _NAME, "arguments": arguments}} for id_ in ids]
        messages = [
            {"role": "user", "content": _QUESTION},
            {"role": "assistant", "content": "", "tool_calls": calls},
            *({"role": "tool", "tool_call_id": id_, "name": _NAME, "content": _RESULT} for id_ in ids),
        ]
        return render({"messages": messages, "add_generation_prompt": True, variable or "tools": tools})

    arguments: object = _ARGUMENTS
    text = chat(arguments)
    # A template that wants a string fails on a mapping, or prints it as Python does.
    if (text is None or repr(_ARGUMENTS) in text) and (other := chat(as_json(_ARGUMENTS))) is not None:
        arguments, text = as_json(_ARGUMENTS), other
    shows_calls = _VALUE in text if text is not None else variable is not None and "tool_calls" in source
    names_results = shows_calls or "'tool'" in source or '"tool"' in source
    if parser is None and variable is not None:
        parser = _shown_format(text or "") or _described_format(source, shows_calls and text is not None)
    return ToolSupport(
        variable,
        text is None or _QUESTION in text,
        shows_calls,
        shows_results=shows_calls if text is None else names_results and _RESULT in text,
        takes_mappings=arguments is _ARGUMENTS or not shows_calls,
        takes_many_calls=text is None or not shows_calls or chat(arguments, 2) is not None,
        takes_bare_tools=text is None or chat(arguments, tools=_BARE_TOOLS) is not None,
        has_format=parser is not None,
        format=FORMATS[parser or "hermes"],
        notation=_notation(chat({"first": None, "second": [_VALUE]}) or ""),
    )


def _notation(text: str) -> Notation:
    if repr([_VALUE]) in text:
        return Notation.PYTHON
    return Notation.PYTHON_WORDS if "first>\nNone" in text else Notation.JSON


def _shown_format(text: str) -> str | None:
    compact = "".join(text.split())
    return next(
        (name for name, form in FORMATS.items() if "".join(form.write(_NAME, _ARGUMENTS).split()) in compact), None
    )


def _described_format(source: str, shows_other: bool) -> str | None:
    """For a template that tells the model how to write a call, but shows none in exactly that way."""
    source = source.replace("\\", "")
    if OPEN in source and "<parameter=" in source:
        return "qwen3_xml"
    if OPEN in source:
        return None if "<function=" in source or "<arg_key>" in source else "hermes"
    return "llama3_json" if '{"name": ' in source and '"parameters": ' in source and not shows_other else None
