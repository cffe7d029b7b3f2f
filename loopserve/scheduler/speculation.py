"""How many positions of each sample a tick runs at once. Any width gives the same output."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from loopserve.config import Capacity
from loopserve.scheduler.sequence import Ints
from loopserve.tasks import CONTINUES, REJECTED

MEMORY = 0.95  # the weight that each token leaves to those before it
MARGIN = 1.02  # by which a wider wave must promise to win
PAUSE, PROBE = 400, 32  # ticks without guesses, and then with them, to see whether they hold again
CROWD = 8  # samples for which half a probe sees enough tokens. Their wide ticks cost more, too


class Costs(NamedTuple):
    """Times, as the bytes that the device could read in them."""

    tick: float
    head: float
    row: float
    position: float
    """Of one row's context."""


class Speculation:
    def __init__(self, capacity: Capacity, costs: Costs | None) -> None:
        self._capacity, self._costs = capacity, costs
        self._loops = float(capacity.loops)
        self._settled = self._loops / 2
        """The loop from which a token's guess stays right. Both are running means, and this one starts in hope."""
        self._quiet = 0
        self.forced: Iterator[int] | None = None
        """Widths to use whether or not they pay, for checking results."""
        self.drops_drafts = False
        """Whether the next tick must have a width of one."""
        self.made = 0
        self.settled_at, self._accepted_at = np.zeros((2, capacity.loops + 1), np.int64)

    @property
    def accepted(self) -> int:
        return int(self._accepted_at.sum())

    @property
    def rows_kept(self) -> NDArray[np.int64]:
        """By loop, the rows that ran on a guess which then held."""
        return self._accepted_at[::-1].cumsum()[::-1]

    def widest(self, samples: int, records: int) -> int:
        """Guesses get only rows and records that are to spare."""
        capacity, drops, self.drops_drafts = self._capacity, self.drops_drafts, False
        if drops or not samples or capacity.window == 1:
            return 1
        rows = min(capacity.draft_rows, records // (capacity.loops + 4 * capacity.records_per_row))
        return max(1, min(capacity.window, rows // samples))

    def choose(self, widest: int, samples: int, context: float) -> int:
        """`context` is the samples' length, all together."""
        if self.forced is not None:
            return min(next(self.forced), widest)
        width = self._fastest(widest, samples, context, self._settled)
        probe = PROBE if samples < CROWD else PROBE // 2
        self._quiet = self._quiet + 1 if width == 1 and self._quiet + 1 < PAUSE + probe else 0
        return width if self._quiet < PAUSE else self._fastest(widest, samples, context, self._loops / 2)

    def observe(self, loops: Ints, outcomes: Ints) -> None:
        """A tick's rows, by [place in the wave, sample]."""
        final = outcomes > CONTINUES
        self.made += int(np.count_nonzero(loops[1:] == 1))
        accepted = np.abs(loops[1:][final[:-1] & (outcomes[1:] != REJECTED)])
        self._accepted_at += np.bincount(accepted, minlength=len(self._accepted_at))
        if len(settled := outcomes[final]):
            self.settled_at += np.bincount(settled, minlength=len(self.settled_at))
            share = 1 - MEMORY ** len(settled)
            self._settled += share * (float(settled.mean()) - self._settled)
            self._loops += share * (float(np.abs(loops[final]).mean()) - self._loops)

    def _fastest(self, widest: int, samples: int, context: float, settled: float) -> int:
        assert self._costs is not None
        tick, head, row, position = self._costs
        rows = samples * row + context * position
        best, least = 1, self._loops * (tick + rows + head * (1 - (1 - 1 / self._loops) ** samples))
        for width in range(2, widest + 1):
            # A position starts once the guess before it has settled and the wave has room: a soft maximum of the two.
            ticks = (settled**6 + (self._loops / width) ** 6) ** (1 / 6)
            if (time := ticks * (tick + width * rows + head)) * MARGIN < least:
                best, least = width, time
        return best
