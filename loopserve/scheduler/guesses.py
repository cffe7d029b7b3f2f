"""The records of positions that run on a guess."""

import numpy as np

from loopserve.config import Capacity
from loopserve.scheduler.records import RecordLog, RecordPool
from loopserve.scheduler.sequence import Ints
from loopserve.tasks import CONTINUES, REJECTED


class DraftRecords:
    """They join their slot's log once the guess has held, and go back to the pool if it fails."""

    def __init__(self, capacity: Capacity, pool: RecordPool, log: RecordLog) -> None:
        self._pool, self._log = pool, log
        self._held = np.zeros((capacity.slots, capacity.window, capacity.loops), np.int32)  # 0 for none
        self.count = 0

    def of(self, slot: int) -> Ints:
        held = self._held[slot]
        records: Ints = held[held != 0]
        return records

    def settle(self, slots: Ints, new_records: Ints, used: Ints, loops: Ints, outcomes: Ints) -> None:
        """The other arguments are by [place in the wave, slot]. The fronts' records are in the log already."""
        held, window = self._held[slots], self._held.shape[1]
        self.count -= int(np.count_nonzero(held))
        behind, index, column = np.nonzero(np.arange(new_records.shape[2]) < used[1:, :, None])
        place = behind + 1
        held[index, place, loops[place, index] - 1 + column] = new_records[place, index, column]

        dropped = np.ones((len(slots), window), np.bool_)  # so is every place that this tick had no row for
        dropped[:, : len(outcomes)] = outcomes.T == REJECTED
        wrong = held[dropped]
        self._pool.give(wrong[wrong != 0])
        held[dropped] = 0

        ended = np.count_nonzero(outcomes > CONTINUES, axis=0)
        for confirmed in range(1, min(ended.max(initial=0) + 1, window)):
            moves = ended >= confirmed
            records = held[moves, confirmed]
            self._log.append(slots[moves], records, np.count_nonzero(records, axis=1))
            held[moves, confirmed] = 0
        self._held[slots] = held[np.arange(len(slots))[:, None], (np.arange(window) + ended[:, None]) % window]
        self.count += int(np.count_nonzero(held))

    def release(self, slot: int) -> None:
        if self.count:
            records = self.of(slot)
            self._pool.give(records)
            self._held[slot] = 0
            self.count -= len(records)
