"""Runs prompts into a results file, with progress on standard error."""

import gc
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import typer
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from loopserve.cli.interrupts import INTERRUPTED, deferred_interrupt
from loopserve.cli.job import Job
from loopserve.cli.result_file import open_results
from loopserve.cli.tally import Tally
from loopserve.cli.terminal import Terminal, count
from loopserve.cli.text_files import STANDARD_STREAM

if TYPE_CHECKING:
    from loopserve.engine.protocol import EngineProtocol

_LOG_EVERY_SECONDS = 10.0


def run_batch(engine: "EngineProtocol", job: Job, path: Path) -> None:
    terminal = Terminal(stderr=True)
    # Results that are printed to the same terminal would garble a progress bar.
    draw_bar = terminal.console.is_interactive and not (path == STANDARD_STREAM and Terminal().console.is_terminal)
    tally = Tally(engine, job.params)
    with (
        _frozen_heap(),
        deferred_interrupt() as interrupt,
        open_results(path, job.entries) as results,
        suppress(KeyboardInterrupt),  # a second Ctrl-C cuts a step short, and the finished results are still written
        _progress(terminal, len(job.entries), draw_bar) as advance,
        closing(job.run(engine, interrupt)) as new_outputs,
    ):
        for index, output in new_outputs:
            tally.add(output)
            results.add(index, output)
            if output.finished:
                advance()
    total = count(len(job.entries) * job.params.n, "result")
    place = "standard output" if path == STANDARD_STREAM else path
    if interrupt:
        terminal.line(f"Interrupted: kept {results.written:,} of {total} in {place}")
        raise typer.Exit(INTERRUPTED)
    for line in (f"Wrote {total} to {place}", *tally.lines()):
        terminal.line(line)
    tally.raise_errors()


@contextmanager
def _frozen_heap() -> Iterator[None]:
    """Hides existing objects from the garbage collector, since a pass over PyTorch's would leave the GPU idle."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


@contextmanager
def _progress(terminal: Terminal, total: int, draw_bar: bool) -> Iterator[Callable[[], None]]:
    """Gives the function to call for each finished prompt. A log gets a line now and then instead of a bar."""
    if draw_bar:
        columns = (BarColumn(), MofNCompleteColumn(), "prompts,", TimeRemainingColumn(), "left")
        with Progress(*columns, console=terminal.console, redirect_stdout=False, refresh_per_second=4) as bar:
            task = bar.add_task("", total=total)
            yield lambda: bar.advance(task)
        return
    done, logged = 0, time.monotonic()

    def advance() -> None:
        nonlocal done, logged
        done += 1
        if time.monotonic() - logged >= _LOG_EVERY_SECONDS:
            logged = time.monotonic()
            terminal.line(f"{done:,}/{total:,} prompts")

    yield advance
