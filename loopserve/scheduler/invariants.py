"""What must hold of the scheduler between any two of its calls."""

from collections import Counter

import numpy as np

from loopserve.planning.plan import NO_RECORDS, Ints
from loopserve.scheduler import episodes
from loopserve.scheduler.prefix_cache import Node, PrefixCache, distinct
from loopserve.scheduler.records import FreeList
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
    idle = sum(node.size for node in nodes if not node.ref_count and not node.is_output)
    require(idle == kv.prefix_cache.idle_records, "the count of cached records is wrong")
    outputs = [node for node in nodes if node.is_output]
    require(sum(node.size for node in outputs) == kv.prefix_cache.output_records, "the count of kept outputs is wrong")
    require(not any(node.ref_count for node in outputs), "an output that is in use can be evicted")
    require(all(child.is_output for node in outputs for child in node.children.values()), "a prompt is below an output")
    cached = distinct(np.concatenate([NO_RECORDS, *(node.records for node in nodes)], axis=None))
    require(len(cached) == sum(node.size for node in nodes), "a prefix has a wrong size")

    places = [cached, *map(kv.open.of, slots)]
    places += [records for slot in slots for records in (kv.allocations[slot].private, kv.decoded.of(slot))]
    places += [tick.new_records for tick in scheduler.in_flight if tick.decodes.any()]
    _require_each_once("record", kv.pool.ids, used := np.concatenate(places, axis=None))
    if scheduler.capacity.sliding_window:
        _require_each_once("page", kv.pool.pages, kv.pool.pages_of(used))
        require(kv.pool.are_whole(cached), "a cached record has lost its sliding pages")


def _require_each_once(kind: str, free: FreeList, used: Ints) -> None:
    seen = np.bincount(np.concatenate([free.free_ids(), used]), minlength=free.total + 1)
    require(not seen[0], f"the scratch {kind} was handed out")
    wrong = np.flatnonzero(seen[1:] != 1) + 1
    require(not wrong.size, f"{kind}s are lost, or in two places: {wrong[:8].tolist()}")


def check_prefixes(scheduler: Scheduler) -> None:
    """Cached records are what their keys say, and each sequence reads those of its own tokens and depths."""
    kv, tables = scheduler.kv, []
    for node in _nodes(kv.prefix_cache):
        loops, width = episodes.loops_in_keys(node.tokens), node.records.shape[1]
        expected = kv.page_table_for(np.arange(node.records.size, dtype=np.int32), np.where(loops, loops, width), width)
        aliases = np.diff(node.records) == 0
        require(np.array_equal(aliases, np.diff(expected) == 0), "a cached position's aliases are not its depth's")
    for sequence, running in scheduler.running.items():
        allocation = kv.allocations[running.slot]
        keys = episodes.cache_keys(running.tokens, sequence.generated_loops()[: allocation.prefix.end])
        for node in allocation.prefix.path():
            span = slice(node.start, node.end)
            require(np.array_equal(node.tokens, keys[span]), f"slot {running.slot} shares another prompt's records")
            require(np.array_equal(node.records, allocation.page_table[span]), f"slot {running.slot} has left its path")
        tables.append(allocation.page_table.astype(np.int64))
    # Decode attention shares a part between rows that have the same record at its end.
    links = np.unique(np.concatenate([NO_RECORDS, *(table[1:, 0] << 32 | table[:-1, 0] for table in tables)]))
    require(np.diff(links.astype(np.int64) >> 32).all(), "a record follows two different prefixes")


def written_records(scheduler: Scheduler) -> Ints:
    """Sorted ids of records whose contents are final once the queued ticks have run."""
    kv = scheduler.kv
    places, unwritten = [NO_RECORDS, *(node.records for node in _nodes(kv.prefix_cache))], [NO_RECORDS]
    for running in scheduler.running.values():
        page_table = kv.allocations[running.slot].page_table
        places += [page_table, kv.decoded.of(running.slot)]
        unwritten.append(page_table[scheduler.prefill.computed(running) :])
    return np.setdiff1d(np.concatenate(places, axis=None), np.concatenate(unwritten, axis=None))


def _nodes(cache: PrefixCache) -> set[Node]:
    return set(cache.root.subtree()) - {cache.root}
