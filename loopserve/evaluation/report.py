"""Runs a sweep into its table, its results files and its plot."""

import json
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from loopserve.batch.interrupts import Interrupt
from loopserve.batch.journal import FinishedRow, Journal
from loopserve.batch.messages import Progress, count, note
from loopserve.batch.result_file import check_output, is_csv, is_standard_output, open_results, set_aside, writing
from loopserve.batch.result_formats import Records
from loopserve.batch.runner import failure, long_run
from loopserve.errors import InputError
from loopserve.evaluation.math_grader import MAX_SECONDS
from loopserve.evaluation.plot import check_plot, draw, is_share
from loopserve.evaluation.runner import JournalledRunner
from loopserve.evaluation.settings import Setting
from loopserve.evaluation.sweep import sweep
from loopserve.evaluation.workloads import Record, Workload

if TYPE_CHECKING:
    from loopserve.engine.protocol import EngineProtocol


@dataclass(frozen=True)
class Report:
    """Where a sweep's results go."""

    output: Path | None
    samples: Path | None
    plot: Path | None
    title: str
    show: Callable[[Sequence[Record]], None]
    """Takes the summaries of the settings that have finished."""

    def check(self, source: Path | None) -> None:
        seen: dict[object, str] = {}
        if self.plot is not None:
            check_plot(self.plot)
        for flag, path in (("--output", self.output), ("--samples", self.samples), ("--plot", self.plot)):
            if path is not None:
                check_output(path, source, flag)
                place = "-" if is_standard_output(path) else path.resolve()
                if seen.setdefault(place, flag) != flag and not path.is_char_device():
                    raise InputError(f"{seen[place]} and {flag} are both {path}. Choose another name")

    def run(
        self,
        engine: "EngineProtocol",
        workloads: Sequence[Workload],
        settings: Sequence[Setting],
        journal: Journal | None,
        progress: Progress,
    ) -> None:
        """After Ctrl-C or SIGTERM it shows the settings that have finished, and raises `KeyboardInterrupt`."""
        done: dict[int, Record] = {}
        total = len(workloads) * len(settings)
        with long_run(journal) as interrupt:
            runner = JournalledRunner(engine, journal, interrupt, progress)
            with ExitStack() as stack:
                output, samples = (_RecordFile(path, stack, interrupt) for path in (self.output, self.samples))
                stack.enter_context(suppress(KeyboardInterrupt))
                for number, workload in enumerate(workloads):
                    for setting, summary, records in sweep(engine, workload, settings, runner):
                        place = number * len(settings) + settings.index(setting)
                        samples.add(len(done), records)
                        done[place] = summary
                        output.add(place, [summary])
                        name = " ".join(filter(None, (summary.get("task"), summary["setting"])))
                        note(f"[{len(done)}/{total}] {name}: {format_value(summary, summary['value'])}")
            summaries = [done[place] for place in sorted(done)]
            if journal is not None and len(done) == total:
                journal.finish(FinishedRow(0, [json.dumps(summary) for summary in summaries], []))
        if len(done) < total:
            self.show(summaries)
            hint = "Give --output to make a run resumable" if journal is None else "To go on, add --resume"
            note(f"Interrupted after {len(done)} of {count(total, 'setting')}. {hint}")
            raise KeyboardInterrupt
        self._conclude(summaries, [self.output, self.samples])
        if failed := sum(summary["errors"] for summary in summaries):
            raise failure(failed, runner.first_error)

    def repeat(self, journal: Journal) -> None:
        """Shows a complete run again, from the summaries that its journal has kept."""
        if self.samples is not None and not self.samples.is_file():
            raise InputError(f"the run is complete, so --resume cannot write {self.samples}. Leave it out to run again")
        note(f"{self.output or self.samples} is complete: there is nothing to resume")
        if summaries := [json.loads(line) for row in journal.rows() for line in row.lines]:
            if "truncated_contexts" not in summaries[0]:
                note("An earlier version graded it, in another way. Leave out --resume to run it again.")
            self._conclude(summaries, [self.output or self.samples])  # any other file may be another run's

    def _conclude(self, summaries: Sequence[Record], files: Sequence[Path | None]) -> None:
        self.show(summaries)
        if any(summary["early_exit"] and not summary["decided_tokens"] for summary in summaries):
            note("An answer's first token comes from its prompt, which runs every loop. No exit rule can change those.")
        if any(summary["truncated"] and "grading_timeouts" in summary for summary in summaries):
            note("Answers that were cut off by --max-tokens or by the context count as wrong.")
        if timeouts := sum(summary.get("grading_timeouts", 0) for summary in summaries):
            note(f"{count(timeouts, 'answer')} took over {MAX_SECONDS:g} seconds to grade, and counted as wrong.")
        if self.plot is not None:
            figure = draw(summaries, self.title)
            set_aside(self.plot)
            with writing(self.plot):
                figure.savefig(self.plot)
        if paths := [str(path) for path in (*files, self.plot) if path and path.is_file()]:
            note(f"Results are in {', '.join(paths)}")


class _RecordFile:
    """Sets an existing file aside. The first records decide the columns of a CSV file."""

    def __init__(self, path: Path | None, stack: ExitStack, interrupt: Interrupt) -> None:
        self._writer = None if path is None else stack.enter_context(open_results(path, "", interrupt))
        self._is_csv = path is not None and is_csv(path)
        self._form: Records | None = None

    def add(self, place: int, records: Sequence[Record]) -> None:
        if self._writer is None:
            return
        if self._form is None:
            self._form = Records(list({name: None for each in records for name in each}) if self._is_csv else None)
            self._writer.write(self._form.header)
        self._writer.add(place, [self._form.line(record) for record in records])


def format_value(summary: Record, value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.1%}" if is_share(summary) else f"{value:,.3f}" if abs(value) < 1e6 else f"{value:.3e}"
