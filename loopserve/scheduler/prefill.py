"""Rows that the host drives: prompt positions, and outputs whose KV is rebuilt.

A scripted row runs one loop in every tick until it is done. Positions start in order, and a tick writes all its K and
V before any attention reads them. So whatever a row attends to is there, even a shared prefix that another sequence
started in the same tick. A coda attends to the codas of all earlier positions, so a row that left early parks until
`max_loops` ticks have passed, and cannot overtake them.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from loopserve.scheduler.running import RunningSequence
from loopserve.scheduler.sequence import Ints
from loopserve.tasks import NOTHING, SAMPLE, SCORE


class PrefillRows(NamedTuple):
    slot: Ints
    position: Ints
    token: Ints
    target: Ints
    loops: Ints
    ticks: Ints  # until it ends: `loops`, unless it parks
    task: Ints  # for its last tick
    prompt: Ints  # 1 for a prompt row; those come after the rebuilt rows
    depth: Ints
    hidden_row: Ints  # where its state stays from tick to tick


class PrefillQueue:
    def __init__(self, room: int) -> None:
        self._room = room
        self._rows: Ints = np.empty((len(PrefillRows._fields), 0), np.int32)

    def __len__(self) -> int:
        return int(self._rows.shape[1])

    @property
    def room(self) -> int:
        return self._room - len(self)

    @property
    def rows(self) -> PrefillRows:
        return PrefillRows(*self._rows)

    def start(self, running: RunningSequence) -> None:
        """Start as many of the tenancy's remaining positions as there is room for."""
        sequence, begin = running.sequence, running.started
        running.started = end = min(len(running.loops), begin + self.room)
        block = np.zeros((len(self._rows), end - begin), np.int32)
        rows, length = PrefillRows(*block), len(sequence.group.prompt)
        rows.slot[:], rows.position[:] = running.slot, np.arange(begin, end)
        rows.token[:], rows.loops[:] = running.tokens[begin:end], running.loops[begin:end]
        rows.ticks[:] = sequence.group.max_loops if sequence.group.prelude else rows.loops
        rows.hidden_row[:] = np.flatnonzero(np.bincount(self.rows.hidden_row, minlength=self._room) == 0)[: end - begin]
        rows.target[:] = running.tokens.take(rows.position + 1, mode="clip")
        rows.prompt[:] = rows.position < length
        rows.task[:] = SCORE if sequence.scores_prompt else NOTHING
        if not sequence.generated and end == length:
            rows.task[-1:] = SAMPLE
        self._rows = np.concatenate([self._rows, block], axis=1)

    def run_loop(self) -> PrefillRows:
        """The rows of the next tick. Those with ticks left stay, one loop deeper."""
        if not len(self):
            return self.rows
        current = self._rows[:, np.argsort(self.rows.prompt, kind="stable")]
        rows = PrefillRows(*current)
        self._rows = current[:, rows.depth + 1 < rows.ticks]
        self.rows.depth[:] += 1
        return rows

    def written(self, running: RunningSequence) -> int:
        """The tenancy's first position that has ticks left to launch."""
        rows = self.rows
        return int(rows.position[rows.slot == running.slot].min(initial=running.started))

    def busy(self, slots: int) -> NDArray[np.bool_]:
        return np.bincount(self.rows.slot, minlength=slots) > 0

    def drop(self, slot: int) -> None:
        self._rows = self._rows[:, self.rows.slot != slot]
