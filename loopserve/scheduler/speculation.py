"""Chooses how each sample drafts, and how many decode rows a tick has. Any choice gives the same output."""

from bisect import bisect_left
from collections import deque
from collections.abc import Iterator
from itertools import islice
from random import Random

import numpy as np
from numpy.typing import NDArray

from loopserve.planning.plan import COPIED, COPIED_RIGHT, NEVER, NO_CHANGES, DecodeReport, Drafting, Ints, SequenceGroup
from loopserve.planning.shapes import Capacity
from loopserve.scheduler.draft_costs import Costs, Floats, Samples, choose_copies, choose_drafts, choose_rows

INTERVAL = 8  # ticks from one choice to the next, unless the batch changes
RECENT = 32  # ticks whose demand for rows counts
PAUSE, PROBE = 400, 32  # the fewest ticks without predictions, and then with them, to see if drafts have become good
PROBE_SHARE = 0.006  # of the time, at most. The pause is longer where a prediction costs much, as with a coda.
MEMORY = 64  # tokens in a running mean
PRIOR = 8  # a sample's own tokens are joined by this many that are like the whole engine's
DRAFT_LOOPS = np.array([1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48])
PLAIN = Drafting()


class RunningMeans:
    """Of some values that tokens have: for each slot, and for the whole engine, which a new sample starts from."""

    def __init__(self, slots: int, initial: Floats) -> None:
        self._sums = np.zeros((slots + 1, 1 + len(initial)))  # the last line is the engine's, and column 0 counts
        self._sums[-1] = PRIOR * np.append(1, initial)

    def add(self, slots: Ints, values: NDArray[np.generic]) -> None:
        lines = np.column_stack([np.ones(len(slots)), values])
        np.add.at(self._sums, slots, lines)
        self._sums[-1] += lines.sum(0)
        self.forget(MEMORY)

    def forget(self, most: int) -> None:
        """Weigh no line as more than this many tokens."""
        self._sums *= most / np.maximum(self._sums[:, :1], most)

    def clear(self, slot: int) -> None:
        self._sums[slot] = 0

    def of(self, slots: Ints) -> Floats:
        sums = self._sums[slots] + self._sums[-1] * (PRIOR / self._sums[-1, 0])
        means: Floats = sums[:, 1:] / sums[:, :1]
        return means


class Speculation:
    def __init__(self, capacity: Capacity, costs: Costs | None) -> None:
        self._capacity, self.costs, slots = capacity, costs, capacity.slots
        self.forced: Iterator[tuple[Drafting, int]] | None = None
        """For checking results: what each sample does in turn, whether or not it pays, and the rows that it adds."""
        self.drafting = np.tile(np.array(PLAIN, np.int32), (slots, 1))
        """By slot, as the device has it."""
        self._may_draft, self._is_scored, self._has_sure_copies = np.zeros((3, slots), np.bool_)
        self._max_loops = np.ones(slots)

        self._draft_loops = DRAFT_LOOPS[: np.searchsorted(DRAFT_LOOPS, capacity.passes.loops_in(capacity.loops))]
        hopeful = np.full(len(self._draft_loops), 0.25)  # so that drafts are tried
        self._settling = RunningMeans(slots, np.append(hopeful, hopeful))  # `Samples.wrong`, then `Samples.delay`
        self._depth = RunningMeans(slots, np.ones(1))  # as a share of `max_loops`
        self._copies_right = RunningMeans(slots, np.array([0.7]))
        self._tokens: list[Ints] = []  # those that are not in the means yet
        self._demand: deque[tuple[float, float]] = deque(maxlen=RECENT)  # needed and optional rows for each sample
        self.settled_at = np.zeros(capacity.loops + 1, np.int64)
        """By pass, the tokens whose prediction stayed the same from there on."""
        self._rows = 0  # the decode rows of a tick, or 0 while each sample needs only one
        self._ticks = self._due_at = self._changes = 0

    def admit(self, slot: int, group: SequenceGroup) -> None:
        if self._capacity.draft_width == 1:
            return
        self._learn()  # while the tokens of the slot's last owner are still its own
        self.drafting[slot], self._max_loops[slot] = PLAIN, group.max_loops
        self._may_draft[slot], self._is_scored[slot] = group.may_draft, len(group.forced) > 0
        self._has_sure_copies[slot] = self._is_scored[slot] or group.is_constrained
        for means in (self._settling, self._depth, self._copies_right):
            means.clear(slot)

    def note_change(self, samples: int = 1) -> None:
        """Samples have started or stopped decoding, or have lost their drafts."""
        self._changes += samples

    def plan(self, slots: Ints, lengths: NDArray[np.int64], records: int) -> tuple[Ints, int, Ints]:
        """The order of the slots, the tick's decode rows and `Plan.drafting`. Drafts get only `records` to spare."""
        capacity, count = self._capacity, len(slots)
        if capacity.draft_width == 1 or not count:
            return slots, count, NO_CHANGES
        affordable = records // (capacity.loops + 4 * capacity.records_per_row)
        most, changes = min(capacity.decode_rows, count * capacity.draft_width, affordable), NO_CHANGES
        self._ticks += 1
        if self._ticks >= self._due_at or self._changes * INTERVAL >= count:
            self._due_at, self._changes = self._ticks + INTERVAL, 0
            self._learn()
            if most < count:
                drafting, self._rows = np.tile(PLAIN, (count, 1)), 0
            else:
                drafting, self._rows = self._choose(slots, lengths, most) if self.forced is None else self._force(count)
            drafting[~self._may_draft[slots]] = PLAIN
            changed = (drafting != self.drafting[slots]).any(1)
            changes, self.drafting[slots] = np.column_stack([slots, drafting])[changed].astype(np.int32), drafting
        if self._rows:  # the last slots may get no rows, so the order starts somewhere else in each tick
            start = int(self._ticks * 0.618034 % 1 * count)
            slots = np.concatenate([slots[start:], slots[:start]])
        return slots, max(count, min(self._rows, most)), changes

    def observe(self, finals: DecodeReport, samples: int, needed: int, optional: int) -> None:
        """A tick's rows that gave a token, and the rows that its samples wanted."""
        if self.forced is None:
            self._demand.append((needed / samples, optional / samples))
            if optional and not self._rows:  # the first copies for a while should not have to wait
                self._due_at = 0
            if len(finals.slot):
                self._tokens.append(np.array([finals.slot, finals.loops, finals.settled, finals.outcome]))

    def _learn(self) -> None:
        if not self._tokens:
            return
        (slot, passes, settled, outcome), self._tokens = np.concatenate(self._tokens, 1), []
        loops = self._capacity.passes.loops_in(np.abs(passes))
        self._depth.add(slot, loops / self._max_loops[slot])
        seen = ((settled > 0) | (loops == 1)) & ~self._has_sure_copies[slot]
        if len(self._draft_loops) and seen.any():
            self.settled_at += np.bincount(settled[seen], minlength=len(self.settled_at))
            delay = np.maximum(self._capacity.passes.loops_in(settled[seen, None]) - self._draft_loops, 0)
            self._settling.add(slot[seen], np.column_stack([delay > 0, delay]))
        if (copied := (outcome & COPIED > 0) & ~self._has_sure_copies[slot]).any():
            self._copies_right.add(slot[copied], outcome[copied] & COPIED_RIGHT > 0)

    def _choose(self, slots: Ints, lengths: NDArray[np.int64], most: int) -> tuple[NDArray[np.int64], int]:
        costs, capacity, count = self.costs, self._capacity, len(slots)
        assert costs is not None
        buckets = costs.buckets[bisect_left(costs.buckets, count) : bisect_left(costs.buckets, most) + 1]
        sizes = np.minimum(buckets, float(most))
        context, max_loops = lengths[slots].astype(float), self._max_loops[slots]
        is_probe = self._probe(costs, int(max_loops.max()))

        # Under a constraint, a prediction that has no mask yet is often wrong, and each token waits for the host.
        drafts_itself = self._may_draft[slots] & ~self._has_sure_copies[slots] & (max_loops > 1)
        loops, (wrong, delay) = self._depth.of(slots)[:, 0] * max_loops, np.hsplit(self._settling.of(slots), 2)
        samples = Samples(context, loops, np.where(drafts_itself, max_loops, 0), wrong, delay)
        apart = 1 if capacity.has_prelude else count  # rows wait for each other before a coda
        plain_heads = 1 - (1 - 1 / max(loops.mean(), 1)) ** apart
        draft_loop, block, (ticks, reads, rows) = choose_drafts(
            costs, samples, self._draft_loops, capacity.draft_width, sizes, plain_heads
        )

        expected = float((rows / ticks).sum())
        right = np.where(self._has_sure_copies[slots], 1, self._copies_right.of(slots)[:, 0])
        copies = choose_copies(costs, context, right, min(int(expected), most)).clip(0, capacity.draft_width - 1)
        # A scored text always has a full block, which must get all its rows or it falls apart.
        copies = np.where(self._is_scored[slots], np.minimum(copies, most // count - 1), copies)
        expected += copies[self._is_scored[slots]].sum()

        needed, optional = count * np.array(self._demand or [(1, 0)]).T
        worth, read = float((right**2).mean()), float(reads @ costs.reads(context) / rows.sum())
        size = choose_rows(costs, sizes, np.maximum(needed, expected), optional, worth, read)
        is_plain = expected <= count and needed.max() <= count and not optional.any()
        draft_pass = np.where(draft_loop, capacity.passes.of(draft_loop), NEVER)
        predicts = (draft_loop > 0) | (drafts_itself & is_probe)
        return np.column_stack([draft_pass, block, copies, predicts]), 0 if is_plain else size

    def _probe(self, costs: Costs, loops: int) -> bool:
        """Whether samples that do not draft should predict now. What was learnt before a probe then counts for less."""
        probe = max(PROBE, 2 * loops)
        pause = max(PAUSE, int(probe * costs.head / (costs.launches + costs.loop) / PROBE_SHARE))
        since_start = self._ticks % (pause + probe) - pause
        if 0 <= since_start < INTERVAL:
            self._settling.forget(MEMORY // 4)
        return since_start >= 0

    def _force(self, count: int) -> tuple[NDArray[np.int64], int]:
        assert self.forced is not None
        drafting, rows = zip(*islice(self.forced, count), strict=True)
        return np.array(drafting), sum(rows)


def random_schedules(random: Random, capacity: Capacity) -> Iterator[tuple[Drafting, int]]:
    """For `Speculation.forced`: all ways to draft, with too few rows and with plenty."""
    while True:
        draft_pass = random.choice((*capacity.passes.of(np.array([1, 1, 1, 2])).tolist(), NEVER))
        copies, predicts = random.choice((0, 2, 15, 15)), draft_pass != NEVER or random.random() < 0.5
        yield Drafting(draft_pass, random.choice((1, 1, 2, 3, 6)), copies, predicts), random.choice((1, 2, 4, 4, 16))
