"""Chooses the width of the draft windows, from a cost model and recent drafts. Any width gives the same output."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from loopserve.planning.plan import CONTINUES, REJECTED, Ints
from loopserve.planning.shapes import Capacity

DECAY = 0.95  # of the running means, for each token
MARGIN = 1.02  # a wider window must be predicted to be this much faster
PAUSE, PROBE = 400, 32  # ticks without drafts, and then with them, to see whether they are accepted again
LARGE_BATCH = 8  # from this many samples on, a probe of half the length sees enough tokens


class Costs(NamedTuple):
    """The time of a tick's parts, each as the bytes that the device could read in that time."""

    tick: float
    head: float
    """With any prelude and coda."""
    row: float
    position: float
    """For each position that a row attends to."""


class Speculation:
    def __init__(self, capacity: Capacity, costs: Costs | None) -> None:
        self._capacity, self.costs = capacity, costs
        self._loops = float(capacity.passes.loops_in(capacity.loops))
        self._settled = self._loops / 2
        """The loop from which a token's draft stays right. Both are running means, and this one starts low."""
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
        """By loop, the rows that ran on a draft that was then accepted."""
        return self._accepted_at[::-1].cumsum()[::-1]

    def widest(self, samples: int, records: int) -> int:
        """Drafts get only rows and records that are to spare."""
        capacity, drops, self.drops_drafts = self._capacity, self.drops_drafts, False
        if drops or not samples or capacity.draft_width == 1:
            return 1
        rows = min(capacity.draft_rows, records // (capacity.loops + 4 * capacity.records_per_row))
        return max(1, min(capacity.draft_width, rows // samples))

    def choose(self, widest: int, samples: int, context: float) -> int:
        """`context` is the samples' length, all together."""
        if self.forced is not None:
            return min(next(self.forced), widest)
        width = self._fastest(widest, samples, context, self._settled)
        probe = PROBE if samples < LARGE_BATCH else PROBE // 2
        self._quiet = self._quiet + 1 if width == 1 and self._quiet + 1 < PAUSE + probe else 0
        return width if self._quiet < PAUSE else self._fastest(widest, samples, context, self._loops / 2)

    def observe(self, loops: Ints, outcomes: Ints) -> None:
        """A tick's rows, by [place in the window, sample]."""
        final, passes = outcomes > CONTINUES, self._capacity.passes  # a prelude takes no tick of its own
        self.made += int(np.count_nonzero(loops[1:] == passes.of(1)))
        accepted = np.abs(loops[1:][final[:-1] & (outcomes[1:] != REJECTED)])
        self._accepted_at += np.bincount(accepted, minlength=len(self._accepted_at))
        if len(settled := outcomes[final]):
            self.settled_at += np.bincount(settled, minlength=len(self.settled_at))
            share = 1 - DECAY ** len(settled)
            self._settled += share * (passes.loops_in(float(settled.mean())) - self._settled)
            self._loops += share * (passes.loops_in(float(np.abs(loops[final]).mean())) - self._loops)

    def _fastest(self, widest: int, samples: int, context: float, settled: float) -> int:
        assert self.costs is not None
        tick, head, row, position = self.costs
        rows = samples * row + context * position
        apart = 1 if self._capacity.has_prelude else samples  # rows wait for each other before a coda
        best, least = 1, self._loops * (tick + rows + head * (1 - (1 - 1 / self._loops) ** apart))
        for width in range(2, widest + 1):
            # A position starts once the draft before it has settled and the window has room: a soft maximum of the two.
            ticks = (settled**6 + (self._loops / width) ** 6) ** (1 / 6)
            if (time := ticks * (tick + width * rows + head)) * MARGIN < least:
                best, least = width, time
        return best
