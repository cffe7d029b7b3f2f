"""Top log-probabilities, kept as plain numbers until someone reads them.

Objects for every token would set off Python's full garbage collections, each of which idles a GPU for many ticks.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from loopserve.outputs import Logprob
from loopserve.text import Tokenizer

RawLogprobs: TypeAlias = tuple[Any, ...]
"""The token, its log-probability and its rank; then the likeliest tokens; then their log-probabilities."""
Entries: TypeAlias = list[RawLogprobs | dict[int, Logprob]]


def build_logprobs(raw: RawLogprobs, tokenizer: Tokenizer | None) -> dict[int, Logprob]:
    """The token at this position comes first, then the likeliest ones that could have been drawn."""
    count = (len(raw) - 3) // 2
    likeliest = zip(raw[3 : 3 + count], raw[3 + count :], range(1, count + 1), strict=True)
    return {
        token: Logprob(logprob, rank, tokenizer.token_text(token) if tokenizer else None)
        for token, logprob, rank in (raw[:3], *likeliest)
        if logprob > -math.inf
    }


class LazyLogprobs(Sequence[dict[int, Logprob]]):
    """One entry for each token of a sample. Other threads may read it while it grows."""

    def __init__(self, tokenizer: Tokenizer | None, entries: Entries | None = None) -> None:
        self._tokenizer = tokenizer
        self.entries = entries or []
        self._built = 0

    def append(self, raw: RawLogprobs) -> None:
        self.entries.append(raw)

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, index: Any) -> Any:
        entries = self.entries
        while (at := self._built) < len(entries):
            if isinstance(entry := entries[at], tuple):
                entries[at] = build_logprobs(entry, self._tokenizer)
            self._built = at + 1
        return entries[index]

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is a plain list, which needs no tokenizer."""
        return list, (self[: len(self)],)

    def build(self, span: slice) -> Iterator[dict[int, Logprob]]:
        for entry in self.entries[span]:
            yield build_logprobs(entry, self._tokenizer) if isinstance(entry, tuple) else entry


def read_once(scores: Sequence[dict[int, Logprob]], span: slice) -> Iterator[dict[int, Logprob]]:
    """Some of a sample's entries, without keeping their objects, which take several times the room of the numbers."""
    return scores.build(span) if isinstance(scores, LazyLogprobs) else iter(scores[span])
