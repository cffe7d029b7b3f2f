"""The free lists of records and pages, and the lists of the records that decoding has taken."""

import numpy as np

from loopserve.planning.plan import CONTINUES, NO_PAGES, REJECTED, Ints, NewPages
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


class DraftRecords:
    """The records of draft positions. They join their slot's log if the draft is accepted, and are freed if not."""

    def __init__(self, capacity: Capacity, pool: RecordPool, log: RecordLog) -> None:
        self._pool, self._log = pool, log
        self._held = np.zeros((capacity.slots, capacity.draft_width, capacity.loops), np.int32)  # 0 for none
        self.count = 0

    def of(self, slot: int) -> Ints:
        held = self._held[slot]
        records: Ints = held[held != 0]
        return records

    def update(self, slots: Ints, new_records: Ints, used: Ints, loops: Ints, outcomes: Ints) -> None:
        """The other arguments are indexed [place in the draft window, slot]. Place 0 is no draft, and is in the log."""
        held, width = self._held[slots], self._held.shape[1]
        self.count -= int(np.count_nonzero(held))
        behind, index, column = np.nonzero(np.arange(new_records.shape[2]) < used[1:, :, None])
        place = behind + 1
        first = np.maximum(loops - used, 0)[place, index]
        held[index, place, first + column] = new_records[place, index, column]

        rejected = np.ones((len(slots), width), np.bool_)  # a place without a row in this tick counts as rejected
        rejected[:, : len(outcomes)] = outcomes.T == REJECTED
        wrong = held[rejected]
        self._pool.free(wrong[wrong != 0])
        held[rejected] = 0

        ended = np.count_nonzero(outcomes > CONTINUES, axis=0)
        for confirmed in range(1, min(ended.max(initial=0) + 1, width)):
            moves = ended >= confirmed
            records = held[moves, confirmed]
            self._log.append(slots[moves], records, np.count_nonzero(records, axis=1))
            held[moves, confirmed] = 0
        self._held[slots] = held[np.arange(len(slots))[:, None], (np.arange(width) + ended[:, None]) % width]
        self.count += int(np.count_nonzero(held))

    def free(self, slot: int) -> None:
        if self.count:
            records = self.of(slot)
            self._pool.free(records)
            self._held[slot] = 0
            self.count -= len(records)
