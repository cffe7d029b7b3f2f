"""Runs a sweep into its table, its results files and its plot."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from loopserve.batch.messages import Progress, count, note
from loopserve.batch.result_file import check_output, is_standard_output, set_aside, writing
from loopserve.batch.runner import failure, long_run
from loopserve.errors import InputError
from loopserve.evaluation.math_grader import MAX_SECONDS
from loopserve.evaluation.plot import check_plot, draw
from loopserve.evaluation.record_files import RecordFile, SampleFile
from loopserve.evaluation.results import Key, Results
from loopserve.evaluation.runner import JournalledRunner
from loopserve.evaluation.settings import Plan
from loopserve.evaluation.summaries import best_ranges, by_task, format_value, plain_model, range_label
from loopserve.evaluation.sweep import sweep
from loopserve.evaluation.workloads import Record, Workload

if TYPE_CHECKING:
    from loopserve.engine import Engine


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
        self, engine: "Engine", workloads: Sequence[Workload], plan: Plan, results: Results, progress: Progress
    ) -> None:
        """Runs what `results` lacks. After Ctrl-C or SIGTERM it shows what it has, and raises `KeyboardInterrupt`."""
        pairs = [(loops, setting) for loops, settings in plan.settings.items() for setting in settings]
        planned = [Key(workload.task, *pair) for workload in workloads for pair in pairs]
        places, done = results.places(planned), results.finished
        with long_run(results.journal) as interrupt:
            runner = JournalledRunner(engine, results.journal, interrupt, progress)
            with ExitStack() as stack:
                output, samples = RecordFile(self.output), SampleFile(self.samples, done)
                if self.samples is not None:
                    results.forget([key for key in planned if key not in samples.kept])
                    if missing := len(done.keys() - samples.kept):
                        note(f"{self.samples} will lack the samples of {count(missing, 'earlier setting')}.")
                if done:
                    note(f"Keeping {count(len(done), 'finished setting')}, with {len(places) - len(done):,} to run")
                output.open(stack, interrupt)
                for key, result in done.items():
                    output.add(places[key], [result.summary])
                samples.open(stack, interrupt)
                stack.enter_context(suppress(KeyboardInterrupt))
                for key, result, records in sweep(engine, workloads, plan, runner, done):
                    results.add(key, result._replace(samples_end=samples.append(records)))
                    output.add(places[key], [summary := result.summary])
                    label = range_label(summary) if len(plan.settings) > 1 else summary["setting"]
                    name = " ".join(filter(None, (key.task, label)))
                    note(f"[{len(done)}/{len(places)}] {name}: {format_value(summary, summary['value'])}")
            if len(done) == len(places):
                results.finish(list(places), is_extensible=self.output is not None)
        summaries = [done[key].summary for key in places if key in done]
        if len(done) < len(places):
            self.show(summaries)
            hint = "Give --output to make a run resumable" if results.journal is None else "To go on, add --resume"
            note(f"Interrupted after {len(done)} of {count(len(places), 'setting')}. {hint}")
            raise KeyboardInterrupt
        self._conclude(summaries, [self.output, self.samples])
        if failed := sum(summary["errors"] for summary in summaries):
            raise failure(failed, next(result.first_error for result in done.values() if result.first_error))

    def repeat(self, summaries: Sequence[Record]) -> None:
        """Shows a complete run again, from the summaries that its journal has kept."""
        if self.samples is not None and not self.samples.is_file():
            raise InputError(f"the run is complete, so --resume cannot write {self.samples}. Leave it out to run again")
        note(f"{self.output or self.samples} is complete: there is nothing to resume")
        if summaries:
            if "truncated_contexts" not in summaries[0]:
                note("An earlier version graded it, in another way. Leave out --resume to run it again.")
            self._conclude(summaries, [self.output or self.samples])  # any other file may be another run's

    def _conclude(self, summaries: Sequence[Record], files: Sequence[Path | None]) -> None:
        self.show(summaries)
        for task, of_task in by_task(summaries).items():
            if (plain := plain_model(of_task)) and (ranked := best_ranges(of_task)):
                values = [format_value(summary, summary["value"]) for summary in (ranked[0], plain)]
                name = f"The best range{f' on {task}' if task else ''} is {range_label(ranked[0])}"
                note(f"{name}, with {values[0]}. The plain model has {values[1]}.")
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
