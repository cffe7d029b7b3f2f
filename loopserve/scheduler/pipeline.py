"""Scheduling for a pipeline, in which a tick starts before the last few have ended.

Time is counted in turns, with at most one tick each. A tick's exits and hidden states are back `stages` turns later, so
a row is scheduled no more often than that, and a freed slot stays unused for as long. Records need no such care,
because every stage writes its own layers of them in the order of the ticks.
"""

from collections import deque

import numpy as np
from numpy.typing import NDArray

from loopserve.planning.plan import Ints, NewSequence, PrefillRows
from loopserve.planning.shapes import Capacity
from loopserve.scheduler.prefill import PrefillQueue
from loopserve.scheduler.scheduler import Scheduler
from loopserve.scheduler.sequence import RunningSequence, ScheduledTick


class PipelinePrefillQueue(PrefillQueue):
    """A row runs a loop exactly every `stages` turns, so it cannot overtake one that started before it."""

    def __init__(self, budget: int, stages: int) -> None:
        super().__init__(budget)
        self._share = -(-budget // stages)
        self._phases = np.zeros(budget, np.int32)  # by hidden row
        self._is_read = np.zeros(budget, np.bool_)  # whether its latest loop gives per-loop outputs
        self.phase = 0
        """The turn, modulo the stages."""

    @property
    def room(self) -> int:
        return min(int(np.count_nonzero(self._free_hidden_rows())), self._share - int(np.count_nonzero(self._due())))

    def add_chunk(self, running: RunningSequence) -> None:
        before = len(self)
        super().add_chunk(running)
        self._phases[self.rows.hidden_row[before:]] = self.phase

    def next_rows(self) -> PrefillRows:
        due = self._due()
        resting, self._rows = self._rows[:, ~due], self._rows[:, due]
        rows = super().next_rows()
        self._rows = np.concatenate([resting, self._rows], axis=1)
        self._is_read[self._phases == self.phase] = False
        self._is_read[rows.hidden_row[rows.reads]] = True
        return rows

    def _free_hidden_rows(self) -> NDArray[np.bool_]:
        """A tick's end compares a row's state with the one it began with, which a new row would overwrite at once."""
        free: NDArray[np.bool_] = super()._free_hidden_rows() & ~(self._is_read & (self._phases != self.phase))
        return free

    def _due(self) -> NDArray[np.bool_]:
        due: NDArray[np.bool_] = self._phases[self.rows.hidden_row] == self.phase
        return due


class PipelineScheduler(Scheduler):
    prefill: PipelinePrefillQueue

    def __init__(self, capacity: Capacity, caching: bool, stages: int) -> None:
        super().__init__(capacity, caching)
        self.prefill = PipelinePrefillQueue(capacity.prefill_rows, stages)
        self._stages, self._turn = stages, 0
        self._ready_at = np.zeros(capacity.slots, np.int64)
        self._planned: deque[int] = deque(maxlen=stages)  # the latest turns that had a tick

    def schedule(self, admit_new: bool = True) -> ScheduledTick | None:
        """Turns without work are passed over. A lack of records stops a whole round, and so skips nobody."""
        for _ in range(self._stages):
            self._turn += 1
            self.prefill.phase = self._turn % self._stages
            if (tick := super().schedule(admit_new)) is not None:
                self._ready_at[tick.decode_slots] = self._ready_at[tick.prefill.slot] = self._turn + self._stages
                tick.overlaps = sum(turn > self._turn - self._stages for turn in self._planned)
                self._planned.append(self._turn)
                return tick
        return None

    def _decode_slots(self) -> Ints:
        """An even share of the decoding slots, those that have waited longest first."""
        ready = np.flatnonzero(self.is_decoding & (self._ready_at <= self._turn))
        share = -(-np.count_nonzero(self.is_decoding) // self._stages)
        return np.sort(ready[np.argsort(self._ready_at[ready], kind="stable")[:share]]).astype(np.int32)

    def _fill_prefill(self, admit_new: bool) -> list[NewSequence]:
        if not self.waiting:
            return super()._fill_prefill(admit_new)
        free = np.array(self.free_slots, np.int32)
        rests = self._ready_at[free] > self._turn
        self.free_slots = free[~rests].tolist()
        admitted = super()._fill_prefill(admit_new)
        self.free_slots += free[rests].tolist()
        return admitted
