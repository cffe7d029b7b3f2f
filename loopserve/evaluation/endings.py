"""Where the answer in a reply begins and ends: outside its thoughts, and before the first stop string."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from loopserve.outputs import ReplyParser
from loopserve.text.reasoning import CLOSE, OPEN, ReasoningSplitter


@dataclass(frozen=True)
class Ending:
    stops: tuple[str, ...] = ()
    """These end the answer, and mean nothing inside a thought."""
    keeps_stop: bool = False
    """`include_stop_str_in_output`."""
    in_thought: bool = False
    """Whether the prompt has opened a thought."""
    think_end: str | None = None
    """The end of a thought that has no `<think>` tags. The reply is taken to begin with one if it has this text."""
    bare_words: int = 0
    """A first line of up to this many words is the whole answer, as it is in the prompt's examples."""
    block_parser: Callable[[Sequence[int]], ReplyParser] | None = None
    """Takes a reply's tokens. Where a model writes blocks, only the tokens tell its thoughts from its answer."""

    def answer(self, text: str, tokens: Sequence[int]) -> str | None:
        """The reply without its thoughts. Empty or None if it never gets to an answer.

        `tokens` may go on past the end of `text`.
        """
        if self.block_parser is not None:
            return self.block_parser(tokens).feed(text, last=True).content
        if self.think_end is not None and self.think_end in text:
            return text.rpartition(self.think_end)[2].lstrip()
        # Some models close a thought that they never opened.
        is_open = self.in_thought or (CLOSE in text and OPEN not in text.partition(CLOSE)[0])
        splitter = ReasoningSplitter(OPEN if is_open else "")
        _, answer = splitter.split(text, last=True)
        if splitter.in_reasoning:
            return None
        return text if answer == text else answer.lstrip()

    def trim(self, text: str, tokens: Sequence[int]) -> tuple[str, bool]:
        """The reply up to the first stop string in its answer, and whether there is one."""
        if not (self.stops or self.bare_words) or not (answer := self.answer(text, tokens)):
            return text, False
        # As in the engine, the string that is complete first wins, and of two that end together the longer one.
        spans = [(at + len(stop), at) for stop in self.stops if (at := answer.find(stop)) >= 0]
        line, newline, _ = answer.partition("\n")
        if newline and 0 < len(line.split()) <= self.bare_words and not line.rstrip().endswith((":", "!")):
            spans.append((len(line) + 1, len(line)))
        if not spans:
            return text, False
        after, before = min(spans)
        offsets = self._offsets(text, tokens, answer)
        return text[: offsets[after - 1] + 1 if self.keeps_stop else offsets[before]], True

    def _offsets(self, text: str, tokens: Sequence[int], answer: str) -> Sequence[int]:
        """Where each character of the answer is in the text."""
        if self.block_parser is None:
            return range(len(text) - len(answer), len(text))
        parser = self.block_parser(tokens)
        return [at for at, char in enumerate(text) if parser.feed(char, last=False).content]


def opens_thought(prompt: str) -> bool:
    """Whether the prompt ends inside a thought. A tag in the middle of a sentence is only being talked about."""
    before, tag, rest = prompt.rpartition(OPEN)
    is_begun = rest.startswith("\n") and CLOSE not in rest and not before.rstrip(" ")[-1:].isalpha()
    return bool(tag) and (is_begun or not rest.strip())
