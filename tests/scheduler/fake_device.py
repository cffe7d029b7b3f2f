"""A device made of hashes, for running the scheduler without tensors.

A record holds a hash of the state that wrote it, and a state hashes every record that it attends to, and its kind of
attention. So reading any wrong record changes the tokens, and `alone` says what they should be.

With a sliding window, each page also holds the name of the record that wrote it, which every read checks.
"""

from collections import deque
from dataclasses import dataclass

import numpy as np

from loopserve.engine.episodes import open_turn
from loopserve.planning.plan import CONTINUES, NO_RECORDS, REJECTED, SAMPLE, SCORE, SequenceGroup
from loopserve.planning.shapes import Capacity
from loopserve.sampling_params import SamplingParams
from loopserve.scheduler.invariants import check_accounts
from loopserve.scheduler.scheduler import Scheduler
from loopserve.scheduler.sequence import Sequence

LOOPS = 4
VOCAB = 50


def sequence(prompt, max_tokens=4, max_loops=LOOPS, salt=None, key=0, scores=False, depths=None):
    depths = None if depths is None else np.array(depths, np.int32)
    group = SequenceGroup(
        prompt=np.array(prompt, np.int32),
        prompt_depths=depths,
        open_turn=open_turn(depths),
        params=SamplingParams(),
        max_tokens=max_tokens,
        max_loops=max_loops,
        stop_tokens=frozenset({0}),
        trace=NO_RECORDS,
        cache_salt=salt,
    )
    return Sequence(group, key, wants_scores=scores)


def embed(group, token):
    return hash((int(token), group.max_passes, int(group.cache_salt or -2)))


def attend(values, as_prompt):
    return hash((as_prompt, *values))


def exits_now(group, state, depth):
    return depth + 1 == group.max_passes or state % 3 == 0


def draw(own, state):
    return hash((state, own.noise_key)) % VOCAB


def ends(group, token, count):
    return token in group.stop_tokens or count == group.max_tokens


def alone(own):
    """The tokens and exits, from the definition: loop d reads each earlier position at min(d, its last loop)."""
    group, known, stored, tokens, exits = own.group, own.group.prompt.tolist(), [], [], []
    given = [0] * len(known) if group.prompt_depths is None else group.prompt_depths.tolist()
    while True:
        state, position = embed(group, known[len(stored)]), len(stored)
        decodes = position >= len(given) or (position == len(given) - 1 and given[-1] > 0)
        loops_given = position < len(given) - 1 and given[position] and given[position + 1]
        stored.append([])
        for depth in range(group.max_passes):
            stored[-1].append(state)
            state = attend((loops[min(depth, len(loops) - 1)] for loops in stored), not (decodes or loops_given))
            if exits_now(group, state, depth) if decodes else depth + 1 == loops_given:
                break
        if position == len(known) - 1:
            tokens.append(draw(own, state))
            exits.append(depth + 1)
            known.append(tokens[-1])
            if ends(group, tokens[-1], len(tokens)):
                return tokens, exits


@dataclass
class Row:
    slot: int
    position: int
    depth: int
    state: int
    token: int = -1
    exited: bool = False
    is_prompt: bool = False


@dataclass
class Slot:
    sequence: Sequence
    page_table: list  # [position][loop]
    window: list  # empty until the prompt has given a token, and after the last token
    truth: list  # the tokens that it will give, so that some drafts can be right


class FakeEngine:
    """Ticks run when they are planned, and their results are read up to `run_ahead` ticks later."""

    def __init__(self, slots=4, records=400, chunk=16, copies=False, caching=True, run_ahead=3, window=1, **more):
        capacity = Capacity(
            slots=slots,
            positions=64,
            loops=LOOPS,
            prefill_rows=chunk,
            records=records,
            copies_kv=copies,
            draft_width=window,
            **more,
        )
        self.record_pages, self.page_owners = {}, {}
        self.scheduler, self.run_ahead, self.copies = Scheduler(capacity, caching), run_ahead, copies
        self.memory, self.slots, self.prefill_rows, self.reports = {}, {}, [], deque()
        self.finished, self.scored, self.hidden = [], {}, {}

    @property
    def busy(self):
        return bool(self.scheduler.running or self.scheduler.waiting or self.reports)

    def step(self):
        while len(self.reports) < self.run_ahead and (plan := self.scheduler.schedule()):
            self.reports.append(self._tick(plan))
        if self.reports:
            self._collect()
        else:
            assert not self.busy, "deadlock"
        check_accounts(self.scheduler)

    def finish(self):
        for _ in range(20_000):
            if not self.busy:
                return
            self.step()
        raise AssertionError("no end in sight")

    def _collect(self):
        by_row, logit_rows = self.reports.popleft()
        plan = self.scheduler.update(*(np.array(column, np.int32) for column in by_row))
        for row, token, loops, position in logit_rows:
            if (running := plan.owner(row)) is None:
                continue
            own = running.sequence
            if token is None:
                self.scored.setdefault(own, set()).add(position + 1)
                continue
            own.data.token_ids.append(token)
            own.data.exit_depths.append(loops)
            if ends(own.group, token, own.generated):
                self.scheduler.remove(own)
                self.finished.append(own)

    def _tick(self, plan):
        self.record_pages |= dict(zip(*(each.tolist() for each in plan.new_pages), strict=True))
        for running in plan.admitted:
            own, last = plan.by_slot[running.slot].sequence, len(running.tokens) - 1
            decodes = len(running.tokens) > len(running.group.prompt)
            resumed = [Row(running.slot, last, 0, embed(own.group, running.tokens[-1]))] if decodes else []
            self.slots[running.slot] = Slot(own, running.page_table.tolist(), resumed, alone(own)[0])
        windows = [self.slots[slot].window for slot in plan.decode_slots[: plan.decode_seqs].tolist()]
        for window in windows:
            del window[plan.width :]
        present = [window[place] if place < len(window) else None for place in range(plan.width) for window in windows]
        decoding = [row if row and not row.exited else None for row in present]
        loops = [0 if not row else -row.depth if row.exited else row.depth + 1 for row in present]
        used = [
            self._take_records(row, offered) if row else 0
            for row, offered in zip(decoding, plan.new_records.tolist(), strict=True)
        ]
        prefill = [
            type(plan.prefill)(*fields) for fields in zip(*(part.tolist() for part in plan.prefill), strict=True)
        ]
        assert len(prefill) <= self.scheduler.capacity.prefill_rows
        assert len({row.hidden_row for row in prefill}) == len(prefill)
        self.prefill_rows = [
            Row(row.slot, row.position, row.depth, self._start(row), is_prompt=bool(row.prompt)) for row in prefill
        ]
        self.hidden |= {command.hidden_row: row for command, row in zip(prefill, self.prefill_rows, strict=True)}
        rows = [row for row in decoding + self.prefill_rows if row]
        for row in rows:
            self._write(self.slots[row.slot].page_table[row.position][row.depth], row.state)
        for row in rows:
            page_table = self.slots[row.slot].page_table[: row.position + 1]
            values = [self._read(records[row.depth], row.position - at) for at, records in enumerate(page_table)]
            row.state = attend(values, row.is_prompt)

        for row in filter(None, decoding):
            row.exited = exits_now(self.slots[row.slot].sequence.group, row.state, row.depth)
            if row.exited:
                self._copy_skipped(row)
            row.depth += 1
        outcomes, logit_rows = [REJECTED] * len(decoding), []
        for index, window in enumerate(windows):
            for place, (row, token) in enumerate(self._advance(window, plan.width)):
                outcomes[index + place * len(windows)] = CONTINUES if token is None else row.depth
                if token is not None:
                    logit_rows.append((index + place * len(windows), token, row.depth, row.position))
        for index, (row, command) in enumerate(zip(self.prefill_rows, prefill, strict=True), len(decoding)):
            if row.depth + 1 == command.loops:
                self._copy_skipped(row)
                if command.task == SAMPLE:
                    row.exited, window = True, self.slots[row.slot].window
                    window.append(row)
                    logit_rows.append((index, self._advance(window, 1)[0][1], row.depth + 1, row.position))
                elif command.task == SCORE:
                    logit_rows.append((index, None, row.depth + 1, row.position))
        return (used, loops, outcomes), sorted(logit_rows, key=lambda logit_row: logit_row[0])

    def _start(self, row):
        return self.hidden[row.hidden_row].state if row.depth else embed(self.slots[row.slot].sequence.group, row.token)

    def _take_records(self, row, offered):
        slot = self.slots[row.slot]
        loops = slot.sequence.group.max_passes
        if row.depth == 0:
            slot.page_table[row.position :] = [offered[:loops] if self.copies else offered * loops]
            return loops if self.copies else 1
        if self.copies:
            return 0
        slot.page_table[row.position][row.depth :] = offered * (loops - row.depth)
        return 1

    def _copy_skipped(self, row):
        if self.copies:
            own, *skipped = self.slots[row.slot].page_table[row.position][row.depth :]
            for record in skipped:
                self._write(record, self._read(own))

    def _advance(self, window, width):
        """Returns the rows that stay or end, each with its token if that is final."""
        kept, follower = [], []
        for place, row in enumerate(window):
            slot = self.slots[row.slot]
            group, token = slot.sequence.group, draw(slot.sequence, row.state)
            count = row.position + 2 - len(group.prompt)
            if not row.exited and row.state % 5 < 3 and count <= len(slot.truth):
                token = slot.truth[count - 1]
            kept.append((row, token if row.exited and all(final is not None for _, final in kept) else None))
            if place + 1 == len(window) or window[place + 1].token != token:
                follower = (
                    []
                    if ends(group, token, count)
                    else [Row(row.slot, row.position + 1, 0, embed(group, token), token)]
                )
                break
        window[:] = ([row for row, token in kept if token is None] + follower)[:width]
        return kept

    def _write(self, record, value):
        generation = self.scheduler.kv.pool.ids.generations[record]
        self.page_owners |= dict.fromkeys(self.record_pages.get(record, ()), (record, generation))
        assert self.memory.get(record, (0,))[0] != generation, f"record {record} is written twice"
        self.memory[record] = generation, value

    def _read(self, record, distance=0):
        (generation, value), capacity = self.memory.get(record, (None, None)), self.scheduler.capacity
        assert generation == self.scheduler.kv.pool.ids.generations[record], f"{record} is read before it is written"
        pages = self.record_pages.get(record, [])[: None if distance < capacity.sliding_window else capacity.full_pages]
        assert all(self.page_owners[page] == (record, generation) for page in pages), f"{record} has lost a page"
        return value
