"""Decides which sequences run in each tick: admission, chunked prefill and preemption.

Ticks run in the order in which they were scheduled. So a slot or a record can be reused the moment that its owner
leaves: whatever is still queued for the old owner runs before anything for the new one.
"""

from bisect import insort
from collections import OrderedDict, deque
from operator import neg
from typing import cast

import numpy as np
from numpy.typing import NDArray

from loopserve.planning.plan import DecodeReport, Ints, NewSequence
from loopserve.planning.shapes import Capacity
from loopserve.scheduler import episodes
from loopserve.scheduler.draft_costs import Costs
from loopserve.scheduler.kv_cache_manager import KVCacheManager
from loopserve.scheduler.prefill import PrefillQueue
from loopserve.scheduler.prompt_scores import Scores
from loopserve.scheduler.records import FreeList
from loopserve.scheduler.sequence import RunningSequence, ScheduledTick, Sequence
from loopserve.scheduler.speculation import Speculation

# Admission leaves each sequence room to grow by up to this many records, so that a newcomer is not preempted at once.
HEADROOM = 64


class Scheduler:
    def __init__(self, capacity: Capacity, caching: bool, costs: Costs | None = None) -> None:
        self.capacity = capacity
        self.kv = KVCacheManager(capacity, caching)
        self.kept_logits = FreeList(capacity.kept_logits)
        self.prefill = PrefillQueue(capacity.prefill_rows)
        self.speculation = Speculation(capacity, costs)
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.running: dict[Sequence, RunningSequence] = {}  # oldest first
        self.in_flight: deque[ScheduledTick] = deque()
        # The lowest slot is taken first, so a prompt's samples are neighbours and find what they cannot share in L2.
        self.free_slots = list(range(capacity.slots))[::-1]
        self.by_slot: list[RunningSequence | None] = [None] * capacity.slots
        self.is_decoding = np.zeros(capacity.slots, np.bool_)
        self._lengths = np.zeros(capacity.slots, np.int64)
        self._prefilling: list[RunningSequence] = []
        self._reporting = 0  # running sequences that give per-loop outputs
        self._drops_drafts = False  # whether the next tick must tell the device
        self._is_draft = np.zeros((capacity.slots, capacity.draft_width), np.bool_)  # how each open position started
        self.preemptions = self.decode_ticks = self.drafts_made = self.drafts_accepted = 0
        self.rows_by_loop, self.tokens_by_passes = np.zeros((2, capacity.loops + 1), np.int64)
        """The prefill rows that have run each pass, and the decoded tokens that took so many."""

    @property
    def has_requests_under_way(self) -> bool:
        """The samples of such a request are running, or at the front of the queue."""
        return bool(self.running) or (bool(self.waiting) and next(iter(self.waiting)).group.under_way)

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        """Take a sequence out, in whatever state it is."""
        if sequence not in self.running:
            del self.waiting[sequence]
            return
        running = self.running[sequence]
        if running in self._prefilling:
            for later in reversed(self._dependants(running)):
                self._requeue(later)
        else:
            self.kv.keep_output(running.slot, sequence)
        self._free(running)

    def schedule(self, admit_new: bool = True) -> ScheduledTick | None:
        """The next tick, or None if there is nothing to do until an earlier tick has reported.

        Without `admit_new`, only requests that are already under way are admitted.
        """
        if self.capacity.sliding_window:
            self._trim()
        while np.count_nonzero(self.is_decoding) * self.capacity.records_per_row > self.kv.available:
            if self.in_flight:  # its results may free records
                return None
            if not self._drop_drafts():
                self._requeue(next(reversed(self.running.values())))
                self.preemptions += 1
        slots, rows, drafting = self.speculation.plan(self._decode_slots(), self._lengths, self.kv.available)
        new_records = self.kv.allocate_decode(rows)
        admitted = self._fill_prefill(admit_new)
        prefill = self.prefill.next_rows()
        if not len(slots) and not len(prefill.slot):
            return None
        scoring = (running.slot for running in self._prefilling if running.prompt_scores)
        new_scores = {slot: cast(Scores, self.kv.allocations[slot].new_scores) for slot in scoring}
        self._start_decoding()
        decodes = np.zeros_like(self.is_decoding)
        decodes[slots] = True
        tick = ScheduledTick(
            admitted=admitted,
            decode_slots=slots,
            new_records=new_records,
            prefill=prefill,
            new_pages=self.kv.pool.take_new_pages(),
            drafting=drafting,
            drops_drafts=self._drops_drafts,
            reports_loops=self._reporting > 0,
            decodes=decodes,
            new_scores=new_scores,
            by_slot=self.by_slot.copy(),
        )
        self.in_flight.append(tick)
        self._drops_drafts = False
        return tick

    def update(self, report: DecodeReport, needed_rows: int = 0, optional_rows: int = 0) -> ScheduledTick:
        """Take in the oldest tick's results, and the decode rows that its slots would have used."""
        tick = self.in_flight.popleft()
        tick.row_slots, depth = report.slot, tick.prefill.depth
        if len(depth):
            ran = np.maximum(depth[depth < tick.prefill.loops] + 1, 0)
            self.rows_by_loop += np.bincount(ran, minlength=len(self.rows_by_loop))
        self.decode_ticks += len(tick.decode_slots)
        if not tick.decodes.any():
            return tick

        is_live = tick.decodes[report.slot]
        final_rows = (report.outcome * is_live).nonzero()[0]
        finals = DecodeReport._make(column[final_rows] for column in report)
        self.kv.update(report, tick.new_records, is_live, finals)
        if self.capacity.draft_width > 1:
            self._count_drafts(report, is_live, finals)
            self.speculation.observe(finals, len(tick.decode_slots), needed_rows, optional_rows)
        if len(final_rows):
            self._lengths += np.bincount(finals.slot, minlength=len(self._lengths))
            self.tokens_by_passes += np.bincount(np.abs(finals.loops), minlength=len(self.tokens_by_passes))
        return tick

    def _count_drafts(self, report: DecodeReport, is_live: NDArray[np.bool_], finals: DecodeReport) -> None:
        row = (is_live & (report.loops == self.capacity.passes.of(1))).nonzero()[0]  # those that start a position
        slot, position, width = report.slot[row], report.position[row], self.capacity.draft_width
        self._is_draft[slot, position % width] = is_draft = position > self._lengths[slot]
        self.drafts_made += int(np.count_nonzero(is_draft))
        self.drafts_accepted += int(np.count_nonzero(self._is_draft[finals.slot, finals.position % width]))

    def weights_changed(self) -> None:
        """Cached prefixes and drafts were computed under the old weights, so they go."""
        self.kv.reset_prefix_cache()
        self._drop_drafts()

    def _drop_drafts(self) -> bool:
        """Free their records, which needs all ticks to have reported. Returns whether they had any."""
        assert not self.in_flight
        slots, self._drops_drafts = np.flatnonzero(self.is_decoding).astype(np.int32), True
        self.speculation.note_change(len(slots))
        return self.kv.open.reject(slots, self._lengths[slots] + 1) > 0

    def drop_kv(self) -> None:
        """Free every record. Running sequences go back to the queue, and no request counts as under way."""
        for running in reversed(list(self.running.values())):
            self._requeue(running)
        self.kv.reset_prefix_cache()
        for sequence in self.waiting:
            sequence.group.under_way = False

    def close(self) -> None:
        self.drop_kv()
        self.waiting.clear()
        self.in_flight.clear()

    def _trim(self) -> None:
        for slot in np.flatnonzero(self.is_decoding & self.kv.due_for_trimming(self._lengths)).tolist():
            self.kv.trim(cast(RunningSequence, self.by_slot[slot]), int(self._lengths[slot]))

    def _decode_slots(self) -> Ints:
        return np.flatnonzero(self.is_decoding).astype(np.int32)

    def _fill_prefill(self, admit_new: bool) -> list[NewSequence]:
        """Queue prefill chunks, first come first served. A sequence is admitted once all before it are fully queued."""
        if self._has_chunks_left:
            self.prefill.add_chunk(self._prefilling[-1])
        admitted: list[NewSequence] = []
        upload, headroom = self.capacity.upload_positions, None
        while self.waiting and self.free_slots and self.prefill.room and not self._has_chunks_left:
            sequence = next(iter(self.waiting))
            group = sequence.group
            upload -= len(group.prompt) + max(sequence.generated, len(group.trace), len(group.forced))
            if upload < 0 or not (admit_new or group.under_way) or group.kept_logits > self.kept_logits.num_free:
                break
            if len(group.bidirectional) > self.prefill.room:
                break
            if headroom is None:
                headroom = sum(map(self._headroom, self.running))
            headroom += self._headroom(sequence)
            if (new := self._admit(sequence, headroom if self.running else 0)) is None:
                break
            admitted.append(new)
        return admitted

    @property
    def _has_chunks_left(self) -> bool:
        return bool(self._prefilling) and self._prefilling[-1].queued < len(self._prefilling[-1].loops)

    def _headroom(self, sequence: Sequence) -> int:
        return self.capacity.records_per_row + min((sequence.group.max_tokens - sequence.generated) // 2, HEADROOM)

    def _admit(self, sequence: Sequence, headroom: int) -> NewSequence | None:
        slot, loops = self.free_slots[-1], sequence.loops_by_position()
        if (allocation := self.kv.allocate(slot, sequence, loops, headroom)) is None:
            return None
        tokens, kept_rows = sequence.tokens_by_position(), self.kept_logits.allocate(sequence.group.kept_logits)
        is_prompt = sequence.generated_loops() == 0
        first = max(0, allocation.skipped_tokens - sequence.group.rerun_positions)
        running = RunningSequence(sequence, slot, tokens, loops, is_prompt, first, kept_rows, allocation.skipped_tokens)
        if allocation.new_scores is not None:
            running.prompt_scores = [*allocation.known_scores, allocation.new_scores.table]
        running.most_in_flight = self.capacity.sliding_margin if allocation.reuses_pages else None
        self._reporting += sequence.group.reports_loops
        del self.waiting[sequence], self.free_slots[-1]
        self.running[sequence] = self.by_slot[slot] = running
        self._lengths[slot], sequence.group.under_way = len(loops), True
        self.speculation.admit(slot, sequence.group)
        self._prefilling.append(running)
        self.prefill.add_chunk(running)
        group = episodes.as_preempted(sequence.group)
        return NewSequence(
            slot, group, sequence.noise_key, tokens, allocation.page_table, kept_rows, allocation.cached_tokens
        )

    def _start_decoding(self) -> None:
        """A sequence whose last prefill rows have been scheduled decodes from the next tick on."""
        if self._prefilling:
            busy = self.prefill.busy_slots(self.capacity.slots)
            for running in self._prefilling:
                is_done = not busy[running.slot] and running.queued == len(running.loops)
                self.is_decoding[running.slot] = is_done and not self._is_ahead_of_prefix(running)
                self.speculation.note_change(int(self.is_decoding[running.slot]))
            self._prefilling = [running for running in self._prefilling if not self.is_decoding[running.slot]]

    def _is_ahead_of_prefix(self, running: RunningSequence) -> bool:
        """Without a prompt position of its own, it can end its prefill before the sequence that computes its prefix."""
        return running.sequence.group.open_turn > 0 and any(
            self.kv.shares(earlier.slot, running.slot, self.prefill.computed(earlier))
            for earlier in self._prefilling[: self._prefilling.index(running)]
        )

    def _dependants(self, running: RunningSequence) -> list[RunningSequence]:
        """Those that need KV or scores which this sequence has yet to compute, or which one of them has to."""
        computed = {running: self.prefill.computed(running)}
        for later in self._prefilling[self._prefilling.index(running) + 1 :]:
            if any(self.kv.shares(earlier.slot, later.slot, end) for earlier, end in computed.items()):
                computed[later] = self.prefill.computed(later)
        return list(computed)[1:]

    def _requeue(self, running: RunningSequence) -> None:
        self._free(running)
        self.waiting[running.sequence] = None
        self.waiting.move_to_end(running.sequence, last=False)

    def _free(self, running: RunningSequence) -> None:
        slot, computed = running.slot, None
        if running in self._prefilling:
            self._prefilling.remove(running)
            computed = self.prefill.computed(running)
            self.prefill.drop(slot)
        for tick in self.in_flight:
            if tick.decodes[slot]:
                tick.decodes[slot] = False
                if not tick.decodes.any():
                    self.kv.free_unused(tick.new_records)
            tick.by_slot[slot] = None  # or the queued tick would keep a finished sample's outputs alive
        self.kv.free(slot, computed)
        self.speculation.note_change()
        self.kept_logits.free(running.kept_rows)
        self._reporting -= running.sequence.group.reports_loops
        insort(self.free_slots, slot, key=neg)
        del self.running[running.sequence]
        self.by_slot[slot], self.is_decoding[slot], running.ended = None, False, True
