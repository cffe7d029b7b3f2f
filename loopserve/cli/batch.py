"""Runs prompts into a results file, with progress on standard error."""

import gc
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import typer
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from loopserve.cli.interrupts import INTERRUPTED, deferred_interrupt
from loopserve.cli.job import Job, Task
from loopserve.cli.journal import FinishedRow, Journal
from loopserve.cli.prompt_rows import PromptEntry
from loopserve.cli.result_file import ResultWriter, is_standard_output, open_results
from loopserve.cli.result_formats import Csv, JsonLines, ResultFormat
from loopserve.cli.tally import Tally
from loopserve.cli.terminal import Terminal, count, visible
from loopserve.cli.text_files import STANDARD_STREAM
from loopserve.outputs import RequestOutput

if TYPE_CHECKING:
    from loopserve.engine.protocol import EngineProtocol

_LOG_EVERY_SECONDS = 10.0


def is_csv(path: Path) -> bool:
    return path.suffix.lower() == ".csv"


def run_batch(
    engine: "EngineProtocol",
    job: Job,
    tasks: Sequence[Task],
    skipped: Mapping[int, PromptEntry],
    path: Path,
    journal: Journal | None,
) -> None:
    terminal, tally = Terminal(stderr=True), Tally(engine, job.params)
    form: ResultFormat = Csv(tasks) if is_csv(path) else JsonLines()
    # Results that are printed to the same terminal would garble a progress bar.
    draw_bar = terminal.console.is_interactive and not (is_standard_output(path) and Terminal().console.is_terminal)
    with frozen_heap(), deferred_interrupt() as interrupt:
        if journal is not None:
            journal.start()
        with open_results(path, form.header, interrupt) as results:
            for index, entry in skipped.items():
                results.add(index, form.skipped(index, entry))
            done = set(skipped)
            for earlier in journal.rows() if journal else ():
                if earlier.row not in done:
                    done.add(earlier.row)
                    results.add(earlier.row, earlier.lines)
                    tally.add_errors(earlier.errors)
            todo = [task for task in tasks if task.index not in done]
            if len(todo) < len(tasks):
                terminal.line(f"Resuming: {len(tasks) - len(todo):,} of {count(len(tasks), 'prompt')} are done")
            begun: dict[int, RequestOutput] = {}
            try:
                with (
                    suppress(KeyboardInterrupt),  # a second Ctrl-C cuts a step short, and finished results are kept
                    progress(terminal, len(todo), draw_bar) as advance,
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
        terminal.line(f"Interrupted: kept {results.written:,} of {count(total, 'result')} in {place}")
        raise typer.Exit(INTERRUPTED)
    left_out = f", and skipped {count(len(skipped), 'bad row')}" if skipped else ""
    for line in (f"Wrote {count(results.written, 'result')} to {place}{left_out}", *tally.lines()):
        terminal.line(line)
    tally.raise_errors()


def _keep(index: int, lines: list[str], output: RequestOutput, results: ResultWriter, journal: Journal | None) -> None:
    """The journal comes first, so that it has every prompt that the results file has."""
    if journal is not None:
        errors = [str(sample.stop_reason) for sample in output.outputs if sample.finish_reason == "error"]
        journal.add(FinishedRow(index, lines, errors))
    results.add(index, lines)


@contextmanager
def frozen_heap() -> Iterator[None]:
    """Hides existing objects from the garbage collector, since a pass over PyTorch's would leave the GPU idle."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


@contextmanager
def progress(terminal: Terminal, total: int, draw_bar: bool, title: str = "") -> Iterator[Callable[[], None]]:
    """Gives the function to call for each finished prompt. A log gets a line now and then instead of a bar."""
    if draw_bar:
        text = TextColumn("{task.description}", markup=False)
        columns = (text, BarColumn(), MofNCompleteColumn(), "prompts,", TimeRemainingColumn(), "left")
        with Progress(
            *columns, console=terminal.console, redirect_stdout=False, refresh_per_second=4, transient=bool(title)
        ) as bar:
            task = bar.add_task(visible(title), total=total)
            yield lambda: bar.advance(task)
        return
    done, logged = 0, time.monotonic()

    def advance() -> None:
        nonlocal done, logged
        done += 1
        if time.monotonic() - logged >= _LOG_EVERY_SECONDS:
            logged = time.monotonic()
            terminal.line(f"{title + ': ' if title else ''}{done:,}/{total:,} prompts")

    yield advance
