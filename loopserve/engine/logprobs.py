"""Top log-probabilities, kept as plain numbers until someone reads them, so that the step builds no objects."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import compress, repeat
from math import isfinite
from typing import Any, TypeAlias

import numpy as np

from loopserve.outputs import Logprob
from loopserve.scheduler.prompt_scores import Table
from loopserve.text import Tokenizer

RawLogprobs: TypeAlias = tuple[Any, ...]
"""The token, its log-probability and its rank; then the likeliest tokens; then their log-probabilities."""
Entries: TypeAlias = list[RawLogprobs | dict[int, Logprob]]
Numbers: TypeAlias = dict[int, float]
"""An entry with bare log-probabilities, for a reader that needs no ranks. It is quicker to build."""

_BUILT_TOGETHER = 16


def build_logprobs(raw: RawLogprobs, tokenizer: Tokenizer | None) -> dict[int, Logprob]:
    """The token at this position comes first, then the likeliest ones that could have been drawn."""
    tokens, logprobs = _columns(raw)
    ranks = raw[2], *range(1, len(tokens))
    texts = repeat(None) if tokenizer is None else map(tokenizer.token_text, tokens)
    pairs = zip(tokens, map(Logprob, logprobs, ranks, texts), strict=True)
    return dict(compress(pairs, map(isfinite, logprobs)))


def _numbers(entry: RawLogprobs | dict[int, Logprob]) -> Numbers:
    if isinstance(entry, dict):
        return {token: each.logprob for token, each in entry.items()}
    return _possible(*_columns(entry))


def _columns(raw: RawLogprobs) -> tuple[Sequence[int], Sequence[float]]:
    """The tokens and their log-probabilities."""
    count = (len(raw) - 3) // 2
    return (raw[0], *raw[3 : 3 + count]), (raw[1], *raw[3 + count :])


def _possible(tokens: Sequence[int], logprobs: Sequence[float]) -> Numbers:
    return dict(compress(zip(tokens, logprobs, strict=True), map(isfinite, logprobs)))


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


class PromptLogprobs(Sequence[dict[int, Logprob] | None]):
    """One entry for each token of a prompt, the first of them None. Only those that are read are built."""

    def __init__(self, tokenizer: Tokenizer | None, scores: Table) -> None:
        self._tokenizer, self.scores = tokenizer, scores
        self._built: dict[int, dict[int, Logprob] | None] = {0: None}

    def __len__(self) -> int:
        return 1 + len(self.scores)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(positions := range(len(self))[index], range):
            return [self._entry(position) for position in positions]
        return self._entry(positions)

    def _entry(self, position: int) -> dict[int, Logprob] | None:
        if position not in self._built:  # with its neighbours, since each call of numpy costs as much as a few entries
            start = (position - 1) // _BUILT_TOGETHER * _BUILT_TOGETHER
            scores = self.scores[start : start + _BUILT_TOGETHER]
            columns = zip(*(scores[name].tolist() for name in scores.dtype.names or ()), strict=True)
            for at, (token, logprob, rank, tokens, logprobs) in enumerate(columns, start + 1):
                self._built[at] = build_logprobs((token, logprob, rank, *tokens, *logprobs), self._tokenizer)
        return self._built[position]

    def numbers(self, span: slice) -> list[Numbers | None]:
        start, stop, _ = span.indices(len(self))
        scores = self.scores[max(start - 1, 0) : max(stop - 1, 0)]
        tokens = np.column_stack([scores["token"], scores["top_tokens"]]).tolist()
        logprobs = np.column_stack([scores["logprob"], scores["top_logprobs"]])
        entries: list[Numbers | None] = list(map(dict, map(zip, tokens, rows := logprobs.tolist())))
        for at in np.flatnonzero(~np.isfinite(logprobs).all(1)).tolist():
            entries[at] = _possible(tokens[at], rows[at])
        return [None, *entries] if start == 0 < stop else entries

    def __iter__(self) -> Iterator[dict[int, Logprob] | None]:
        return map(self._entry, range(len(self)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and self[:] == list(other)

    def __repr__(self) -> str:
        return repr(self[:])

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is a plain list, which needs no tokenizer."""
        return list, (self[:],)


def equal_entries(first: object, second: object) -> int:
    """How many entries two prompts' log-probabilities have in common at their start, or 0 if that is slow to tell."""
    if not (isinstance(first, PromptLogprobs) and isinstance(second, PromptLogprobs)):
        return 0
    length = min(len(first.scores), len(second.scores))
    return 1 + int(np.flatnonzero(first.scores[:length] != second.scores[:length]).min(initial=length))


def read_numbers(scores: Sequence[dict[int, Logprob] | None], span: slice) -> Iterable[Numbers | None]:
    """Some of a sample's or a prompt's entries. No `Logprob` is built or kept."""
    if isinstance(scores, PromptLogprobs):
        return scores.numbers(span)
    entries = scores.entries[span] if isinstance(scores, LazyLogprobs) else scores[span]
    return (None if entry is None else _numbers(entry) for entry in entries)


def read_once(scores: Sequence[dict[int, Logprob]], span: slice) -> Iterator[dict[int, Logprob]]:
    """Some of a sample's entries, without keeping their objects, which take several times the room of the numbers."""
    return scores.build(span) if isinstance(scores, LazyLogprobs) else iter(scores[span])
