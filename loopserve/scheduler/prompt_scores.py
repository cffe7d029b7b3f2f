"""The log-probabilities of prompt tokens, as plain numbers, which prompts with a common prefix share.

A token's scores come from the row of the position before it. Nodes of the prefix cache point to those of their tokens
from the moment that a prompt is admitted, and the numbers are there before any later prompt has its first token.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Table: TypeAlias = NDArray[Any]
"""An entry for each token. The fields have the names of those in a tick's report."""


@cache
def entry_type(top: int) -> np.dtype[Any]:
    drawn = [("token", np.int32), ("logprob", np.float32), ("rank", np.int32)]
    return np.dtype([*drawn, ("top_tokens", np.int32, (top,)), ("top_logprobs", np.float32, (top,))])


class Scores(NamedTuple):
    """Of the tokens of one prompt, from position `start` on."""

    start: int
    table: Table

    @classmethod
    def empty(cls, start: int, stop: int, top: int) -> "Scores":
        return cls(start, np.zeros(stop - start, entry_type(top)))

    @property
    def top(self) -> int:
        """How many of the likeliest tokens each entry has."""
        return int(self.table["top_tokens"].shape[1])

    def between(self, start: int, stop: int) -> Table:
        """A view, which shows numbers that come later."""
        return self.table[max(start - self.start, 0) : stop - self.start]


def fill(table: Table, at: Any, source: Any, rows: Any) -> None:
    """Copy `rows` of each of the source's fields to `at`. It may have more of the likeliest tokens than the table."""
    for name in entry_type(0).names or ():
        column = table[name]
        column[at] = source[name][rows] if column.ndim == 1 else source[name][rows, : column.shape[1]]


def joined(pieces: Sequence[Table]) -> Table:
    """The last piece has the fewest of the likeliest tokens, and the result has as many."""
    table, end = np.empty(sum(map(len, pieces)), pieces[-1].dtype), 0
    for piece in pieces:
        start, end = end, end + len(piece)
        if piece.dtype == table.dtype:
            table[start:end] = piece
        else:
            fill(table, slice(start, end), piece, slice(None))
    return table
