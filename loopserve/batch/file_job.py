"""Runs a job's tasks into a results file, and keeps each finished one in the journal."""

from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from loopserve.batch.job import Job, Task
from loopserve.batch.journal import FinishedRow, Journal
from loopserve.batch.messages import Progress, count, note
from loopserve.batch.prompt_rows import PromptEntry
from loopserve.batch.result_file import ResultWriter, is_csv, open_results
from loopserve.batch.result_formats import Csv, JsonLines
from loopserve.batch.runner import long_run, sample_errors
from loopserve.batch.tally import Tally
from loopserve.batch.text_files import STANDARD_STREAM
from loopserve.outputs import RequestOutput

if TYPE_CHECKING:
    from loopserve.engine.protocol import EngineProtocol


def run_to_file(
    engine: "EngineProtocol",
    job: Job,
    tasks: Sequence[Task],
    skipped: Mapping[int, PromptEntry],
    path: Path,
    journal: Journal | None,
    progress: Progress,
) -> Tally:
    """After Ctrl-C or SIGTERM it writes the samples that have finished, and raises `KeyboardInterrupt`."""
    tally = Tally(engine.num_loops)
    form = Csv(tasks) if is_csv(path) else JsonLines()
    with long_run(journal) as interrupt:
        with open_results(path, form.header, interrupt) as results:
            for index, entry in skipped.items():
                results.add(index, form.skipped(index, entry))
            done = set(skipped)
            for earlier in journal.rows() if journal else ():
                if earlier.row not in done:
                    done.add(earlier.row)
                    results.add(earlier.row, earlier.lines)
                    tally.errors += earlier.errors
            todo = [task for task in tasks if task.index not in done]
            if len(todo) < len(tasks):
                note(f"Resuming: {len(tasks) - len(todo):,} of {count(len(tasks), 'prompt')} are done")
            begun: dict[int, RequestOutput] = {}
            try:
                with (
                    suppress(KeyboardInterrupt),  # a second Ctrl-C cuts a step short, and finished results are kept
                    progress(len(todo), "") as advance,
                    closing(job.run(engine, todo, interrupt)) as new_outputs,
                ):
                    for at, output in new_outputs:
                        tally.add(output, todo[at].params)
                        begun[at] = output
                        if output.finished:
                            _keep(todo[at].index, form.lines(todo[at], begun.pop(at)), output, results, journal)
                            advance()
            finally:
                for at in sorted(begun):
                    results.add(todo[at].index, form.lines(todo[at], begun[at]))
        if journal is not None and not interrupt:
            journal.finish()
    place = "standard output" if path == STANDARD_STREAM else path
    if interrupt:
        total = sum(1 if task.openai and not is_csv(path) else task.params.n for task in tasks)
        total += sum(len(form.skipped(index, entry)) for index, entry in skipped.items())
        note(f"Interrupted: kept {results.written:,} of {count(total, 'result')} in {place}")
        raise KeyboardInterrupt
    left_out = f", and skipped {count(len(skipped), 'bad row')}" if skipped else ""
    note(f"Wrote {count(results.written, 'result')} to {place}{left_out}")
    return tally


def _keep(index: int, lines: list[str], output: RequestOutput, results: ResultWriter, journal: Journal | None) -> None:
    """Writes the journal first, so that it has every prompt that the results file has."""
    if journal is not None:
        journal.add(FinishedRow(index, lines, sample_errors(output)))
    results.add(index, lines)
