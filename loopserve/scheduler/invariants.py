"""What must hold of the scheduler between any two of its calls."""

from collections import Counter

import numpy as np

from loopserve.scheduler.prefix_cache import Node
from loopserve.scheduler.scheduler import Scheduler
from loopserve.scheduler.sequence import NO_RECORDS, Ints


def require(holds: object, message: str) -> None:
    if not holds:
        raise AssertionError(message)


def check_accounts(scheduler: Scheduler) -> None:
    """Each slot and each record is in exactly one place, and each count is right."""
    sequences = list(scheduler.running.values())
    slots = [running.slot for running in sequences]
    require(sorted(slots + scheduler.free_slots) == list(range(scheduler.capacity.slots)), "a slot is lost or shared")
    require({*scheduler.by_slot, None} == {*sequences, None}, "a slot has a tenant that is not running")
    active = {*np.flatnonzero(scheduler.decoding).tolist(), *scheduler.prefill.rows.slot.tolist()}
    require(active <= set(slots), "a free slot has rows")

    holders = Counter(node for running in sequences for node in running.prefix.path())
    nodes = _listed(scheduler) | holders.keys()
    require(all(node.holders == holders[node] for node in nodes), "a prefix has a wrong reference count")
    idle = sum(node.records.size for node in nodes if not node.holders)
    require(idle == scheduler.cache.idle_records, "the count of cached records is wrong")

    places = [scheduler.pool.free_ids(), *(node.records for node in nodes)]
    places += [records for running in sequences for records in (running.private, scheduler.log.of(running.slot))]
    drafts = [scheduler.drafts.of(slot) for slot in slots]
    require(sum(map(len, drafts)) == scheduler.drafts.count, "the count of guessed records is wrong")
    places += drafts
    places += [plan.new_records[plan.owed] for plan in scheduler.in_flight]
    seen = np.bincount(np.concatenate(places, axis=None), minlength=scheduler.pool.total + 1)
    require(not seen[0], "the scratch record was handed out")
    wrong = np.flatnonzero(seen[1:] != 1) + 1
    require(not wrong.size, f"records are lost, or in two places: {wrong[:8].tolist()}")


def written_records(scheduler: Scheduler) -> Ints:
    """Sorted ids of records whose contents are final once the queued ticks have run."""
    places, unwritten = [NO_RECORDS, *(node.records for node in _listed(scheduler))], [NO_RECORDS]
    for running in scheduler.running.values():
        decoded = scheduler.log.of(running.slot)
        places += [running.page_table, decoded]
        unwritten.append(running.page_table[scheduler.prefill.written(running) :])
        group = running.sequence.group
        if scheduler.capacity.copies_kv:  # a token takes all its records at once
            unwritten.append(decoded[-group.max_loops :])
        elif group.prelude:  # the coda writes into a token's first record
            unwritten.append(decoded[running.sequence.loops_by_position()[len(running.page_table) :].sum() :])
    return np.setdiff1d(np.concatenate(places, axis=None), np.concatenate(unwritten, axis=None))


def _listed(scheduler: Scheduler) -> set[Node]:
    return set(scheduler.cache.root.subtree()) - {scheduler.cache.root}
