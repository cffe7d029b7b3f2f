"""The allocator and the log, against sets and lists."""

from collections import Counter
from random import Random

import numpy as np
import pytest

from loopserve.scheduler.records import FreeList, RecordLog


@pytest.mark.parametrize("seed", range(5))
def test_each_record_is_free_or_taken_and_never_both(seed):
    random, pool, held, generations = Random(seed), FreeList(40), [], Counter()
    for _ in range(300):
        if held and random.random() < 0.45:
            pool.free(held.pop(random.randrange(len(held))))
        else:
            held.append(pool.allocate(random.randint(0, min(pool.num_free, 9))))
            generations.update(held[-1].tolist())
        taken = sorted(record for records in held for record in records.tolist())
        assert pool.used_ids().tolist() == taken
        assert sorted(taken + pool.free_ids().tolist()) == list(range(1, 41))
    assert pool.generations.tolist() == [generations[record] for record in range(41)]


def test_taking_too_many_changes_nothing():
    pool = FreeList(3)
    with pytest.raises(AssertionError, match="4 records are wanted and 3 are free"):
        pool.allocate(4)
    assert pool.allocate(3).tolist() == [1, 2, 3]


@pytest.mark.parametrize("width", [1, 4])
def test_the_log_keeps_what_each_slot_used_as_it_grows(width):
    random, log, expected = np.random.default_rng(width), RecordLog(3), [[], [], []]
    for tick in range(1000):
        slots = np.flatnonzero(random.random(3) < 0.8)
        new_records, used = random.integers(1, 10**6, (len(slots), width)), random.integers(0, width + 1, len(slots))
        log.append(slots.repeat(used), new_records[np.arange(width) < used[:, None]])
        for slot, offered, count in zip(slots, new_records, used, strict=True):
            expected[slot] += offered[:count].tolist()
        if tick % 97 == 0:
            log.clear(2)
            expected[2] = []
    assert [log.of(slot).tolist() for slot in range(3)] == expected
    assert len(expected[0]) > 256
