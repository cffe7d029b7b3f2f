"""The one owner of the KV pool's records: it allocates, shares, frees and evicts them."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from loopserve.planning.plan import NO_RECORDS, DecodeReport, Ints, SequenceGroup
from loopserve.planning.shapes import Capacity
from loopserve.scheduler import episodes
from loopserve.scheduler.prefix_cache import Keys, Node, PrefixCache, distinct
from loopserve.scheduler.prompt_scores import Scores, Table
from loopserve.scheduler.records import OpenRecords, RecordLog, RecordPool, SlidingRecordPool
from loopserve.scheduler.sequence import RunningSequence, Sequence

TRIM_STEP = 16  # positions that leave the window before their pages are freed, all in one go


class Allocation(NamedTuple):
    """The records that a sequence got when it was admitted."""

    cached_tokens: int
    prefix: Node
    """The end of its prompt's path in the prefix cache, whose records it shares."""
    private: Ints
    page_table: Ints
    """[position, loop] -> record."""
    epoch: int
    """The prefix cache's, at the time."""
    reuses_pages: bool
    """Whether its later positions overwrite the sliding pages of earlier ones, as they are computed."""
    known_scores: list[Table]
    new_scores: Scores | None
    """With `prompt_logprobs`: those of its first tokens, which other prompts compute, and then its own."""

    @property
    def skipped_tokens(self) -> int:
        """Those that need no row. A cached position that gives a missing score runs again, and writes no KV."""
        return self.cached_tokens if self.new_scores is None else self.new_scores.start - 1


class KVCacheManager:
    def __init__(self, capacity: Capacity, caching: bool) -> None:
        self._capacity, self._caching = capacity, caching
        self.pool = SlidingRecordPool(capacity) if capacity.sliding_window else RecordPool(capacity.records)
        self.prefix_cache = PrefixCache(self.pool)
        self.allocations: dict[int, Allocation] = {}
        """By slot. Records that a slot takes later are in `open`, and then in `decoded`."""
        self.decoded = RecordLog(capacity.slots)
        self.open = OpenRecords(capacity, self.pool, self.decoded)
        self._trimmed_positions, self._trimmed_records = np.zeros((2, capacity.slots), np.int64)
        self.queried_tokens = self.hit_tokens = self.peak_records = 0

    @property
    def available(self) -> int:
        """The records that are free or can be evicted."""
        return self.pool.num_free + self.prefix_cache.output_records + self.prefix_cache.idle_records

    def allocate(self, slot: int, sequence: Sequence, loops: Ints, headroom: int) -> Allocation | None:
        """Records for positions that run `loops`. None, and no change, if fewer than `headroom` would be left."""
        group, cache, caches = sequence.group, self.prefix_cache, self._caches(sequence.group, len(loops))
        scope, keys = _scope(group), _prompt_keys(group)
        shares = caches and not (sequence.scores_prompt and group.prompt_depths is not None)
        prefix = cache.acquire(scope, keys[:-1] if shares else NO_RECORDS)
        hit = prefix.end
        new = slice(hit, len(keys) - group.ends_prompt_alone if caches else hit)
        stored = self._stored(loops, group.max_passes)
        to_cache, unshared = int(stored[new].sum()), int(stored[new.stop :].sum())
        window, margin = self._capacity.sliding_window, self._capacity.sliding_margin
        trimmed = max(0, unshared - (window + margin) * group.max_passes) if window else 0
        if to_cache + self.pool.cost(unshared, trimmed) + headroom > self.available:
            cache.release(prefix)
            return None

        private = np.concatenate([self._take(to_cache), self._take(unshared, trimmed)])
        shared = [node.records for node in prefix.path()][::-1]
        page_table = np.concatenate([*shared, self.page_table_for(private, loops[hit:], group.max_passes)])
        # The prompt enters the cache before it is computed, so that prompts which arrive together already share.
        table = page_table[new].copy()
        aliases = 0 if group.prompt_depths is None else table.size - len(distinct(table))
        if len(table) and (node := cache.insert(prefix, scope, keys[new], table, aliases)):
            prefix, private = node, private[node.size :]
        known, scores = _share_scores(prefix, group) if sequence.scores_prompt else ([], None)
        allocation = Allocation(hit, prefix, private, page_table, cache.epoch, trimmed > 0, known, scores)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = allocation.skipped_tokens
            self.queried_tokens += len(group.prompt) * self._caching
            self.hit_tokens += allocation.skipped_tokens
        self.allocations[slot] = allocation
        self._trimmed_positions[slot], self._trimmed_records[slot] = prefix.end, 0
        return allocation

    def allocate_decode(self, rows: int) -> Ints:
        """[row, records per row]. A row needs a record whether or not it exits, so the host need not know the exits."""
        each = self._capacity.records_per_row
        return self._take(rows * each).reshape(rows, each)

    def update(self, report: DecodeReport, new_records: Ints, is_live: NDArray[np.bool_], finals: DecodeReport) -> None:
        """Keep the records that a tick's decode rows used, if their samples are still there. `finals` gave a token."""
        is_used = np.arange(new_records.shape[1]) < (report.used * is_live)[:, None]
        self.open.take(report, new_records, is_used)
        self.free_unused(new_records[~is_used])
        if len(row := (report.rejects_from * is_live).nonzero()[0]):
            self.open.reject(report.slot[row], report.rejects_from[row])
        if len(finals.slot):
            self.open.finish(finals.slot, finals.position)

    def due_for_trimming(self, lengths: NDArray[np.int64]) -> NDArray[np.bool_]:
        """By slot, given how many of each one's positions are complete."""
        step = min(TRIM_STEP, self._capacity.sliding_margin)
        return lengths + 1 - self._capacity.sliding_window >= self._trimmed_positions + step

    def trim(self, running: RunningSequence, length: int) -> None:
        """Free the sliding pages that no position from `length` on can reach.

        A cached prompt keeps them, because a later prompt may go on from any of its positions.
        """
        slot, private = running.slot, self.allocations[running.slot].private
        reached = length + 1 - self._capacity.sliding_window
        loops, first = running.loops_between(self._trimmed_positions[slot], reached), self._trimmed_records[slot]
        end = first + self._stored(loops, running.sequence.group.max_passes).sum()
        self.pool.trim(private[first:end])
        self.pool.trim(self.decoded.of(slot)[max(first - len(private), 0) : max(end - len(private), 0)])
        self._trimmed_positions[slot], self._trimmed_records[slot] = reached, end

    def free_unused(self, new_records: Ints) -> None:
        self.pool.free(new_records)

    def keep_output(self, slot: int, sequence: Sequence) -> None:
        """Before `free`: hand the generated positions to the prefix cache, where a continuation will look for them.

        From now on these records are only reached through the tree. So each still stands for one prefix, although that
        may be another sample's copy of the prefix that it was computed from.
        """
        group, cache, allocation = sequence.group, self.prefix_cache, self.allocations[slot]
        if not self._caching or allocation.epoch != cache.epoch:  # some of its KV may come from older weights
            return
        generated = sequence.generated_loops()
        if not len(at := generated.nonzero()[0]):
            return
        keys, shared = episodes.cache_keys(sequence.tokens_by_position(), generated), allocation.prefix.end
        node = cache.acquire(_scope(group), keys, as_prompt=False)
        # It must start after the first prompt's end, or an ordinary prompt could find some of it.
        if max(shared, at[0]) <= node.end < len(keys):
            loops = np.where(generated, generated, group.max_passes)[shared:]
            ends, cut = self._stored(loops, group.max_passes).cumsum(), node.end - shared
            first, end = int(ends[cut - 1]) if cut else 0, int(ends[-1])
            records = np.concatenate([allocation.private, self.decoded.of(slot)])
            table = self.page_table_for(records[first:end], loops[cut:], group.max_passes)
            entry = _scope(group), keys[node.end :].copy(), table, table.size - end + first
            if self.pool.are_whole(records[first:end]) and (output := cache.insert(node, *entry)):
                node, output.is_output = output, True
                self.allocations[slot] = allocation._replace(private=np.concatenate([records[:first], records[end:]]))
                self.decoded.clear(slot)
        cache.release(node)

    def free(self, slot: int, computed: int | None = None) -> None:
        """`computed` is the first position that will never be run, if the slot's prefill was cut short."""
        allocation = self.allocations.pop(slot)
        if computed is not None:
            self.prefix_cache.invalidate(allocation.prefix, max(computed, allocation.cached_tokens))
            for node in allocation.prefix.path():
                if node.end > computed and node.scores is allocation.new_scores:
                    node.scores = None
        self.pool.free(self.decoded.of(slot))
        self.decoded.clear(slot)
        self.open.free(slot)
        self.pool.free(allocation.private)
        self.prefix_cache.release(allocation.prefix)

    def shares(self, slot: int, other: int, position: int) -> bool:
        """Whether two slots share a record at or after `position`."""
        later = {node for node in self.allocations[slot].prefix.path() if node.end > position}
        return not later.isdisjoint(self.allocations[other].prefix.path())

    def reset_prefix_cache(self) -> None:
        self.prefix_cache.clear()

    def pages_to_offload(self, most_cached: int) -> Ints:
        """The ids of all pages in use, after evicting finished outputs, and prompts beyond `most_cached` records."""
        self.prefix_cache.evict(self.prefix_cache.output_records)
        self.prefix_cache.evict(self.prefix_cache.idle_records - most_cached)
        return self.pool.pages.used_ids()

    def page_table_for(self, records: Ints, loops: Ints, max_loops: int) -> Ints:
        """Assign `records` in order to positions that ran `loops`. A skipped loop aliases the last one that ran."""
        stored = self._stored(loops, max_loops)
        first = np.cumsum(stored) - stored
        page_table: Ints = records[first[:, None] + np.minimum(np.arange(max_loops), stored[:, None] - 1)]
        return page_table

    def _stored(self, loops: Ints, max_loops: int) -> Ints:
        return np.full_like(loops, max_loops) if self._capacity.copies_kv else loops

    def _caches(self, group: SequenceGroup, positions: int) -> bool:
        """A sequence stays out of the prefix cache if its next token fits only without its prompt's sliding pages.

        One that outgrows the pool later is preempted, and then comes here again.
        """
        capacity, length = self._capacity, len(group.prompt)
        tokens = min(positions + 2, length + group.max_tokens)
        fits = not capacity.sliding_window or tokens <= capacity.tokens_in_pool(group.max_passes, cached=length)
        return self._caching and fits

    def _take(self, count: int, trimmed: int = 0) -> Ints:
        self.prefix_cache.evict(self.pool.cost(count, trimmed) - self.pool.num_free)
        records = self.pool.allocate(count, trimmed)
        self.peak_records = max(self.peak_records, self.pool.total - self.available)
        return records


def _share_scores(prefix: Node, group: SequenceGroup) -> tuple[list[Table], Scores]:
    """Take the scores that the prompt's path has, and give the rest of the path those that the prompt will compute."""
    top, path, known, start = group.params.prompt_logprobs or 0, list(prefix.path()), [], 1
    while path and (scores := path[-1].scores) is not None and scores.top >= top:
        node = path.pop()
        known.append(scores.between(node.start, start := node.end))
    new = Scores.empty(start, len(group.prompt), top)
    for node in path if group.prompt_depths is None else ():  # generated positions end out of order
        node.scores = new
    return known, new


def _scope(group: SequenceGroup) -> tuple[str | None, int, bytes]:
    return group.cache_salt, group.max_passes, group.bidirectional.tobytes()


def _prompt_keys(group: SequenceGroup) -> Keys:
    if group.prompt_depths is None:
        return group.prompt
    return episodes.cache_keys(group.prompt, episodes.generated_loops(group))
