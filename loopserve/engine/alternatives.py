"""A position's own token and its likeliest ones, kept as plain numbers until someone reads them.

Objects for every token would set off Python's full garbage collections, each of which idles a GPU for many ticks.
"""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from loopserve.outputs import Logprob
from loopserve.text import Tokenizer

Numbers: TypeAlias = tuple[Any, ...]
"""The token, its log-probability and its rank; then the likeliest tokens; then their log-probabilities."""
Entries: TypeAlias = list[Numbers | dict[int, Logprob]]


def spelled_out(numbers: Numbers, tokenizer: Tokenizer | None) -> dict[int, Logprob]:
    """The own token first, then the most likely ones that could have been drawn."""
    count = (len(numbers) - 3) // 2
    likeliest = zip(numbers[3 : 3 + count], numbers[3 + count :], range(1, count + 1), strict=True)
    return {
        token: Logprob(logprob, rank, tokenizer.token_text(token) if tokenizer else None)
        for token, logprob, rank in (numbers[:3], *likeliest)
        if logprob > -math.inf
    }


class LazyLogprobs(Sequence[dict[int, Logprob]]):
    """One entry for each token of a sample. Other threads may read it while it grows."""

    def __init__(self, tokenizer: Tokenizer | None, entries: Entries | None = None) -> None:
        self._tokenizer = tokenizer
        self.entries = entries or []
        self._spelled = 0

    def append(self, numbers: Numbers) -> None:
        self.entries.append(numbers)

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, index: Any) -> Any:
        entries = self.entries
        while (at := self._spelled) < len(entries):
            if isinstance(entry := entries[at], tuple):
                entries[at] = spelled_out(entry, self._tokenizer)
            self._spelled = at + 1
        return entries[index]

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is a plain list, which needs no tokenizer."""
        return list, (self[: len(self)],)
