"""How a constrained reply is read, and how its answer is checked before it may end."""

from dataclasses import dataclass

from loopserve.outputs import ReplyDelta, ToolCall
from loopserve.text.json_schema import Schema
from loopserve.text.reasoning import OPEN, ReasoningSplitter, Thinking
from loopserve.text.tool_parser import ReplyForm
from loopserve.text.validation import fault


@dataclass(frozen=True)
class PlainForm:
    """For a reply without calls. Where no thought may come, a tag at its start is part of the answer."""

    thinking: Thinking

    def __call__(self, index: int) -> "PlainParser":
        return PlainParser(self.thinking)


class PlainParser:
    in_call = False

    def __init__(self, thinking: Thinking) -> None:
        self.calls: list[ToolCall] = []
        self._splitter = None if thinking is Thinking.NO else ReasoningSplitter(OPEN * (thinking is Thinking.IS_OPEN))

    def feed(self, text: str, last: bool) -> ReplyDelta:
        reasoning, answer = self._splitter.split(text, last) if self._splitter else ("", text)
        return ReplyDelta(reasoning, answer, [])


class AnswerChecker:
    """An `AnswerCheck` for the calls that `form` reads, and for JSON under `schema` in a reply without calls."""

    def __init__(self, schema: Schema | None, form: ReplyForm | None) -> None:
        self._schema, self._text = schema, ""
        self._parser = None if form is None else form(0, after_thought=True)

    def __call__(self, more: str) -> str | None:
        if (parser := self._parser) is not None:
            parser.feed(more, last=False)
            if parser.fault is not None or parser.calls:
                return parser.fault
        if self._schema is None:
            return None
        self._text += more
        return fault(self._text, self._schema)
