"""Splits a reply into reasoning, content and tool calls as it arrives. The result does not depend on the pieces."""

import hashlib
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

from loopserve.outputs import ReplyDelta, ToolCall, ToolCallDelta
from loopserve.text.reasoning import ReasoningSplitter
from loopserve.text.tool_formats import OPEN, PARAMETER_END, LlamaJson, Xml, as_json
from loopserve.text.tool_values import Parameter, xml_parameters
from loopserve.text.tools import ToolUse

_JSON_MARKS = re.compile(r'\\.?|["{}]', re.DOTALL)


@dataclass(frozen=True)
class ReplyForm:
    """What the samples of one request share. Calling it with a sample's index gives that sample's parser."""

    use: ToolUse
    prompt: str
    key: bytes
    """Decides the ids of the calls."""
    answers_in_json: bool
    """Calls then only open a reply, since a JSON string may spell their tag."""

    def __call__(self, index: int) -> "ToolParser":
        return ToolParser(self, index)

    @cached_property
    def starts(self) -> dict[str, str]:
        """Each text that starts a call, with the tool's name."""
        form, brace = self.use.format, "" if isinstance(self.use.format, Xml) else "{"
        return {opener + form.header(name) + brace: name for name in self.use.schemas for opener in form.openers}


class ToolParser:
    """A call's arguments open with its first delta, and get their last brace only once the call is whole.

    So the arguments of a call that was cut never parse. Each state consumes some of `_held`, and returns whether to
    go on without more text.
    """

    def __init__(self, form: ReplyForm, index: int) -> None:
        self._form, self._format, self._index = form, form.use.format, index
        self._reasoning = ReasoningSplitter(form.prompt)
        only_at_start = form.answers_in_json or isinstance(self._format, LlamaJson)
        self._state: Callable[[], bool] = self._call_start if only_at_start else self._text
        self._held, self._is_last = "", False
        self._content: list[str] = []
        self._deltas: list[ToolCallDelta] = []
        self.calls: list[ToolCall] = []
        self.in_call = False
        self._id = self._name = ""
        self._arguments: list[str] = []
        self._depth, self._in_string = 0, False
        self._parameters: dict[str, Parameter] = {}
        self._key = ""

    def feed(self, text: str, last: bool) -> ReplyDelta:
        reasoning, answer = self._reasoning.split(text, last)
        self._held, self._is_last = self._held + answer, last
        while self._state():
            pass
        delta = ReplyDelta(reasoning, "".join(self._content), self._deltas)
        self._content, self._deltas = [], []
        return delta

    def _take(self, count: int) -> str:
        taken, self._held = self._held[:count], self._held[count:]
        return taken

    def _go(self, state: Callable[[], bool]) -> bool:
        self._state = state
        return True

    def _text(self) -> bool:
        """White space is held back, because it is dropped if a call follows."""
        if (at := self._held.find(OPEN)) < 0 and self._is_last:
            return self._go(self._plain_text)
        end = _before_partial(self._held, OPEN) if at < 0 else at
        self._content.append(self._take(len(self._held[:end].rstrip())))
        return at >= 0 and self._go(self._call_start)

    def _plain_text(self) -> bool:
        self._content.append(self._take(len(self._held)))
        return False

    def _call_start(self) -> bool:
        rest = self._held.lstrip()
        if self.calls:
            rest = rest.removeprefix(self._format.separator.strip()).lstrip()
        start, may_come = _match(rest, self._form.starts)
        if start is None:
            is_trailing_space = self.calls and not rest
            return not (is_trailing_space or (may_come and not self._is_last)) and self._go(self._plain_text)
        self._held, self._name = rest[len(start) :], self._form.starts[start]
        digest = hashlib.blake2b(b"%d %d" % (self._index, len(self.calls)), digest_size=12, key=self._form.key)
        self._id, self._arguments, self.in_call = f"call_{digest.hexdigest()}", ["{"], True
        self._deltas.append(ToolCallDelta(len(self.calls), "{", self._id, self._name))
        if isinstance(self._format, Xml):
            self._parameters, self._key = xml_parameters(self._name, self._form.use.schemas[self._name]), ""
            return self._go(self._xml_key)
        self._depth, self._in_string = 1, False
        return self._go(self._json_arguments)

    def _add(self, text: str, ends_call: bool = False) -> None:
        if not text:
            return
        self._arguments.append(text)
        if self._deltas and self._deltas[-1].number == len(self.calls):
            self._deltas[-1] = self._deltas[-1]._replace(arguments=self._deltas[-1].arguments + text, ends=ends_call)
        else:
            self._deltas.append(ToolCallDelta(len(self.calls), text, ends=ends_call))

    def _json_arguments(self) -> bool:
        end = len(self._held)
        for mark in _JSON_MARKS.finditer(self._held):
            if mark[0] == "\\":  # half of an escape
                end -= not self._is_last
            elif mark[0] == '"':
                self._in_string = not self._in_string
            elif mark[0] in "{}" and not self._in_string:
                self._depth += 1 if mark[0] == "{" else -1
                if not self._depth:
                    self._add(self._take(mark.end())[:-1])
                    return self._go(self._call_end)
        self._add(self._take(end))
        return False

    def _call_end(self) -> bool:
        if (closer := _match(self._held, self._format.closers)[0]) is None:
            return False
        self._take(len(closer))
        self._add("}", ends_call=True)
        self.calls.append(ToolCall(self._id, self._name, "".join(self._arguments)))
        self.in_call = False
        return self._go(self._call_start)

    def _xml_key(self) -> bool:
        keys = {Xml.parameter(key): key for key in self._parameters}
        if (start := _match(self._held, keys)[0]) is None:
            return self._call_end()
        self._take(len(start))
        self._key = keys[start]
        self._add(f"{', ' * (len(self._arguments) > 1)}{as_json(self._key)}: ")
        return self._go(self._xml_value_start)

    def _xml_value_start(self) -> bool:
        string = self._parameters[self._key].string
        null, may_be_null = _match(self._held, [f"null{PARAMETER_END}"] if string and string.nullable else [])
        if may_be_null:
            return False
        self._in_string = string is not None and null is None
        self._add('"' * self._in_string)
        return self._go(self._xml_value)

    def _xml_value(self) -> bool:
        at = self._held.find(PARAMETER_END)
        text = self._take(_before_partial(self._held, PARAMETER_END) if at < 0 else at)
        self._add(as_json(text)[1:-1] if self._in_string else text)
        if at < 0:
            return False
        self._take(len(PARAMETER_END))
        self._add('"' * self._in_string)
        return self._go(self._xml_key)


def _match(text: str, options: Iterable[str]) -> tuple[str | None, bool]:
    """The option with which the text starts, or else whether more text could make it start with one."""
    may_come = False
    for option in options:
        if text.startswith(option):
            return option, False
        may_come = may_come or option.startswith(text)
    return None, may_come


def _before_partial(text: str, tag: str) -> int:
    """The length of the text without an end that may become the tag, whose first character occurs only once in it."""
    at = text.rfind(tag[0], -len(tag))
    return at if at >= 0 and tag.startswith(text[at:]) else len(text)
