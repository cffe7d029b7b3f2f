"""Separates a reply's `<think>` text from its answer."""

from enum import Enum, auto

from loopserve.text.markers import THOUGHT

OPEN, CLOSE = "<think>", "</think>"


class Thinking(Enum):
    """Whether a thought comes before the rest of a reply."""

    NO = auto()
    MAY_OPEN = auto()
    IS_OPEN = auto()


def thinking_in_reply(prompt: str) -> Thinking:
    return Thinking.IS_OPEN if prompt.rstrip().endswith((OPEN, THOUGHT)) else Thinking.MAY_OPEN


class ReasoningSplitter:
    """Reasoning opens at the start of the reply, or at the end of the prompt. Tags anywhere else are plain text."""

    def __init__(self, prompt: str) -> None:
        self._thinking, self._held = thinking_in_reply(prompt), ""

    @property
    def in_reasoning(self) -> bool:
        return self._thinking is Thinking.IS_OPEN

    def split(self, text: str, last: bool) -> tuple[str, str]:
        """Return the reasoning and the answer that are now certain. Text that may yet become a tag is held back."""
        if self._thinking is Thinking.NO:
            return "", text
        text, self._held = self._held + text, ""
        if self._thinking is Thinking.MAY_OPEN:
            start = text.lstrip()
            if start.startswith(OPEN):
                self._thinking, text = Thinking.IS_OPEN, start.removeprefix(OPEN)
            elif OPEN.startswith(start) and not last:
                self._held = text
                return "", ""
            else:
                self._thinking = Thinking.NO
                return "", text
        reasoning, closed, answer = text.partition(CLOSE)
        if closed:
            self._thinking = Thinking.NO
        elif not last and (tag := text.rfind("<")) >= 0 and CLOSE.startswith(text[tag:]):
            reasoning, self._held = text[:tag], text[tag:]
        return reasoning, answer
