"""Splits a reply into reasoning, content and tool calls as it arrives. The result does not depend on the pieces."""

import hashlib
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

from loopserve.outputs import ReplyDelta, ToolCall, ToolCallDelta
from loopserve.text import reasoning
from loopserve.text.json_schema import Schema
from loopserve.text.reasoning import ReasoningSplitter
from loopserve.text.tool_formats import OPEN, PARAMETER_END, LlamaJson, Xml, as_json
from loopserve.text.tool_values import VALUE_STARTS, Parameter
from loopserve.text.tools import ToolUse
from loopserve.text.validation import fault

_JSON_MARKS = re.compile(r'\\.?|["{}]', re.DOTALL)
_XML_KEY = re.compile(Xml.parameter("([^\n]*)"))


@dataclass(frozen=True)
class ReplyForm:
    """What the samples of one request share. Calling it with a sample's index gives that sample's parser."""

    use: ToolUse
    starts_in_thought: bool
    key: bytes
    """Decides the ids of the calls."""
    answer: Schema | None
    """For a reply without calls, if that is JSON. Calls then only open a reply, as a string may spell their tag."""

    def __call__(self, index: int, after_thought: bool = False) -> "ToolParser":
        return ToolParser(self, index, self.starts_in_thought and not after_thought)

    @cached_property
    def starts(self) -> dict[str, str]:
        """Each text that starts a call, with the tool's name."""
        form, brace = self.use.format, "" if isinstance(self.use.format, Xml) else "{"
        return {opener + form.header(name) + brace: name for name in self.use.schemas for opener in form.openers}


class ToolParser:
    """A call's arguments open with its first delta, and get their last brace only once the call is whole and valid.

    So the arguments of a call that was cut never parse. Each state consumes some of `_held`, and returns whether to
    go on without more text.
    """

    def __init__(self, form: ReplyForm, index: int, in_thought: bool) -> None:
        self._form, self._format, self._index = form, form.use.format, index
        self._reasoning = ReasoningSplitter(reasoning.OPEN * in_thought)
        only_at_start = form.answer is not None or isinstance(self._format, LlamaJson)
        self._state: Callable[[], bool] = self._call_start if only_at_start else self._text
        self._held, self._is_last = "", False
        self._content: list[str] = []
        self._deltas: list[ToolCallDelta] = []
        self.calls: list[ToolCall] = []
        self.in_call = False
        self.fault: str | None = None
        """What is wrong with the call at which the reading has stopped."""
        self._id = self._name = ""
        self._arguments: list[str] = []
        self._depth, self._in_string = 0, False
        self._parameter: Parameter

    def feed(self, text: str, last: bool) -> ReplyDelta:
        thought, answer = self._reasoning.split(text, last)
        self._held, self._is_last = self._held + answer, last
        while self._state():
            pass
        delta = ReplyDelta(thought, "".join(self._content), self._deltas)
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
        if found := fault("".join(self._arguments) + "}", self._form.use.schemas[self._name]):
            self.fault = f"in the arguments of {self._name!r}, {found}"
            return self._go(lambda: False)
        self._add("}", ends_call=True)
        self.calls.append(ToolCall(self._id, self._name, "".join(self._arguments)))
        self.in_call = False
        return self._go(self._call_start)

    def _xml_key(self) -> bool:
        if (start := _XML_KEY.match(self._held)) is None:
            return self._call_end()
        parameters = self._form.use.xml_parameters[self._name]
        if (parameter := parameters.get(start[1]) or parameters.get(None)) is None:
            return False
        self._take(start.end())
        self._parameter = parameter
        self._add(f"{', ' * (len(self._arguments) > 1)}{as_json(start[1])}: ")
        return self._go(self._xml_value_start)

    def _xml_value_start(self) -> bool:
        """A value is streamed if its type is certain from the start, and is held until its end if not."""
        parameter = self._parameter
        word, may_be_word = _match(self._held, [word + PARAMETER_END for word in parameter.words])
        if word is not None:
            self._add(parameter.words[self._take(len(word)).removesuffix(PARAMETER_END)])
            return self._go(self._xml_key)
        if may_be_word or not self._held:
            return False
        is_bare = parameter.strings is not None
        self._in_string = is_bare and not (parameter.types and self._held[0] in VALUE_STARTS)
        if not self._in_string and (is_bare or parameter.takes_python):
            return self._go(self._xml_whole_value)
        self._add('"' * self._in_string)
        return self._go(self._xml_value)

    def _xml_whole_value(self) -> bool:
        text, found, rest = self._held.partition(PARAMETER_END)
        if not found:
            return False
        self._held = rest
        self._add(self._parameter.read(text))
        return self._go(self._xml_key)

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
