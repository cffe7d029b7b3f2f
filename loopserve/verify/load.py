"""Puts an engine under load, and notes what happened."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from random import Random
from typing import NamedTuple

from loopserve.engine import Engine
from loopserve.outputs import EngineStats, RequestOutput
from loopserve.verify.cases import SHORT, Case

MAX_CANCEL_STEPS = 24
UPDATE_STEPS = 13  # counted in steps that give output, so that rebuilds cannot keep a request from ending


class Submission(NamedTuple):
    """A case with the cache salt that it is submitted with."""

    case: Case
    salt: str | None
    cancelled: Case | None = None
    """A case that runs first under the same request id, and is cancelled after `cancel_steps`."""
    cancel_steps: int = 0


class Work(NamedTuple):
    """The growth of the engine's counters."""

    ticks: int
    graph_replays: int
    eager_ticks: int
    prefix_hit_tokens: int
    preemptions: int
    guesses_made: int
    guesses_accepted: int
    rows_per_depth: tuple[int, ...]

    @classmethod
    def between(cls, before: EngineStats, after: EngineStats) -> "Work":
        counts = {name: getattr(after, name) - getattr(before, name) for name in cls._fields[:-1]}
        rows = tuple(now - then for then, now in zip(before.rows_per_depth, after.rows_per_depth, strict=True))
        return cls(**counts, rows_per_depth=rows)


@dataclass
class Observed:
    work: Work
    outputs: list[tuple[Case, RequestOutput]] = field(default_factory=list)
    """In order of submission, cancelled requests included."""
    most_running: int = 0
    ran_ahead: bool = False
    stalled: bool = False


def submissions(
    cases: Sequence[Case], concurrency: int, random: Random, *, shares: bool, cancels: bool, grows: bool
) -> list[Submission]:
    """A wave of short requests that fills the batch, then at least as many again, with every case among them.

    With `grows`, the wave has only the longest outputs. Together they outgrow the pool, which forces a preemption.
    """
    fill = [case for case in cases if len(case.prompt) <= SHORT and not case.stops_early] or cases
    if grows:
        longest = max(case.params.max_tokens or 0 for case in fill)
        fill = [case for case in fill if case.params.max_tokens == longest and not case.completion]
    wave = [fill[index % len(fill)] for index in range(concurrency)]
    rest = [*cases, *random.choices(fill, k=max(0, concurrency - len(cases)))]
    random.shuffle(rest)
    made = [Submission(case, None if shares else str(index)) for index, case in enumerate(wave + rest)]
    if cancels:
        made[::2] = [
            item._replace(cancelled=random.choice(cases), cancel_steps=random.randrange(MAX_CANCEL_STEPS))
            for item in made[::2]
        ]
    return made


def warm(engine: Engine, batch: Sequence[Submission]) -> None:
    """Put the prompts in the prefix cache. They go in backwards, so that a full pool evicts the first ones last."""
    for index, case in enumerate(reversed(dict.fromkeys(item.case for item in batch))):
        engine.add_request(str(index), case.prompt, replace(case.params, n=1, max_tokens=1))
    while engine.has_unfinished_requests():
        engine.step()


def run_first_turns(engine: Engine, batch: Sequence[Submission]) -> None:
    """Run the first turns of episodes, to put their outputs in the prefix cache."""
    firsts = [case for case in dict.fromkeys(item.case for item in batch) if case.depths is None]
    list(engine.generate([case.request() for case in firsts], [case.params for case in firsts]))


class ClosedLoop:
    """Keeps `concurrency` requests in the engine: one that ends is replaced at once."""

    def __init__(self, engine: Engine, batch: Sequence[Submission], concurrency: int, updates: bool) -> None:
        self._engine, self._concurrency, self._waiting = engine, concurrency, deque(enumerate(batch))
        self._active: dict[str, tuple[Submission, int]] = {}  # with the step at which each was submitted
        self._ended: list[tuple[int, Case, RequestOutput]] = []
        self._step, self._updates, self._steps_with_output = 0, updates, 0

    def run(self) -> Observed:
        engine, before = self._engine, self._engine.stats()
        most_running, ran_ahead, stalled = 0, False, False
        while (self._waiting or self._active) and not stalled:
            self._top_up()
            self._cancel_due()
            ticks, queued = engine.stats().ticks, bool(engine.scheduler.in_flight)
            for output in (outputs := engine.step()):
                if output.finished:
                    self._end(output)
            self._step += 1
            stats = engine.stats()
            most_running = max(most_running, stats.slots_used)
            ran_ahead |= bool(engine.scheduler.in_flight)
            stalled = stats.ticks == ticks and not queued and not outputs and bool(self._active)
            if outputs and self._updates:
                self._update_if_due()
        for label in self._active:
            engine.abort_request(label)
        engine.drain()
        ended = [(case, output) for _, case, output in sorted(self._ended, key=lambda entry: entry[0])]
        return Observed(Work.between(before, engine.stats()), ended, most_running, ran_ahead, stalled)

    def _top_up(self) -> None:
        while self._waiting and len(self._active) < self._concurrency:
            index, item = self._waiting.popleft()
            self._submit(str(index), item)

    def _submit(self, label: str, item: Submission) -> None:
        case = item.cancelled or item.case
        self._engine.add_request(label, case.request(item.salt), case.params)
        self._active[label] = item, self._step

    def _cancel_due(self) -> None:
        for label, (item, since) in list(self._active.items()):
            if item.cancelled and self._step - since >= item.cancel_steps:
                output = self._engine.abort_request(label)
                assert output is not None
                self._end(output)

    def _update_if_due(self) -> None:
        self._steps_with_output += 1
        if self._steps_with_output % UPDATE_STEPS == 1:
            self._engine.update_weights(self._engine.worker.unchanged_weights())

    def _end(self, output: RequestOutput) -> None:
        item, _ = self._active.pop(output.request_id)
        self._ended.append((int(output.request_id), item.cancelled or item.case, output))
        if item.cancelled:
            self._submit(output.request_id, item._replace(cancelled=None))
