"""A device made of hashes, for running the scheduler without tensors.

A record holds a hash of the state that wrote it, and a state hashes every record that it attends to, and its kind of
attention. So reading any wrong record changes the tokens, and `alone` says what they should be.

With a sliding window, each page also holds the name of the record that wrote it, which every read checks.
"""

from collections import deque
from dataclasses import dataclass

import numpy as np

from loopserve.engine.episodes import open_turn
from loopserve.planning.plan import FINAL, NO_RECORDS, SAMPLE, SCORE, DecodeReport, Drafting, SequenceGroup
from loopserve.planning.shapes import Capacity
from loopserve.sampling_params import SamplingParams
from loopserve.scheduler.invariants import check_accounts
from loopserve.scheduler.prompt_scores import joined
from loopserve.scheduler.scheduler import Scheduler
from loopserve.scheduler.sequence import Sequence
from loopserve.scheduler.speculation import PLAIN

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


@dataclass(eq=False)
class Row:
    slot: int
    position: int
    depth: int
    state: int
    token: int = -1
    exited: bool = False
    is_prompt: bool = False
    draft: int = -1


@dataclass
class Slot:
    sequence: Sequence
    page_table: list  # [position][loop]
    window: list  # empty until the prompt has given a token, and after the last token
    truth: list  # the tokens that it will give, so that some drafts can be right
    cached: int
    drafting: Drafting = PLAIN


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

    def drain(self):
        while self.reports:
            self._collect()

    def finish(self):
        for _ in range(20_000):
            if not self.busy:
                return
            self.step()
        raise AssertionError("no end in sight")

    def _collect(self):
        report, logit_rows = self.reports.popleft()
        plan = self.scheduler.update(report)
        for row, token, loops, position in logit_rows:
            if token is None:
                start, table = plan.new_scores[int(plan.prefill.slot[row - plan.decode_rows])]
                table["token"][position + 1 - start] = position + 1
            if token is None or (running := plan.owner(row)) is None:
                continue
            own = running.sequence
            if own.scores_prompt:
                self.scored[own] = set(joined(running.prompt_scores)["token"].tolist())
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
            self.slots[running.slot] = Slot(
                own, running.page_table.tolist(), resumed, alone(own)[0], running.cached_tokens
            )
        for slot, *drafting in plan.drafting.tolist():
            self.slots[slot].drafting = Drafting(*drafting)
        given = self._give_out_rows(plan)
        decoding = [row for row in given if not row.exited]
        report = DecodeReport(*np.zeros((len(DecodeReport._fields), plan.decode_rows), np.int32))
        for index, (row, offered) in enumerate(zip(given, plan.new_records.tolist(), strict=False)):
            report.slot[index], report.position[index] = row.slot, row.position
            report.loops[index] = -row.depth if row.exited else row.depth + 1
            report.used[index] = 0 if row.exited else self._take_records(row, offered)
        prefill = [
            type(plan.prefill)(*fields) for fields in zip(*(part.tolist() for part in plan.prefill), strict=True)
        ]
        assert len(prefill) <= self.scheduler.capacity.prefill_rows
        assert len({row.hidden_row for row in prefill}) == len(prefill)
        self.prefill_rows = [
            Row(row.slot, row.position, row.depth, self._start(row), is_prompt=bool(row.prompt)) for row in prefill
        ]
        self.hidden |= {command.hidden_row: row for command, row in zip(prefill, self.prefill_rows, strict=True)}
        rows = decoding + self.prefill_rows
        for row in rows:
            if row.position >= self.slots[row.slot].cached:
                self._write(self.slots[row.slot].page_table[row.position][row.depth], row.state)
        for row in rows:
            page_table = self.slots[row.slot].page_table[: row.position + 1]
            values = [self._read(records[row.depth], row.position - at) for at, records in enumerate(page_table)]
            row.state = attend(values, row.is_prompt)

        for row in decoding:
            row.exited = exits_now(self.slots[row.slot].sequence.group, row.state, row.depth)
            if row.exited:
                self._copy_skipped(row)
            row.depth += 1
        logit_rows = []
        for slot in dict.fromkeys(row.slot for row in given):
            finals, rejects_from = self._accept(self.slots[slot], [row for row in given if row.slot == slot])
            report.rejects_from[[row.slot for row in given].index(slot)] = rejects_from
            for row in finals:
                report.outcome[given.index(row)] = FINAL
                logit_rows.append((given.index(row), row.draft, row.depth, row.position))
        for index, (row, command) in enumerate(zip(self.prefill_rows, prefill, strict=True), plan.decode_rows):
            if row.depth + 1 == command.loops:
                self._copy_skipped(row)
                if command.task == SAMPLE:
                    slot = self.slots[row.slot]
                    logit_rows.append((index, token := draw(slot.sequence, row.state), row.depth + 1, row.position))
                    self._start_positions(slot, row, token)
                elif command.task == SCORE:
                    logit_rows.append((index, None, row.depth + 1, row.position))
        return report, logit_rows

    def _give_out_rows(self, plan):
        needed, optional = [], []
        for slot in map(self.slots.get, plan.decode_slots.tolist()):
            del slot.window[1 if plan.drops_drafts else len(slot.window) :]
            draft_pass, looping = slot.drafting.draft_pass, [row for row in slot.window if not row.exited]
            shallow, parked = (
                [row for row in looping if row.depth < draft_pass],
                [row for row in looping if row.depth == draft_pass],
            )
            drafting = [row for row in shallow if row.depth == shallow[0].depth]
            is_held = parked and shallow and shallow[0].position - parked[0].position < slot.drafting.block
            waits = False
            for row in slot.window:
                runs = not row.exited and (
                    row in drafting or (row.depth >= draft_pass and not (is_held and row in parked))
                )
                waits |= not (runs or row.exited)
                if runs or not waits:
                    (optional if drafting and row.position > drafting[0].position else needed).append(row)
        order = plan.decode_slots.tolist()
        return sorted((needed + optional)[: plan.decode_rows], key=lambda row: (order.index(row.slot), row.position))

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

    def _accept(self, slot, given):
        """Returns the rows that give their token, and the first position that loses its records, or 0."""
        ran, finals = [row for row in slot.window if row.depth], []
        for place, row in enumerate(ran):
            counts = row.exited or row.depth >= slot.drafting.draft_pass
            if row in given and (row.exited or slot.drafting.predicts):
                is_lucky = not row.exited and row.state % 5 < 3
                row.draft = self._true_token(slot, row.position + 1) if is_lucky else draw(slot.sequence, row.state)
                finals += [row] * (row.exited and len(finals) == place)
                if counts and ran[place + 1 :] and ran[place + 1].token != row.draft:
                    break
        slot.window[:] = ran[len(finals) : place + 1]
        if counts and row.draft >= 0:
            self._start_positions(slot, row, row.draft)
        return finals, (row.position + 1) * (place + 1 < len(ran))

    def _start_positions(self, slot, last, token):
        """Most copied tokens are right."""
        group, room = slot.sequence.group, self.scheduler.capacity.draft_width - len(slot.window)
        for position in range(last.position + 1, last.position + 1 + min(room, 1 + slot.drafting.copies)):
            if ends(group, token, position + 1 - len(group.prompt)):
                return
            slot.window.append(Row(last.slot, position, 0, embed(group, token), token))
            token = self._true_token(slot, position + 1) if hash((last.state, position)) % 5 else 1

    def _true_token(self, slot, position):
        return slot.truth[min(position - len(slot.sequence.group.prompt), len(slot.truth) - 1)]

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
