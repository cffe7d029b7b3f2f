"""The settings that a sweep has finished. Its journal keeps them, so that a later run can leave them out."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from loopserve.batch.journal import FinishedRow, Journal
from loopserve.errors import InputError
from loopserve.evaluation.ranges import Loops
from loopserve.evaluation.settings import Setting
from loopserve.evaluation.workloads import Record

# Queries have the rows from 0 on. A result's queries stay in the journal until its sweep is complete.
_OF_OPEN_SWEEP, _OF_COMPLETE_SWEEP = -1, -2


class Key(NamedTuple):
    task: str | None
    loops: Loops
    setting: Setting

    @classmethod
    def of(cls, summary: Record) -> Self:
        rule = (summary["exit_rule"], summary["exit_threshold"]) if summary["early_exit"] else (None, None)
        return cls(summary.get("task"), Loops.of(summary), Setting(summary["max_loops"], *rule))


class Result(NamedTuple):
    summary: Record
    answers: Sequence[Sequence[Any]]
    """At full depth, a digest of each sample's answer and whether it is right. Other settings are compared with it."""
    prompts: str
    """A digest, which the task's other settings must share."""
    queries: int
    first_error: str | None
    samples_end: Sequence[Any] | None = None
    """The size, digest and columns of the samples file after this setting was written to it."""
    sweep: str | None = None
    """A digest of the flags of the last sweep that was completed."""


class Results:
    """`sweep` is a digest of the flags that choose this run's settings."""

    def __init__(self, journal: Journal | None, sweep: str, extends: bool) -> None:
        self.journal, self._sweep = journal, sweep
        self.finished: dict[Key, Result] = {}
        self._settled: dict[Key, None] = {}
        self._bare: list[Record] = []  # summaries that were stored without the rest of a result
        self.is_complete = journal is not None and journal.is_complete
        """Whether there is nothing to run."""
        if journal is None or not journal.is_resumed:
            return
        for row in journal.rows():
            if row.row < 0:
                results = {Key.of(fields[0]): Result(*fields) for fields in map(json.loads, row.lines)}
                self.finished |= results
                self._settled |= dict.fromkeys(results if row.row == _OF_COMPLETE_SWEEP else ())
            elif journal.is_complete:
                self._bare += [summary for summary in map(json.loads, row.lines) if isinstance(summary, dict)]
        if extends:
            if journal.format == 1 or (journal.is_complete and not self.finished):
                raise InputError(
                    "cannot extend results that come from an earlier version, or from a run without --output. "
                    "Open them with --resume, and give the new settings another --output"
                )
            self.is_complete &= all(result.sweep == sweep for result in self.finished.values())

    @property
    def summaries(self) -> list[Record]:
        return self._bare or [result.summary for result in self.finished.values()]

    def places(self, planned: Sequence[Key]) -> dict[Key, int]:
        """The line of each setting in the results. Those of a complete sweep keep theirs."""
        others = self.finished.keys() - set(planned)
        order = dict.fromkeys([*self._settled, *(key for key in self.finished if key in others), *planned])
        return {key: place for place, key in enumerate(order)}

    def forget(self, keys: Sequence[Key]) -> None:
        """Lets these settings be graded again, if the journal still has their queries."""
        for key in keys:
            if key not in self._settled:
                self.finished.pop(key, None)

    def add(self, key: Key, result: Result) -> None:
        self.finished[key] = result
        if self.journal is not None:
            self.journal.add_summary(FinishedRow(_OF_OPEN_SWEEP, [json.dumps(result)], []))

    def finish(self, order: Sequence[Key], is_extensible: bool) -> None:
        if self.journal is not None:
            results = [self.finished[key]._replace(sweep=self._sweep) for key in order]
            lines = [json.dumps(result if is_extensible else result.summary) for result in results]
            self.journal.finish(FinishedRow(_OF_COMPLETE_SWEEP if is_extensible else 0, lines, []))
