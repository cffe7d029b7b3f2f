"""The ways in which models write a tool call, and what a chat template knows of tools."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

OPEN, CLOSE = "<tool_call>", "</tool_call>"
PYTHON_TAG = "<|python_tag|>"
PARAMETER_END = "\n</parameter>"


def as_json(value: object) -> str:
    """With the separators that chat templates write, and so that models have learned."""
    return json.dumps(value, ensure_ascii=False)


class ToolFormat:
    """A call is one of `openers`, its `header`, its arguments and one of `closers`.

    The grammar and the parser are both built from these texts, so the parser reads all that the grammar allows.
    """

    openers: ClassVar[tuple[str, ...]]
    closers: ClassVar[tuple[str, ...]]
    tags: ClassVar[tuple[str, ...]] = (OPEN, CLOSE)
    """What a vocabulary may have as tokens of their own."""
    separator: ClassVar[str] = "\n"

    def header(self, name: str) -> str:
        raise NotImplementedError

    def write(self, name: str, arguments: Mapping[str, Any]) -> str:
        return f"{self.openers[0]}{self.header(name)}{as_json(arguments)}{self.closers[0]}"


class TaggedJson(ToolFormat):
    """Hermes, Qwen3, Granite 4 and SmolLM3."""

    openers = (f"{OPEN}\n", OPEN)
    closers = (f"}}\n{CLOSE}", f"}}{CLOSE}")

    def header(self, name: str) -> str:
        return f'{{"name": "{name}", "arguments": '


class LlamaJson(ToolFormat):
    openers = ("", PYTHON_TAG)
    closers = ("}",)
    tags = (PYTHON_TAG,)
    separator = "; "

    def header(self, name: str) -> str:
        return f'{{"name": "{name}", "parameters": '


class Xml(ToolFormat):
    """Qwen3-Coder and its relatives. A string stands as it is, and any other value as JSON."""

    openers = (f"{OPEN}\n",)
    closers = (f"\n</function>\n{CLOSE}",)

    def header(self, name: str) -> str:
        return f"<function={name}>"

    @staticmethod
    def parameter(key: str) -> str:
        return f"\n<parameter={key}>\n"

    def write(self, name: str, arguments: Mapping[str, Any]) -> str:
        values = {key: value if isinstance(value, str) else as_json(value) for key, value in arguments.items()}
        body = "".join(f"{self.parameter(key)}{value}{PARAMETER_END}" for key, value in values.items())
        return f"{self.openers[0]}{self.header(name)}{body}{self.closers[0]}"


FORMATS: Mapping[str, ToolFormat] = {"hermes": TaggedJson(), "qwen3_xml": Xml(), "llama3_json": LlamaJson()}


@dataclass(frozen=True)
class ToolSupport:
    """What a chat template does with tools."""

    variable: str | None
    """The one from which it reads their descriptions."""
    shows_calls: bool
    shows_results: bool
    has_format: bool
    """False if nothing says how the model writes a call. `format` is then tagged JSON."""
    format: ToolFormat
    takes_many_calls: bool


def tool_support(source: str, variables: frozenset[str], parser: str | None) -> ToolSupport:
    """`variables` are the names that the template's source reads. `parser` overrides the format that it shows."""
    variable = next((name for name in ("tools", "xml_tools") if name in variables), None)
    if parser is None and variable is not None:
        if OPEN in source:
            parser = "qwen3_xml" if "<function=" in source and "<parameter=" in source else "hermes"
        elif '"parameters": ' in source.replace("\\", "") and "[TOOL_CALLS]" not in source:
            parser = "llama3_json" if "ipython" in source or PYTHON_TAG in source or "tool_calls" in source else None
    shows_calls = "tool_calls" in source
    return ToolSupport(
        variable,
        shows_calls,
        shows_results=shows_calls or "'tool'" in source or '"tool"' in source,
        has_format=parser is not None,
        format=FORMATS[parser or "hermes"],
        takes_many_calls="single tool-call" not in source,  # Llama 3 refuses a history with more
    )
