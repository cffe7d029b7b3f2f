"""What must hold of the scheduler between any two of its calls."""

from collections import Counter

import numpy as np

from loopserve.plan import NO_RECORDS, Ints
from loopserve.scheduler.prefix_cache import Node, PrefixCache
from loopserve.scheduler.scheduler import Scheduler


def require(holds: object, message: str) -> None:
    if not holds:
        raise AssertionError(message)


def check_accounts(scheduler: Scheduler) -> None:
    """Each slot and each record is in exactly one place, and each count is right."""
    kv, sequences = scheduler.kv, list(scheduler.running.values())
    slots = [running.slot for running in sequences]
    require(sorted(slots + scheduler.free_slots) == list(range(scheduler.capacity.slots)), "a slot is lost or shared")
    require({*scheduler.by_slot, None} == {*sequences, None}, "a slot has an owner that is not running")
    active = {*np.flatnonzero(scheduler.is_decoding).tolist(), *scheduler.prefill.rows.slot.tolist()}
    require(active <= set(slots), "a free slot has rows")
    require(kv.allocations.keys() == set(slots), "the slots that hold records are not those that run")

    kept = np.concatenate([scheduler.kept_logits.free_ids(), *(running.kept_rows for running in sequences)])
    require(np.array_equal(np.sort(kept) - 1, range(scheduler.capacity.kept_logits)), "kept logits are lost or shared")

    references = Counter(node for allocation in kv.allocations.values() for node in allocation.prefix.path())
    nodes = _nodes(kv.prefix_cache) | references.keys()
    require(all(node.ref_count == references[node] for node in nodes), "a prefix has a wrong reference count")
    idle = sum(node.records.size for node in nodes if not node.ref_count)
    require(idle == kv.prefix_cache.idle_records, "the count of cached records is wrong")

    drafts = [kv.drafts.of(slot) for slot in slots]
    require(sum(map(len, drafts)) == kv.drafts.count, "the count of draft records is wrong")
    places = [kv.pool.free_ids(), *(node.records for node in nodes), *drafts]
    places += [records for slot in slots for records in (kv.allocations[slot].private, kv.decoded.of(slot))]
    places += [tick.new_records[tick.holds_records] for tick in scheduler.in_flight]
    seen = np.bincount(np.concatenate(places, axis=None), minlength=kv.pool.total + 1)
    require(not seen[0], "the scratch record was handed out")
    wrong = np.flatnonzero(seen[1:] != 1) + 1
    require(not wrong.size, f"records are lost, or in two places: {wrong[:8].tolist()}")


def written_records(scheduler: Scheduler) -> Ints:
    """Sorted ids of records whose contents are final once the queued ticks have run."""
    kv = scheduler.kv
    places, unwritten = [NO_RECORDS, *(node.records for node in _nodes(kv.prefix_cache))], [NO_RECORDS]
    for sequence, running in scheduler.running.items():
        page_table, decoded = kv.allocations[running.slot].page_table, kv.decoded.of(running.slot)
        places += [page_table, decoded]
        unwritten.append(page_table[scheduler.prefill.computed(running) :])
        if scheduler.capacity.copies_kv:  # a token takes all its records at once
            unwritten.append(decoded[-sequence.group.max_loops :])
        elif sequence.group.prelude:  # the coda writes into a token's first record
            unwritten.append(decoded[sequence.loops_by_position()[len(page_table) :].sum() :])
    return np.setdiff1d(np.concatenate(places, axis=None), np.concatenate(unwritten, axis=None))


def _nodes(cache: PrefixCache) -> set[Node]:
    return set(cache.root.subtree()) - {cache.root}
