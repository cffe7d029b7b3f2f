"""A device made of hashes, for running the scheduler without tensors.

A record holds a hash of the state that wrote it, and a state hashes every record that it attends to. So reading any
wrong record changes the tokens, and `alone` says what they should be.
"""

from collections import deque
from dataclasses import dataclass

import numpy as np

from loopserve.config import Capacity
from loopserve.params import SamplingParams
from loopserve.scheduling.invariants import check_accounts
from loopserve.scheduling.scheduler import Scheduler
from loopserve.scheduling.sequence import NO_RECORDS, Job, Sequence
from loopserve.tasks import DROPPED, GOES_ON, SAMPLE, SCORE

LOOPS = 4
VOCAB = 50


def sequence(prompt, max_tokens=4, max_loops=LOOPS, salt=None, key=0, scores=False):
    job = Job(
        prompt=np.array(prompt, np.int32),
        params=SamplingParams(),
        max_tokens=max_tokens,
        max_loops=max_loops,
        threshold=0.5,
        stop_tokens=frozenset({0}),
        trace=NO_RECORDS,
        cache_salt=salt,
    )
    return Sequence(job, key, wants_scores=scores)


def embed(job, token):
    return hash((int(token), job.max_loops, int(job.cache_salt or -2)))


def leaves(job, state, depth):
    return depth + 1 == job.max_loops or state % 3 == 0


def draw(own, state):
    return hash((state, own.noise_key)) % VOCAB


def ends(job, token, count):
    return token in job.stop_tokens or count == job.max_tokens


def alone(own):
    """The tokens and exits, from the definition: loop d reads each earlier position at min(d, its last loop)."""
    job, known, stored, tokens, exits = own.job, own.job.prompt.tolist(), [], [], []
    while True:
        state, position = embed(job, known[len(stored)]), len(stored)
        stored.append([])
        for depth in range(job.max_loops):
            stored[-1].append(state)
            state = hash(tuple(loops[min(depth, len(loops) - 1)] for loops in stored))
            if position >= len(job.prompt) and leaves(job, state, depth):
                break
        if position == len(known) - 1:
            tokens.append(draw(own, state))
            exits.append(depth + 1)
            known.append(tokens[-1])
            if ends(job, tokens[-1], len(tokens)):
                return tokens, exits


@dataclass
class Row:
    slot: int
    position: int
    depth: int
    state: int
    token: int = -1
    left: bool = False


@dataclass
class Slot:
    sequence: Sequence
    table: list  # [position][loop]
    wave: list  # empty until the prompt has given a token, and after the last token
    truth: list  # the tokens that it will give, so that some guesses can be right


class PaperEngine:
    """Ticks run when they are planned, and their results are read up to `run_ahead` ticks later."""

    def __init__(self, slots=4, records=400, chunk=16, copies=False, caching=True, run_ahead=3, wave=1):
        capacity = Capacity(
            slots=slots, positions=64, loops=LOOPS, script_rows=chunk, records=records, copies_kv=copies, wave=wave
        )
        self.scheduler, self.run_ahead, self.copies = Scheduler(capacity, caching), run_ahead, copies
        self.memory, self.slots, self.scripted, self.reports = {}, {}, [], deque()
        self.finished, self.scored, self.homes = [], {}, {}

    @property
    def busy(self):
        return bool(self.scheduler.running or self.scheduler.waiting or self.reports)

    def step(self):
        while len(self.reports) < self.run_ahead and (plan := self.scheduler.plan()):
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
        by_row, picks = self.reports.popleft()
        plan = self.scheduler.settle(*(np.array(column, np.int32) for column in by_row))
        for row, token, loops, position in picks:
            if (tenancy := plan.tenancy(row)) is None:
                continue
            own = tenancy.sequence
            if token is None:
                self.scored.setdefault(own, set()).add(position + 1)
                continue
            own.transcript.token_ids.append(token)
            own.transcript.exit_depths.append(loops)
            if ends(own.job, token, own.generated):
                self.scheduler.remove(own)
                self.finished.append(own)

    def _tick(self, plan):
        for tenancy in plan.admitted:
            own, last = tenancy.sequence, len(tenancy.tokens) - 1
            resumed = [Row(tenancy.slot, last, 0, embed(own.job, tenancy.tokens[-1]))] if own.generated else []
            self.slots[tenancy.slot] = Slot(own, tenancy.table.tolist(), resumed, alone(own)[0])
        waves = [self.slots[slot].wave for slot in plan.live[: plan.fronts].tolist()]
        for wave in waves:
            del wave[plan.width :]
        present = [wave[place] if place < len(wave) else None for place in range(plan.width) for wave in waves]
        live = [row if row and not row.left else None for row in present]
        loops = [0 if not row else -row.depth if row.left else row.depth + 1 for row in present]
        used = [self._enter(row, grant) if row else 0 for row, grant in zip(live, plan.grants.tolist(), strict=True)]
        script = [type(plan.script)(*fields) for fields in zip(*(part.tolist() for part in plan.script), strict=True)]
        assert len(script) <= self.scheduler.capacity.script_rows
        assert len({row.home for row in script}) == len(script)
        self.scripted = [Row(row.slot, row.position, row.depth, self._start(row)) for row in script]
        self.homes |= {command.home: row for command, row in zip(script, self.scripted, strict=True)}
        rows = [row for row in live + self.scripted if row]
        for row in rows:
            self._write(self.slots[row.slot].table[row.position][row.depth], row.state)
        for row in rows:
            table = self.slots[row.slot].table[: row.position + 1]
            row.state = hash(tuple(self._read(records[row.depth]) for records in table))

        for row in filter(None, live):
            row.left = leaves(self.slots[row.slot].sequence.job, row.state, row.depth)
            if row.left:
                self._leave(row)
            row.depth += 1
        fates, picks = [DROPPED] * len(live), []
        for index, wave in enumerate(waves):
            for place, (row, token) in enumerate(self._advance(wave, plan.width)):
                fates[index + place * len(waves)] = GOES_ON if token is None else row.depth
                if token is not None:
                    picks.append((index + place * len(waves), token, row.depth, row.position))
        for index, (row, command) in enumerate(zip(self.scripted, script, strict=True), len(live)):
            if row.depth + 1 == command.loops:
                self._leave(row)
                if command.task == SAMPLE:
                    row.left, wave = True, self.slots[row.slot].wave
                    wave.append(row)
                    picks.append((index, self._advance(wave, 1)[0][1], row.depth + 1, row.position))
                elif command.task == SCORE:
                    picks.append((index, None, row.depth + 1, row.position))
        return (used, loops, fates), sorted(picks, key=lambda pick: pick[0])

    def _start(self, row):
        return self.homes[row.home].state if row.depth else embed(self.slots[row.slot].sequence.job, row.token)

    def _enter(self, row, grant):
        slot = self.slots[row.slot]
        loops = slot.sequence.job.max_loops
        if row.depth == 0:
            slot.table[row.position :] = [grant[:loops] if self.copies else grant * loops]
            return loops if self.copies else 1
        if self.copies:
            return 0
        slot.table[row.position][row.depth :] = grant * (loops - row.depth)
        return 1

    def _leave(self, row):
        if self.copies:
            own, *skipped = self.slots[row.slot].table[row.position][row.depth :]
            for record in skipped:
                self._write(record, self._read(own))

    def _advance(self, wave, width):
        """Returns the rows that stay or end, each with its token if that is final."""
        kept, follower = [], []
        for place, row in enumerate(wave):
            slot = self.slots[row.slot]
            job, token = slot.sequence.job, draw(slot.sequence, row.state)
            count = row.position + 2 - len(job.prompt)
            if not row.left and row.state % 5 < 3 and count <= len(slot.truth):
                token = slot.truth[count - 1]
            kept.append((row, token if row.left and all(final is not None for _, final in kept) else None))
            if place + 1 == len(wave) or wave[place + 1].token != token:
                follower = (
                    [] if ends(job, token, count) else [Row(row.slot, row.position + 1, 0, embed(job, token), token)]
                )
                break
        wave[:] = ([row for row, token in kept if token is None] + follower)[:width]
        return kept

    def _write(self, record, value):
        life = self.scheduler.pool.lives[record]
        assert self.memory.get(record, (0,))[0] != life, f"record {record} is written twice"
        self.memory[record] = life, value

    def _read(self, record):
        life, value = self.memory.get(record, (None, None))
        assert life == self.scheduler.pool.lives[record], f"record {record} is read before it is written"
        return value
