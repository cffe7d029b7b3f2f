"""Admission, record grants and preemption.

Ticks run in the order of their plans. So a slot or a record can be handed on the moment that its owner leaves:
whatever is still queued for the old owner runs before anything for the new one.
"""

from bisect import insort
from collections import OrderedDict, deque
from operator import neg

import numpy as np

from loopserve.config import Capacity
from loopserve.scheduling.guesses import GuessedRecords
from loopserve.scheduling.plan import Plan
from loopserve.scheduling.prefix_cache import PrefixCache
from loopserve.scheduling.records import RecordLog, RecordPool
from loopserve.scheduling.script import Script
from loopserve.scheduling.sequence import NO_RECORDS, Ints, Job, Sequence
from loopserve.scheduling.speculation import Costs, Speculation
from loopserve.scheduling.tenancy import Tenancy
from loopserve.tasks import GOES_ON

# Admission leaves each sequence room to grow by up to this many loops, so that a newcomer is not preempted at once.
HEADROOM = 64


class Scheduler:
    def __init__(self, capacity: Capacity, caching: bool, costs: Costs | None = None) -> None:
        self.capacity, self._caching = capacity, caching
        self.pool = RecordPool(capacity.records)
        self.cache = PrefixCache(self.pool)
        self.log = RecordLog(capacity.slots)
        self.guessed = GuessedRecords(capacity, self.pool, self.log)
        self.speculation = Speculation(capacity, costs)
        self.script = Script(capacity.script_rows)
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.running: dict[Sequence, Tenancy] = {}  # oldest first
        self.in_flight: deque[Plan] = deque()
        # The lowest goes out first, so that samples of a prompt are neighbours.
        self.free_slots = list(range(capacity.slots))[::-1]
        self.tenants: list[Tenancy | None] = [None] * capacity.slots
        self.decoding = np.zeros(capacity.slots, np.bool_)
        self._lengths = np.zeros(capacity.slots, np.int64)
        self._starting: list[Tenancy] = []  # those that still have scripted rows
        self.preemptions = self.queried_tokens = self.hit_tokens = self.peak_records = 0
        self.decode_ticks = self.decoded_tokens = 0

    @property
    def available(self) -> int:
        return self.pool.free + self.cache.idle_records

    @property
    def retains_requests(self) -> bool:
        """Whether any request is under way. Its samples are running, or at the front of the queue."""
        return bool(self.running) or (bool(self.waiting) and next(iter(self.waiting)).job.retained)

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        """Take a sequence out, in whatever state it is."""
        if sequence not in self.running:
            del self.waiting[sequence]
            return
        tenancy = self.running[sequence]
        if tenancy in self._starting:  # those that count on records it will now never write start again
            written = self.script.written(tenancy)
            unwritten = {node for node in tenancy.prefix.path() if node.end > written}
            for later in reversed(self._starting[self._starting.index(tenancy) + 1 :]):
                if not unwritten.isdisjoint(later.prefix.path()):
                    self._requeue(later)
        self._vacate(tenancy)

    def plan(self, only_retained: bool = False) -> Plan | None:
        """The next tick, or None if there is no work until an earlier tick has been settled."""
        grant = self.capacity.grant_width
        while np.count_nonzero(self.decoding) * grant > self.available:
            if self.in_flight:
                return None
            self._requeue(next(reversed(self.running.values())))
            self.preemptions += 1
        live = self._live_slots()
        if (width := self.speculation.widest(len(live), self.available)) > 1:
            width = self.speculation.choose(width, len(live), float(self._lengths[live].sum()))
            live = np.tile(live, width)
        grants = self._take(len(live) * grant).reshape(len(live), grant)
        admitted = self._fill_script(only_retained)
        script = self.script.run_loop()
        if not len(live) and not len(script.slot):
            return None
        self._promote()
        owed = np.ones(len(live), np.bool_)
        self.in_flight.append(Plan(admitted, live, grants, owed, script, self.tenants.copy(), width))
        return self.in_flight[-1]

    def settle(self, used: Ints, loops: Ints, fates: Ints) -> Plan:
        """Close the oldest tick, given the records that each live row took, the loop that it ran and its fate."""
        plan = self.in_flight.popleft()
        rows = np.flatnonzero(plan.owed).reshape(plan.width, -1)  # [place in the wave, slot]
        slots, grants, used, fates = plan.live[rows[0]], plan.grants[rows], used[rows], fates[rows]
        self.log.append(slots, grants[0], used[0])
        self.pool.give(grants[np.arange(grants.shape[2]) >= used[..., None]])
        if plan.width > 1 or self.guessed.count:
            self.guessed.settle(slots, grants, used, loops[rows], fates)
        if plan.width > 1:
            self.speculation.observe(loops[rows], fates)
        tokens = (fates > GOES_ON).sum(0)
        self._lengths[slots] += tokens
        self.decode_ticks += plan.fronts
        self.decoded_tokens += int(tokens.sum())
        return plan

    def weights_changed(self) -> None:
        """Cached prefixes and guesses were computed under the old ones."""
        self.cache.clear()
        self.speculation.drops_guesses = True

    def drop_kv(self) -> None:
        """Free every record. Running sequences go back to the queue, and nothing counts as retained."""
        for tenancy in reversed(list(self.running.values())):
            self._requeue(tenancy)
        self.cache.clear()
        for sequence in self.waiting:
            sequence.job.retained = False

    def close(self) -> None:
        self.drop_kv()
        self.waiting.clear()
        self.in_flight.clear()

    def table_for(self, records: Ints, loops: Ints, max_loops: int) -> Ints:
        """Deal `records` in order to positions that ran `loops`. Loops without a record alias the position's last."""
        stored = self._stored(loops, max_loops)
        first = np.cumsum(stored) - stored
        table: Ints = records[first[:, None] + np.minimum(np.arange(max_loops), stored[:, None] - 1)]
        return table

    def _live_slots(self) -> Ints:
        return np.flatnonzero(self.decoding).astype(np.int32)

    def _stored(self, loops: Ints, max_loops: int) -> Ints:
        return np.full_like(loops, max_loops) if self.capacity.copies_kv else loops

    def _take(self, count: int) -> Ints:
        self.cache.evict(count - self.pool.free)
        records = self.pool.take(count)
        self.peak_records = max(self.peak_records, self.pool.total - self.available)
        return records

    def _fill_script(self, only_retained: bool) -> list[Tenancy]:
        """Start positions, oldest sequence first. Nobody is admitted until all before it have started all theirs."""
        if self._starting and self._starting[-1].started < len(self._starting[-1].loops):
            self.script.start(self._starting[-1])
        admitted: list[Tenancy] = []
        upload, headroom = self.capacity.upload_positions, None
        while self.waiting and self.free_slots and self.script.room:
            sequence = next(iter(self.waiting))
            upload -= len(sequence.job.prompt) + max(sequence.generated, len(sequence.job.trace))
            if upload < 0 or (only_retained and not sequence.job.retained):
                break
            headroom = self._headroom(sequence) + (
                sum(map(self._headroom, self.running)) if headroom is None else headroom
            )
            tenancy = self._admit(sequence, headroom if self.running else 0)
            if tenancy is None:
                break
            self.script.start(tenancy)
            admitted.append(tenancy)
        return admitted

    def _headroom(self, sequence: Sequence) -> int:
        return self.capacity.grant_width + min((sequence.job.max_tokens - sequence.generated) // 2, HEADROOM)

    def _admit(self, sequence: Sequence, headroom: int) -> Tenancy | None:
        job = sequence.job
        length, looks_up = len(job.prompt), self._caching and not sequence.scores_prompt
        prefix = self.cache.hold(_scope(job), job.prompt[:-1] if looks_up else NO_RECORDS)
        hit, loops = prefix.end, sequence.loops_by_position()
        needed = int(self._stored(loops[hit:], job.max_loops).sum())
        if needed + headroom > self.available:
            self.cache.release(prefix)
            return None

        private = self._take(needed)
        shared = [node.records for node in prefix.path()][::-1]
        table = np.concatenate([*shared, self.table_for(private, loops[hit:], job.max_loops)])
        if self._caching and (
            node := self.cache.extend(prefix, _scope(job), job.prompt[hit:], table[hit:length].copy())
        ):
            prefix, private = node, private[node.records.size :]
        if sequence.cached_tokens is None:
            sequence.cached_tokens = hit
            self.queried_tokens += length * self._caching
            self.hit_tokens += hit

        tenancy = Tenancy(
            sequence, self.free_slots.pop(), prefix, private, table, sequence.tokens_by_position(), loops, hit
        )
        del self.waiting[sequence]
        self.running[sequence] = self.tenants[tenancy.slot] = tenancy
        self._starting.append(tenancy)
        self._lengths[tenancy.slot], job.retained = len(loops), True
        return tenancy

    def _promote(self) -> None:
        """Sequences whose scripted rows have all been planned decode from the next tick on."""
        if self._starting:
            busy = self.script.busy(self.capacity.slots)
            for tenancy in self._starting:
                self.decoding[tenancy.slot] = not busy[tenancy.slot] and tenancy.started == len(tenancy.loops)
            self._starting = [tenancy for tenancy in self._starting if not self.decoding[tenancy.slot]]

    def _requeue(self, tenancy: Tenancy) -> None:
        self._vacate(tenancy)
        self.waiting[tenancy.sequence] = None
        self.waiting.move_to_end(tenancy.sequence, last=False)

    def _vacate(self, tenancy: Tenancy) -> None:
        slot = tenancy.slot
        if tenancy in self._starting:
            self._starting.remove(tenancy)
            self.cache.withdraw(tenancy.prefix, self.script.written(tenancy))
            self.script.drop(slot)
        for plan in self.in_flight:
            own = plan.owed & (plan.live == slot)
            self.pool.give(plan.grants[own])
            plan.owed[own], plan.tenants[slot] = False, None
        self.pool.give(self.log.of(slot))
        self.guessed.release(slot)
        self.pool.give(tenancy.private)
        self.cache.release(tenancy.prefix)
        self.log.clear(slot)
        insort(self.free_slots, slot, key=neg)
        del self.running[tenancy.sequence]
        self.tenants[slot], self.decoding[slot], tenancy.ended = None, False, True


def _scope(job: Job) -> tuple[str | None, int]:
    return job.cache_salt, job.max_loops
