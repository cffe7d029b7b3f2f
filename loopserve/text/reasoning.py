"""Separates a reply's `<think>` text from its answer."""

from enum import Enum, auto

OPEN, CLOSE = "<think>", "</think>"


class Thinking(Enum):
    """Whether a thought comes before the constrained text."""

    NO = auto()
    MAY_OPEN = auto()
    IS_OPEN = auto()


class _Part(Enum):
    UNDECIDED = auto()
    REASONING = auto()
    ANSWER = auto()


class ReasoningSplitter:
    """Reasoning opens at the start of the reply, or at the end of the prompt. Tags anywhere else are plain text."""

    def __init__(self, prompt: str) -> None:
        self._part = _Part.REASONING if prompt.rstrip().endswith(OPEN) else _Part.UNDECIDED
        self._held = ""

    @property
    def in_reasoning(self) -> bool:
        return self._part is _Part.REASONING

    def split(self, text: str, last: bool) -> tuple[str, str]:
        """Return the reasoning and the answer that are now certain. Text that may yet become a tag is held back."""
        if self._part is _Part.ANSWER:
            return "", text
        text, self._held = self._held + text, ""
        if self._part is _Part.UNDECIDED:
            start = text.lstrip()
            if start.startswith(OPEN):
                self._part, text = _Part.REASONING, start.removeprefix(OPEN)
            elif OPEN.startswith(start) and not last:
                self._held = text
                return "", ""
            else:
                self._part = _Part.ANSWER
                return "", text
        reasoning, closed, answer = text.partition(CLOSE)
        if closed:
            self._part = _Part.ANSWER
        elif not last and (tag := text.rfind("<")) >= 0 and CLOSE.startswith(text[tag:]):
            reasoning, self._held = text[:tag], text[tag:]
        return reasoning, answer
