"""The free lists of records and pages, and the lists of the records that decoding has taken."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from loopserve.planning.plan import NO_PAGES, DecodeReport, Ints, NewPages, places_in_runs
from loopserve.planning.shapes import Capacity


class FreeList:
    """A stack of the free ids among 1 to `total`. The last freed goes out first, so a CPU touches few pages."""

    def __init__(self, total: int) -> None:
        self.total = self.num_free = total
        self._stack = np.arange(total, 0, -1, dtype=np.int32)
        self.generations = np.zeros(total + 1, np.int32)
        """How often each id has been allocated, so that the audit can tell a reused page from a changed one."""

    def allocate(self, count: int) -> Ints:
        if count > self.num_free:
            raise AssertionError(f"{count} records are wanted and {self.num_free} are free")
        self.num_free -= count
        records = self._stack[self.num_free : self.num_free + count][::-1].copy()
        self.generations[records] += 1
        return records

    def free(self, records: Ints) -> None:
        self._stack[self.num_free : self.num_free + records.size] = records.ravel()[::-1]
        self.num_free += records.size

    def free_ids(self) -> Ints:
        return self._stack[: self.num_free]

    def used_ids(self) -> Ints:
        taken = np.ones(self.total + 1, np.bool_)
        taken[0] = taken[self.free_ids()] = False
        return np.flatnonzero(taken).astype(np.int32)


class RecordPool:
    """The KV pool of a model without a sliding window. Each record is the page of the same id."""

    def __init__(self, total: int) -> None:
        self.total = total
        self.ids = self.pages = FreeList(total)

    @property
    def num_free(self) -> int:
        """How many whole records can be allocated."""
        return self.pages.num_free

    def cost(self, count: int, trimmed: int = 0) -> int:
        """What `allocate` takes from `num_free`."""
        return count

    def allocate(self, count: int, trimmed: int = 0) -> Ints:
        return self.ids.allocate(count)

    def free(self, records: Ints) -> None:
        self.ids.free(records)

    def trim(self, records: Ints) -> None:
        """Free the pages of these records' sliding-window layers, if they still have them."""

    def are_whole(self, records: Ints) -> bool:
        return True

    def pages_of(self, records: Ints) -> Ints:
        return records

    def take_new_pages(self) -> NewPages:
        """What the device has to be told about the records allocated since the last call."""
        return NO_PAGES


class SlidingRecordPool(RecordPool):
    """A record is an id with several pages. All pages are alike, so the two kinds of layer share the pool as needed."""

    def __init__(self, capacity: Capacity) -> None:
        self.total, self._full, self._each = capacity.records, capacity.full_pages, capacity.pages_per_record
        self.ids, self.pages = FreeList(capacity.record_ids), FreeList(capacity.records * self._each)
        self._owned = np.zeros((capacity.record_ids + 1, self._each), np.int32)  # 0 for none
        self._new: list[NewPages] = []

    @property
    def num_free(self) -> int:
        return self.pages.num_free // self._each

    def cost(self, count: int, trimmed: int = 0) -> int:
        return count - trimmed * (self._each - self._full) // self._each

    def allocate(self, count: int, trimmed: int = 0) -> Ints:
        """The first `trimmed` records get no sliding pages. They use those of the others in turn, as a ring."""
        records, whole = self.ids.allocate(count), count - trimmed
        pages = np.empty((count, self._each), np.int32)
        pages[trimmed:] = self.pages.allocate(whole * self._each).reshape(whole, self._each)
        if trimmed:
            pages[:trimmed, : self._full] = self.pages.allocate(trimmed * self._full).reshape(trimmed, self._full)
            pages[:trimmed, self._full :] = pages[trimmed + np.arange(-trimmed, 0) % whole, self._full :]
        self._owned[records] = pages
        self._owned[records[:trimmed], self._full :] = 0
        self._new.append(NewPages(records, pages))
        return records

    def free(self, records: Ints) -> None:
        self.pages.free(self.pages_of(records))
        self.ids.free(records)

    def trim(self, records: Ints) -> None:
        pages = self._owned[records, self._full :]
        self.pages.free(pages[pages != 0])
        self._owned[records, self._full :] = 0

    def are_whole(self, records: Ints) -> bool:
        return bool(self._owned[records, -1].all())

    def pages_of(self, records: Ints) -> Ints:
        pages = self._owned[records]
        owned: Ints = pages[pages != 0]
        return owned

    def take_new_pages(self) -> NewPages:
        new, self._new = self._new, []
        return NewPages(*map(np.concatenate, zip(*new, strict=True))) if new else NO_PAGES


class RecordLog:
    """The records of the positions that each slot has decoded, in order. A tick appends to all its slots at once."""

    def __init__(self, slots: int) -> None:
        self._records = np.zeros((slots, 256), np.int32)
        self._lengths = np.zeros(slots, np.int64)

    def append(self, slots: Ints, records: Ints) -> None:
        """Give each record to its slot. The records of one slot are neighbours."""
        opens = np.ones(len(slots), np.bool_)
        opens[1:] = slots[1:] != slots[:-1]
        columns = self._lengths[slots] + places_in_runs(opens)
        while columns.max(initial=0) >= self._records.shape[1]:
            self._records = np.concatenate([self._records, np.zeros_like(self._records)], axis=1)
        self._records[slots, columns] = records
        self._lengths += np.bincount(slots, minlength=len(self._lengths))

    def of(self, slot: int) -> Ints:
        return self._records[slot, : self._lengths[slot]]

    def clear(self, slot: int) -> None:
        self._lengths[slot] = 0


class OpenRecords:
    """The records of the positions in the draft windows. They join the log with a final token, or are freed."""

    def __init__(self, capacity: Capacity, pool: RecordPool, log: RecordLog) -> None:
        self._pool, self._log, self._width = pool, log, capacity.draft_width
        self._held = np.zeros((capacity.slots, self._width, capacity.loops), np.int32)  # by position modulo width
        self._positions = np.zeros((capacity.slots, self._width), np.int32)

    def __len__(self) -> int:
        return int(np.count_nonzero(self._held))

    def of(self, slot: int) -> Ints:
        held = self._held[slot]
        records: Ints = held[held != 0]
        return records

    def take(self, report: DecodeReport, new_records: Ints, is_used: NDArray[np.bool_]) -> None:
        row, column = is_used.nonzero()
        slot, position = report.slot[row], report.position[row]
        place, first = position % self._width, np.maximum(report.loops - report.used, 0)[row]
        self._held[slot, place, first + column] = new_records[is_used]
        self._positions[slot, place] = position

    def finish(self, slots: Ints, positions: Ints) -> None:
        places = positions % self._width
        records = self._held[slots, places]
        self._held[slots, places] = 0
        row, column = records.nonzero()
        self._log.append(slots[row], records[row, column])

    def reject(self, slots: Ints, starts: NDArray[np.signedinteger[Any]]) -> int:
        """Free the records of each slot's positions from its start on. Returns how many there were."""
        index, place = (self._positions[slots] >= starts[:, None]).nonzero()
        records = self._held[slots[index], place]
        self._held[slots[index], place] = 0
        self._pool.free(freed := records[records != 0])
        return len(freed)

    def free(self, slot: int) -> None:
        self._pool.free(self.of(slot))
        self._held[slot] = 0
