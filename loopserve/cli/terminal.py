"""Writes output and errors to the terminal. Text from models, users and files is shown and never interpreted."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.segment import Segment, Segments
from rich.style import Style

from loopserve.batch.messages import NOTES, visible

_LOG_EVERY_SECONDS = 10.0


class Terminal:
    """Standard output or standard error."""

    def __init__(self, *, stderr: bool = False) -> None:
        self.console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
        self.coloured = self.console.color_system is not None and not self.console.no_color
        self._mid_line = False

    def write(self, text: str, style: str = "") -> None:
        if not text:
            return
        # Segments reach the stream as they are, where rich's Text would wrap lines and expand tabs.
        segment = Segment(visible(text), Style.parse(style) if style and self.coloured else None)
        self.console.print(Segments([segment]), end="", soft_wrap=True)
        self._mid_line = not text.endswith("\n")

    def end_line(self) -> None:
        if self._mid_line:
            self.write("\n")

    def line(self, text: str = "", style: str = "") -> None:
        """Writes `text` on a line of its own."""
        self.end_line()
        self.write(text, style)
        self.write("\n")


class _NoteHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        Terminal(stderr=True).line(record.getMessage())


@contextmanager
def showing_notes() -> Iterator[None]:
    """Prints the library's notes to standard error as plain lines, at any --log-level."""
    handler = _NoteHandler()
    NOTES.setLevel(logging.WARNING)
    NOTES.addHandler(handler)
    NOTES.propagate = False
    try:
        yield
    finally:
        NOTES.removeHandler(handler)
        NOTES.propagate = True


def complain(message: str) -> None:
    terminal = Terminal(stderr=True)
    terminal.write("error: ", "bold red")
    terminal.write(f"{message}\n")


def busy(message: str) -> AbstractContextManager[object]:
    """A spinner for the length of a block, if standard error is a terminal."""
    console = Terminal(stderr=True).console
    return console.status(message) if console.is_interactive else nullcontext()


@contextmanager
def progress(total: int, title: str, may_draw: bool = True) -> Iterator[Callable[[], None]]:
    """Gives the function to call for each finished prompt. A log gets a line now and then instead of a bar."""
    terminal = Terminal(stderr=True)
    if may_draw and terminal.console.is_interactive:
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
