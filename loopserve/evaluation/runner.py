"""Runs a sweep's queries with progress and a clock, and keeps each finished one in the journal."""

import json
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from loopserve.batch.interrupts import Interrupt
from loopserve.batch.journal import FinishedRow, Journal
from loopserve.batch.messages import Progress, count, note
from loopserve.batch.runner import run_prompts
from loopserve.evaluation.generation import run_queries
from loopserve.evaluation.identity import query_digest, still_holds
from loopserve.evaluation.ranges import Loops
from loopserve.evaluation.samples import Query, Sample

if TYPE_CHECKING:
    from loopserve.engine.protocol import EngineProtocol


class Measured(NamedTuple):
    """The result of one query."""

    samples: list[Sample]
    tokens: int
    seconds: float
    """The time that `tokens` took."""


class JournalledRunner:
    """Numbers the queries of the whole sweep for the journal. A sweep always makes the same ones in the same order."""

    def __init__(
        self, engine: "EngineProtocol", journal: Journal | None, interrupt: Interrupt, progress: Progress
    ) -> None:
        self._engine, self._journal, self._interrupt, self._progress = engine, journal, interrupt, progress
        self._earlier = {row.row: row.lines[0] for row in journal.rows() if row.row >= 0} if journal else {}
        self._is_first_format = journal is not None and journal.format == 1
        self._next = 0
        if self._earlier:
            note(f"Resuming: the journal has {count(len(self._earlier), 'finished prompt')}")

    def skip(self, queries: int) -> None:
        self._next += queries

    def check_interrupt(self) -> None:
        if self._interrupt:
            raise KeyboardInterrupt

    def __call__(self, queries: Sequence[Query], loops: Loops, title: str, runs: list[Measured]) -> list[list[Sample]]:
        """Adds each query's result to `runs`. Raises `KeyboardInterrupt` once a signal has come.

        A query runs again if the journal has another under its number, as it does after a change of the settings.
        """
        first, self._next = self._next, self._next + len(queries)
        parts: dict[int, Measured] = {}
        for at, query in enumerate(queries):
            if (line := self._earlier.pop(first + at, None)) is not None:
                stored, samples, tokens, seconds = json.loads(line)
                earlier = [Sample(*sample) for sample in samples]
                is_same = stored == query_digest(query, loops)
                if is_same or (self._is_first_format and still_holds(query, at, stored, earlier)):
                    parts[at] = Measured(earlier, tokens, seconds)
        if todo := [at for at in range(len(queries)) if at not in parts]:
            self._run(queries, loops, todo, first, title, parts)
        if len(parts) < len(queries):
            raise KeyboardInterrupt
        runs += [parts[at] for at in range(len(queries))]
        return [parts[at].samples for at in range(len(queries))]

    def _run(
        self,
        queries: Sequence[Query],
        loops: Loops,
        todo: Sequence[int],
        first: int,
        title: str,
        parts: dict[int, Measured],
    ) -> None:
        """Stores with each query the tokens and time since the last one finished, so a resumed run's speed is right."""
        launch = partial(run_prompts, self._engine, interrupt=self._interrupt)
        self._start_fresh(queries[todo[0]])
        with (
            self._progress(len(todo), title) as advance,
            closing(run_queries([queries[at] for at in todo], launch)) as outputs,
        ):
            tokens, since = 0, time.perf_counter()
            for index, output, is_result in outputs:
                tokens += sum(len(output.outputs[changed].new_token_ids) for changed in output.changed)
                if is_result:
                    at, now = todo[index], time.perf_counter()
                    samples = [Sample.of(sample, queries[at]) for sample in output.outputs]
                    parts[at] = Measured(samples, tokens, now - since)
                    if self._journal is not None:
                        line = json.dumps([query_digest(queries[at], loops), samples, tokens, now - since])
                        self._journal.add(FinishedRow(first + at, [line], []))
                    tokens, since = 0, now
                    advance()

    def _start_fresh(self, query: Query) -> None:
        """Warms the engine up and clears the prefix cache, so that all settings are timed alike."""
        warm_up = replace(query.params, n=1, max_tokens=2, min_tokens=0)
        for _ in run_prompts(self._engine, [{"prompt_token_ids": [0]}], warm_up, self._interrupt):
            pass
        self._engine.reset_prefix_cache()
