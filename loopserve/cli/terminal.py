"""Writes output and errors to the terminal. Text from models, users and files is shown and never interpreted."""

from contextlib import AbstractContextManager, nullcontext

from rich.console import Console
from rich.segment import Segment, Segments
from rich.style import Style

from loopserve.errors import LoopserveError

_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t"}


class InputError(LoopserveError, ValueError):
    """An argument or a file is refused."""


def visible(text: str) -> str:
    """Escapes control characters, which a terminal would otherwise act on."""
    return text.translate(_CONTROLS)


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


def note(message: str) -> None:
    Terminal(stderr=True).line(message)


def complain(message: str) -> None:
    terminal = Terminal(stderr=True)
    terminal.write("error: ", "bold red")
    terminal.write(f"{message}\n")


def busy(message: str) -> AbstractContextManager[object]:
    """A spinner for the length of a block, if standard error is a terminal."""
    console = Terminal(stderr=True).console
    return console.status(message) if console.is_interactive else nullcontext()


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
