"""Inkling's replies, which are blocks between special tokens, and the text that they read as.

    <|message_model|><|content_thinking|>a thought<|end_message|>          <think>a thought</think>
    <|message_model|><|content_text|>an answer<|end_message|>              an answer
    <|message_model|>NAME<|content_invoke_tool_json|>{...}<|end_message|>  <tool_call>{...}</tool_call>

So whatever reads a reply's text finds the same tags as with other models.
"""

from collections.abc import Iterable, Mapping, Sequence
from enum import Enum, auto
from itertools import accumulate, pairwise
from typing import NamedTuple, Self

from loopserve.text import reasoning, tool_formats
from loopserve.text.markers import CALL, END, MODEL, TEXT, THOUGHT, TURN_END


class Place(Enum):
    """Where in its blocks a text has got to."""

    HEADER = auto()
    """Before a block's content. Text there is left out: it is the name of a tool, which the call repeats."""
    TEXT = auto()
    THOUGHT = auto()
    CALL = auto()


_ENTERS = {MODEL: Place.HEADER, END: Place.HEADER, TEXT: Place.TEXT, THOUGHT: Place.THOUGHT, CALL: Place.CALL}
_OPENS = {Place.THOUGHT: reasoning.OPEN, Place.CALL: tool_formats.OPEN}
_CLOSES = {Place.THOUGHT: reasoning.CLOSE, Place.CALL: tool_formats.CLOSE}


class Blocks(NamedTuple):
    """A position in a text of blocks."""

    ids: Mapping[str, int]
    """Of the markers."""
    enters: Mapping[int, Place]
    place: Place = Place.TEXT

    @classmethod
    def find(cls, specials: Mapping[str, int]) -> Self | None:
        """None unless a vocabulary's special tokens include the markers."""
        if not _ENTERS.keys() <= specials.keys():
            return None
        others = {
            token: Place.HEADER if text == TURN_END else Place.TEXT
            for text, token in specials.items()
            if text.startswith("<|content_")
        }
        enters = others | {specials[marker]: place for marker, place in _ENTERS.items()}
        return cls({marker: specials[marker] for marker in _ENTERS}, enters)

    def after_prompt(self, prompt: Sequence[int]) -> Self:
        """A prompt that goes on outside any block is plain text."""
        last = next((token for token in reversed(prompt) if token in self.enters), None)
        if last is None or (self.enters[last] is Place.HEADER and last != prompt[-1]):
            return self._replace(place=Place.TEXT)
        return self._replace(place=self.enters[last])

    def read(self, token: int) -> tuple[Self, bytes | None]:
        """The position after this token, and its text if that is not the token's own."""
        if (place := self.enters.get(token)) is None:
            return self, b"" if self.place is Place.HEADER else None
        return self._replace(place=place), (_CLOSES.get(self.place, "") + _OPENS.get(place, "")).encode()

    def count_thought_tokens(self, tokens: Iterable[int]) -> int:
        """With the markers that open and close the thoughts."""
        places = accumulate(tokens, lambda place, token: self.enters.get(token, place), initial=self.place)
        return sum(Place.THOUGHT in pair for pair in pairwise(places))

    def lead_in(self, thinking: reasoning.Thinking, opens_text: bool) -> str:
        """The Lark grammar of any thought, and with `opens_text` of the start of a block of text after it."""
        model, thought, text, end = (f"<[{self.ids[marker]}]>" for marker in (MODEL, THOUGHT, TEXT, END))
        start = {
            reasoning.Thinking.NO: "",
            reasoning.Thinking.MAY_OPEN: f"({model}? {thought} THOUGHT? {end}){'?' * opens_text}",
            reasoning.Thinking.IS_OPEN: f"THOUGHT? {end}",
        }[thinking] + f" {model}? {text}" * opens_text
        return f'start: {start}\nTHOUGHT: /(?s:.+)/ & ~(/(?s:.*)/ "{reasoning.CLOSE}" /(?s:.*)/)'
