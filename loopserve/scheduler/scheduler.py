"""Admission, record grants and preemption.

Ticks run in the order of their plans. So a slot or a record can be handed on the moment that its owner leaves:
whatever is still queued for the old owner runs before anything for the new one.
"""

from bisect import insort
from collections import OrderedDict, deque
from operator import neg

import numpy as np

from loopserve.config import Capacity
from loopserve.scheduler.guesses import DraftRecords
from loopserve.scheduler.plan import Plan
from loopserve.scheduler.prefill import PrefillQueue
from loopserve.scheduler.prefix_cache import PrefixCache
from loopserve.scheduler.records import RecordLog, RecordPool
from loopserve.scheduler.running import RunningSequence
from loopserve.scheduler.sequence import NO_RECORDS, Ints, Sequence, SequenceGroup
from loopserve.scheduler.speculation import Costs, Speculation
from loopserve.tasks import CONTINUES

# Admission leaves each sequence room to grow by up to this many loops, so that a newcomer is not preempted at once.
HEADROOM = 64


class Scheduler:
    def __init__(self, capacity: Capacity, caching: bool, costs: Costs | None = None) -> None:
        self.capacity, self._caching = capacity, caching
        self.pool = RecordPool(capacity.records)
        self.cache = PrefixCache(self.pool)
        self.log = RecordLog(capacity.slots)
        self.drafts = DraftRecords(capacity, self.pool, self.log)
        self.speculation = Speculation(capacity, costs)
        self.prefill = PrefillQueue(capacity.prefill_rows)
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.running: dict[Sequence, RunningSequence] = {}  # oldest first
        self.in_flight: deque[Plan] = deque()
        # The lowest goes out first, so that samples of a prompt are neighbours.
        self.free_slots = list(range(capacity.slots))[::-1]
        self.by_slot: list[RunningSequence | None] = [None] * capacity.slots
        self.decoding = np.zeros(capacity.slots, np.bool_)
        self._lengths = np.zeros(capacity.slots, np.int64)
        self._starting: list[RunningSequence] = []  # those that still have scripted rows
        self.preemptions = self.queried_tokens = self.hit_tokens = self.peak_records = 0
        self.decode_ticks = self.decoded_tokens = 0

    @property
    def available(self) -> int:
        return self.pool.free + self.cache.idle_records

    @property
    def retains_requests(self) -> bool:
        """Whether any request is under way. Its samples are running, or at the front of the queue."""
        return bool(self.running) or (bool(self.waiting) and next(iter(self.waiting)).group.retained)

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        """Take a sequence out, in whatever state it is."""
        if sequence not in self.running:
            del self.waiting[sequence]
            return
        running = self.running[sequence]
        if running in self._starting:  # those that count on records it will now never write start again
            written = self.prefill.written(running)
            unwritten = {node for node in running.prefix.path() if node.end > written}
            for later in reversed(self._starting[self._starting.index(running) + 1 :]):
                if not unwritten.isdisjoint(later.prefix.path()):
                    self._requeue(later)
        self._vacate(running)

    def plan(self, only_retained: bool = False) -> Plan | None:
        """The next tick, or None if there is no work until an earlier tick has been settled."""
        grant = self.capacity.records_per_row
        while np.count_nonzero(self.decoding) * grant > self.available:
            if self.in_flight:
                return None
            self._requeue(next(reversed(self.running.values())))
            self.preemptions += 1
        decoding = self._decode_slots()
        if (width := self.speculation.widest(len(decoding), self.available)) > 1:
            width = self.speculation.choose(width, len(decoding), float(self._lengths[decoding].sum()))
            decoding = np.tile(decoding, width)
        new_records = self._take(len(decoding) * grant).reshape(len(decoding), grant)
        admitted = self._fill_prefill(only_retained)
        prefill = self.prefill.run_loop()
        if not len(decoding) and not len(prefill.slot):
            return None
        self._promote()
        owed = np.ones(len(decoding), np.bool_)
        self.in_flight.append(Plan(admitted, decoding, new_records, owed, prefill, self.by_slot.copy(), width))
        return self.in_flight[-1]

    def settle(self, used: Ints, loops: Ints, outcomes: Ints) -> Plan:
        """Close the oldest tick, given the records that each live row took, the loop that it ran and its fate."""
        plan = self.in_flight.popleft()
        rows = np.flatnonzero(plan.owed).reshape(plan.width, -1)  # [place in the wave, slot]
        slots, new_records, used, outcomes = (
            plan.decode_slots[rows[0]],
            plan.new_records[rows],
            used[rows],
            outcomes[rows],
        )
        self.log.append(slots, new_records[0], used[0])
        self.pool.give(new_records[np.arange(new_records.shape[2]) >= used[..., None]])
        if plan.width > 1 or self.drafts.count:
            self.drafts.settle(slots, new_records, used, loops[rows], outcomes)
        if plan.width > 1:
            self.speculation.observe(loops[rows], outcomes)
        tokens = (outcomes > CONTINUES).sum(0)
        self._lengths[slots] += tokens
        self.decode_ticks += plan.decode_seqs
        self.decoded_tokens += int(tokens.sum())
        return plan

    def weights_changed(self) -> None:
        """Cached prefixes and guesses were computed under the old ones."""
        self.cache.clear()
        self.speculation.drops_drafts = True

    def drop_kv(self) -> None:
        """Free every record. Running sequences go back to the queue, and nothing counts as retained."""
        for running in reversed(list(self.running.values())):
            self._requeue(running)
        self.cache.clear()
        for sequence in self.waiting:
            sequence.group.retained = False

    def close(self) -> None:
        self.drop_kv()
        self.waiting.clear()
        self.in_flight.clear()

    def page_table_for(self, records: Ints, loops: Ints, max_loops: int) -> Ints:
        """Deal `records` in order to positions that ran `loops`. Loops without a record alias the position's last."""
        stored = self._stored(loops, max_loops)
        first = np.cumsum(stored) - stored
        page_table: Ints = records[first[:, None] + np.minimum(np.arange(max_loops), stored[:, None] - 1)]
        return page_table

    def _decode_slots(self) -> Ints:
        return np.flatnonzero(self.decoding).astype(np.int32)

    def _stored(self, loops: Ints, max_loops: int) -> Ints:
        return np.full_like(loops, max_loops) if self.capacity.copies_kv else loops

    def _take(self, count: int) -> Ints:
        self.cache.evict(count - self.pool.free)
        records = self.pool.take(count)
        self.peak_records = max(self.peak_records, self.pool.total - self.available)
        return records

    def _fill_prefill(self, only_retained: bool) -> list[RunningSequence]:
        """Start positions, oldest sequence first. Nobody is admitted until all before it have started all theirs."""
        if self._starting and self._starting[-1].started < len(self._starting[-1].loops):
            self.prefill.start(self._starting[-1])
        admitted: list[RunningSequence] = []
        upload, headroom = self.capacity.upload_positions, None
        while self.waiting and self.free_slots and self.prefill.room:
            sequence = next(iter(self.waiting))
            upload -= len(sequence.group.prompt) + max(sequence.generated, len(sequence.group.trace))
            if upload < 0 or (only_retained and not sequence.group.retained):
                break
            headroom = self._headroom(sequence) + (
                sum(map(self._headroom, self.running)) if headroom is None else headroom
            )
            running = self._admit(sequence, headroom if self.running else 0)
            if running is None:
                break
            self.prefill.start(running)
            admitted.append(running)
        return admitted

    def _headroom(self, sequence: Sequence) -> int:
        return self.capacity.records_per_row + min((sequence.group.max_tokens - sequence.generated) // 2, HEADROOM)

    def _admit(self, sequence: Sequence, headroom: int) -> RunningSequence | None:
        group = sequence.group
        length, looks_up = len(group.prompt), self._caching and not sequence.scores_prompt
        prefix = self.cache.hold(_scope(group), group.prompt[:-1] if looks_up else NO_RECORDS)
        hit, loops = prefix.end, sequence.loops_by_position()
        needed = int(self._stored(loops[hit:], group.max_loops).sum())
        if needed + headroom > self.available:
            self.cache.release(prefix)
            return None

        private = self._take(needed)
        shared = [node.records for node in prefix.path()][::-1]
        page_table = np.concatenate([*shared, self.page_table_for(private, loops[hit:], group.max_loops)])
        if self._caching and (
            node := self.cache.extend(prefix, _scope(group), group.prompt[hit:], page_table[hit:length].copy())
        ):
            prefix, private = node, private[node.records.size :]
        if sequence.cached_tokens is None:
            sequence.cached_tokens = hit
            self.queried_tokens += length * self._caching
            self.hit_tokens += hit

        running = RunningSequence(
            sequence, self.free_slots.pop(), prefix, private, page_table, sequence.tokens_by_position(), loops, hit
        )
        del self.waiting[sequence]
        self.running[sequence] = self.by_slot[running.slot] = running
        self._starting.append(running)
        self._lengths[running.slot], group.retained = len(loops), True
        return running

    def _promote(self) -> None:
        """Sequences whose scripted rows have all been planned decode from the next tick on."""
        if self._starting:
            busy = self.prefill.busy(self.capacity.slots)
            for running in self._starting:
                self.decoding[running.slot] = not busy[running.slot] and running.started == len(running.loops)
            self._starting = [running for running in self._starting if not self.decoding[running.slot]]

    def _requeue(self, running: RunningSequence) -> None:
        self._vacate(running)
        self.waiting[running.sequence] = None
        self.waiting.move_to_end(running.sequence, last=False)

    def _vacate(self, running: RunningSequence) -> None:
        slot = running.slot
        if running in self._starting:
            self._starting.remove(running)
            self.cache.withdraw(running.prefix, self.prefill.written(running))
            self.prefill.drop(slot)
        for plan in self.in_flight:
            own = plan.owed & (plan.decode_slots == slot)
            self.pool.give(plan.new_records[own])
            plan.owed[own], plan.by_slot[slot] = False, None
        self.pool.give(self.log.of(slot))
        self.drafts.release(slot)
        self.pool.give(running.private)
        self.cache.release(running.prefix)
        self.log.clear(slot)
        insort(self.free_slots, slot, key=neg)
        del self.running[running.sequence]
        self.by_slot[slot], self.decoding[slot], running.ended = None, False, True


def _scope(group: SequenceGroup) -> tuple[str | None, int]:
    return group.cache_salt, group.max_loops
