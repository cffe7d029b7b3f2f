"""Runs a sweep's queries with progress and a clock, and keeps each finished one in the journal."""

import hashlib
import json
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING

from loopserve.cli.batch import progress
from loopserve.cli.interrupts import Interrupt
from loopserve.cli.job import run_prompts
from loopserve.cli.journal import FinishedRow, Journal
from loopserve.cli.terminal import InputError, Terminal, count
from loopserve.evaluation.samples import Query, Sample, is_scored
from loopserve.evaluation.sweep import Measured

if TYPE_CHECKING:
    from loopserve.engine.protocol import EngineProtocol


class JournalledRunner:
    """Queries are numbered through the whole sweep, which always makes the same ones in the same order."""

    def __init__(self, engine: "EngineProtocol", journal: Journal | None, interrupt: Interrupt) -> None:
        self._engine, self._journal, self._interrupt = engine, journal, interrupt
        self._earlier = {row.row: row.lines[0] for row in journal.rows()} if journal else {}
        self._terminal = Terminal(stderr=True)
        self._next = 0
        self.first_error: str | None = None
        if self._earlier:
            self._terminal.line(f"Resuming: {count(len(self._earlier), 'finished prompt')} will not run again")

    def __call__(self, queries: Sequence[Query], title: str) -> Measured:
        """Raises `KeyboardInterrupt` once a signal has come."""
        first, self._next = self._next, self._next + len(queries)
        parts: dict[int, Measured] = {}
        for at, query in enumerate(queries):
            if (line := self._earlier.pop(first + at, None)) is not None:
                digest, samples, tokens, seconds = json.loads(line)
                if digest != _digest(query):
                    raise InputError(f"cannot resume: the prompts of {title} have changed. Leave out --resume")
                parts[at] = Measured([[Sample(*sample) for sample in samples]], tokens, seconds)
        if todo := [at for at in range(len(queries)) if at not in parts]:
            self._run(queries, todo, first, title, parts)
        if len(parts) < len(queries):
            raise KeyboardInterrupt
        results = [parts[at].samples[0] for at in range(len(queries))]
        self.first_error = self.first_error or next((each.error for own in results for each in own if each.error), None)
        return Measured(results, sum(part.tokens for part in parts.values()), sum(p.seconds for p in parts.values()))

    def _run(
        self, queries: Sequence[Query], todo: Sequence[int], first: int, title: str, parts: dict[int, Measured]
    ) -> None:
        """A finished query carries all tokens and time since the one before, so a resumed run's speed stays true."""
        prompts, params = [queries[at].prompt for at in todo], [queries[at].params for at in todo]
        self._start_fresh(queries[todo[0]])
        with (
            progress(self._terminal, len(todo), self._terminal.console.is_interactive, title) as advance,
            closing(run_prompts(self._engine, prompts, params, self._interrupt)) as outputs,
        ):
            tokens, since = 0, time.perf_counter()
            for index, output in outputs:
                tokens += sum(sample.until.tokens - sample.since.tokens for sample in output.outputs)
                if output.finished:
                    at, now = todo[index], time.perf_counter()
                    samples = [Sample.of(sample, is_scored(queries[at])) for sample in output.outputs]
                    parts[at] = Measured([samples], tokens, now - since)
                    if self._journal is not None:
                        line = json.dumps([_digest(queries[at]), samples, tokens, now - since])
                        self._journal.add(FinishedRow(first + at, [line], []))
                    tokens, since = 0, now
                    advance()

    def _start_fresh(self, query: Query) -> None:
        """No setting pays for the first use of a code path, and none finds its prompts in the prefix cache."""
        warm_up = replace(query.params, n=1, max_tokens=2, min_tokens=0)
        for _ in run_prompts(self._engine, [{"prompt_token_ids": [0]}], warm_up, self._interrupt):
            pass
        self._engine.reset_prefix_cache()


def _digest(query: Query) -> str:
    """Of what a task's file or data can change."""
    params = query.params
    own = [query.prompt, params.stop, params.max_tokens, params.temperature, params.top_p, params.top_k, params.seed]
    return hashlib.sha256(json.dumps(own, default=str).encode()).hexdigest()[:16]
