"""The ways in which models write a tool call."""

import json
from collections.abc import Mapping
from enum import Enum, auto
from typing import Any, ClassVar

from loopserve.text.markers import CALL, END, MODEL, TEXT

OPEN, CLOSE = "<tool_call>", "</tool_call>"
PYTHON_TAG = "<|python_tag|>"
PARAMETER_END = "\n</parameter>"


def as_json(value: object) -> str:
    """With the separators that chat templates write, and so that models have learned."""
    return json.dumps(value, ensure_ascii=False)


class Notation(Enum):
    """How an XML template writes a value that is no string."""

    JSON = auto()
    PYTHON_WORDS = auto()
    """JSON, but `None`, `True` and `False` where they are the whole value."""
    PYTHON = auto()


class ToolFormat:
    """A call is one of `openers`, its `header`, its arguments and one of `closers`.

    The grammar and the parser are both built from these texts, so the parser reads all that the grammar allows.
    """

    openers: ClassVar[tuple[str, ...]]
    header_form: ClassVar[str]
    """With %s for the tool's name."""
    closers: ClassVar[tuple[str, ...]]
    tags: ClassVar[tuple[str, ...]] = (OPEN, CLOSE)
    """What a vocabulary may have as tokens of their own."""
    separator: ClassVar[str] = "\n"

    def header(self, name: str) -> str:
        return self.header_form % name

    def write(self, name: str, arguments: Mapping[str, Any]) -> str:
        return f"{self.openers[0]}{self.header(name)}{as_json(arguments)}{self.closers[0]}"


class TaggedJson(ToolFormat):
    """Hermes, Qwen3, Granite 4 and SmolLM3."""

    openers = (f"{OPEN}\n", OPEN)
    header_form = '{"name": "%s", "arguments": '
    closers = (f"}}\n{CLOSE}", f"}}{CLOSE}")


class LlamaJson(ToolFormat):
    openers = ("", PYTHON_TAG)
    header_form = '{"name": "%s", "parameters": '
    closers = ("}",)
    tags = (PYTHON_TAG,)
    separator = "; "


class Xml(ToolFormat):
    """Qwen3-Coder and its relatives. A string stands as it is, and any other value in the template's `Notation`."""

    openers = (f"{OPEN}\n",)
    header_form = "<function=%s>"
    closers = (f"\n</function>\n{CLOSE}",)

    @staticmethod
    def parameter(key: str) -> str:
        return f"\n<parameter={key}>\n"

    def write(self, name: str, arguments: Mapping[str, Any]) -> str:
        values = {key: value if isinstance(value, str) else as_json(value) for key, value in arguments.items()}
        body = "".join(f"{self.parameter(key)}{value}{PARAMETER_END}" for key, value in values.items())
        return f"{self.openers[0]}{self.header(name)}{body}{self.closers[0]}"


class BlockJson(ToolFormat):
    """Inkling. A call is written between special tokens, which read as the usual tags: see `blocks`."""

    openers = (OPEN,)
    header_form = '{"name":"%s","args":'
    closers = (f"}}{CLOSE}",)
    tags = (MODEL, TEXT, CALL, END)
    separator = ""

    def write(self, name: str, arguments: Mapping[str, Any]) -> str:
        compact = json.dumps(arguments, ensure_ascii=False, separators=(",", ":"), sort_keys=True)
        return f"{MODEL}{name}{CALL}{self.header(name)}{compact}}}{END}"


FORMATS: Mapping[str, ToolFormat] = {
    "hermes": TaggedJson(),
    "qwen3_xml": Xml(),
    "llama3_json": LlamaJson(),
    "inkling": BlockJson(),
}
