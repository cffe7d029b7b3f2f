"""Where the answer in a reply begins and ends: after the thought, and before the first stop string."""

from dataclasses import dataclass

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

    def answer(self, text: str) -> str | None:
        """The reply without its thought. None if the thought never ends."""
        if self.think_end is not None and self.think_end in text:
            return text.rpartition(self.think_end)[2].lstrip()
        # Some models close a thought that they never opened.
        is_open = self.in_thought or (CLOSE in text and OPEN not in text.partition(CLOSE)[0])
        splitter = ReasoningSplitter(OPEN if is_open else "")
        _, answer = splitter.split(text, last=True)
        if splitter.in_reasoning:
            return None
        return text if answer == text else answer.lstrip()

    def trim(self, text: str) -> tuple[str, bool]:
        """The reply up to the first stop string in its answer, and whether there is one."""
        if not (self.stops or self.bare_words) or not (answer := self.answer(text)):
            return text, False
        start = len(text) - len(answer)
        # As in the engine, the string that is complete first wins, and of two that end together the longer one.
        spans = [(at + len(stop), at) for stop in self.stops if (at := text.find(stop, start)) >= 0]
        line, newline, _ = answer.partition("\n")
        if newline and 0 < len(line.split()) <= self.bare_words and not line.rstrip().endswith((":", "!")):
            spans.append((start + len(line) + 1, start + len(line)))
        if not spans:
            return text, False
        after, before = min(spans)
        return text[: after if self.keeps_stop else before], True


def opens_thought(prompt: str) -> bool:
    """Whether the prompt ends inside a thought. A tag in the middle of a sentence is only being talked about."""
    before, tag, rest = prompt.rpartition(OPEN)
    is_begun = rest.startswith("\n") and CLOSE not in rest and not before.rstrip(" ")[-1:].isalpha()
    return bool(tag) and (is_begun or not rest.strip())
