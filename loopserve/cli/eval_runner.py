"""Runs a sweep's queries with progress and a clock, and keeps each finished one in the journal."""

import json
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import fields, replace
from typing import TYPE_CHECKING, Any

from loopserve.cli.batch import progress
from loopserve.cli.eval_migration import still_holds
from loopserve.cli.interrupts import Interrupt
from loopserve.cli.job import run_prompts
from loopserve.cli.journal import FinishedRow, Journal
from loopserve.cli.terminal import InputError, Terminal, count
from loopserve.evaluation.generation import run_queries
from loopserve.evaluation.samples import Query, Sample, digest
from loopserve.evaluation.sweep import Measured
from loopserve.outputs import RequestOutput
from loopserve.params import SamplingParams

if TYPE_CHECKING:
    from loopserve.engine.protocol import EngineProtocol

_DEFAULTS = SamplingParams()


class JournalledRunner:
    """Queries are numbered through the whole sweep, which always makes the same ones in the same order."""

    def __init__(self, engine: "EngineProtocol", journal: Journal | None, interrupt: Interrupt) -> None:
        self._engine, self._journal, self._interrupt = engine, journal, interrupt
        self._earlier = {row.row: row.lines[0] for row in journal.rows()} if journal else {}
        self._is_first_format = journal is not None and journal.is_first_format
        self._terminal = Terminal(stderr=True)
        self._next = 0
        self.first_error: str | None = None
        if self._earlier:
            self._terminal.line(f"Resuming: the journal has {count(len(self._earlier), 'finished prompt')}")

    def __call__(self, queries: Sequence[Query], title: str) -> Measured:
        """Raises `KeyboardInterrupt` once a signal has come."""
        first, self._next = self._next, self._next + len(queries)
        parts: dict[int, Measured] = {}
        for at, query in enumerate(queries):
            if (line := self._earlier.pop(first + at, None)) is not None:
                stored, samples, tokens, seconds = json.loads(line)
                earlier = [Sample(*sample) for sample in samples]
                if stored != _digest(query) and not self._is_first_format:
                    raise InputError(f"cannot resume: the prompts of {title} have changed. Leave out --resume")
                if stored == _digest(query) or still_holds(query, at, stored, earlier):
                    parts[at] = Measured([earlier], tokens, seconds)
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

        def launch(prompts: list[Any], params: list[SamplingParams]) -> Iterator[tuple[int, RequestOutput]]:
            return run_prompts(self._engine, prompts, params, self._interrupt)

        self._start_fresh(queries[todo[0]])
        with (
            progress(self._terminal, len(todo), self._terminal.console.is_interactive, title) as advance,
            closing(run_queries([queries[at] for at in todo], launch)) as outputs,
        ):
            tokens, since = 0, time.perf_counter()
            for index, output, is_result in outputs:
                tokens += sum(len(output.outputs[changed].new_token_ids) for changed in output.changed)
                if is_result:
                    at, now = todo[index], time.perf_counter()
                    samples = [Sample.of(sample, queries[at]) for sample in output.outputs]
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
    """Of what a task's file or data can change. Defaults are left out, so a new setting changes nothing."""
    values = ((field.name, getattr(query.params, field.name)) for field in fields(SamplingParams))
    settings = {name: value for name, value in values if value != getattr(_DEFAULTS, name)}
    return digest([query.prompt, settings, query.ending.stops])
