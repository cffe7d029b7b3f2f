"""The record allocator."""

import numpy as np

from loopserve.scheduler.sequence import Ints


class RecordPool:
    """A stack of the free ids among 1 to `total`. The last freed goes out first, so a CPU touches few pages."""

    def __init__(self, total: int) -> None:
        self.total = self.free = total
        self._stack = np.arange(total, 0, -1, dtype=np.int32)
        self.lives = np.zeros(total + 1, np.int32)
        """How often each record has been taken, by which an audit tells reuse from a changed record."""

    def take(self, count: int) -> Ints:
        if count > self.free:
            raise AssertionError(f"{count} records are wanted and {self.free} are free")
        self.free -= count
        records = self._stack[self.free : self.free + count][::-1].copy()
        self.lives[records] += 1
        return records

    def give(self, records: Ints) -> None:
        self._stack[self.free : self.free + records.size] = records.ravel()[::-1]
        self.free += records.size

    def free_ids(self) -> Ints:
        return self._stack[: self.free]

    def taken_ids(self) -> Ints:
        taken = np.ones(self.total + 1, np.bool_)
        taken[0] = taken[self.free_ids()] = False
        return np.flatnonzero(taken).astype(np.int32)


class RecordLog:
    """The records that each slot has used while decoding, in order. A tick appends to all its slots at once."""

    def __init__(self, slots: int) -> None:
        self._records = np.zeros((slots, 256), np.int32)
        self._lengths = np.zeros(slots, np.int32)

    def append(self, slots: Ints, new_records: Ints, used: Ints) -> None:
        """Give each slot the first `used` records of its row of `new_records`."""
        columns = self._lengths[slots, None] + np.arange(new_records.shape[1])
        while columns.max(initial=0) >= self._records.shape[1]:
            self._records = np.concatenate([self._records, np.zeros_like(self._records)], axis=1)
        self._records[slots[:, None], columns] = new_records
        self._lengths[slots] += used

    def of(self, slot: int) -> Ints:
        return self._records[slot, : self._lengths[slot]]

    def clear(self, slot: int) -> None:
        self._lengths[slot] = 0
