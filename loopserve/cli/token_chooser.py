"""Chooses a token with the arrow keys, and shows its loops."""

import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from rich.cells import cell_len
from rich.live import Live
from rich.text import Text

from loopserve.cli.loop_view import EXIT_STYLE, LoopView, wrap
from loopserve.cli.terminal import Terminal

_KEY = re.compile(rb"\x1b[\[O][0-9;]*[A-Za-z~]|.", re.DOTALL)
_ACTIONS = {
    **dict.fromkeys([b"\x1b[D", b"\x1bOD", b"h"], "left"),
    **dict.fromkeys([b"\x1b[C", b"\x1bOC", b"l"], "right"),
    **dict.fromkeys([b"\x1b[A", b"\x1bOA", b"k"], "up"),
    **dict.fromkeys([b"\x1b[B", b"\x1bOB", b"j"], "down"),
    **dict.fromkeys([b"\x1b[H", b"\x1bOH", b"\x1b[1~"], "first"),
    **dict.fromkeys([b"\x1b[F", b"\x1bOF", b"\x1b[4~"], "last"),
    **dict.fromkeys([b"q", b"\x1b", b"\n", b"\x04"], "leave"),
    b"\t": "next answer",
}


def can_choose(terminal: Terminal) -> bool:
    return os.name == "posix" and sys.stdin.isatty() and sys.stdout.isatty() and terminal.console.is_interactive


def choose_tokens(terminal: Terminal, views: Sequence[LoopView]) -> None:
    """Runs until the user leaves. The last table stays on the screen."""
    if not (views := [view for view in views if len(view)]):
        return
    chooser, console = TokenChooser(views), terminal.console
    terminal.line()
    with suppress(KeyboardInterrupt), _single_keys(), Live(console=console, auto_refresh=False) as live:
        while True:
            live.update(chooser.render(console.width, console.height - 1), refresh=True)
            for key in _KEY.findall(os.read(sys.stdin.fileno(), 4096) or b"q"):
                if (action := _ACTIONS.get(key)) == "leave":
                    return
                chooser.move(action)


@contextmanager
def _single_keys() -> Iterator[None]:
    """Keys arrive as they are pressed, and are not echoed."""
    import termios  # not on Windows
    import tty

    before = termios.tcgetattr(sys.stdin)
    try:
        tty.setcbreak(sys.stdin)
        yield
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSADRAIN, before)


class TokenChooser:
    def __init__(self, views: Sequence[LoopView]) -> None:
        self._views, self._answer, self._position = views, 0, 0
        self._scroll = 0
        """Lines scrolled. At 0, a table that is too tall shows the row of its exit."""

    def move(self, action: str | None) -> None:
        last = len(self._views[self._answer]) - 1
        moves = {"left": max(self._position - 1, 0), "right": min(self._position + 1, last), "first": 0, "last": last}
        if action in moves:
            self._position = moves[action]
        elif action in ("up", "down"):
            self._scroll += -1 if action == "up" else 1
        elif action == "next answer":
            self._answer, self._position = (self._answer + 1) % len(self._views), 0

    def render(self, width: int, height: int) -> Text:
        head, rows = self._views[self._answer].table(self._position, width)
        keys = ["left/right: token", "q: leave"]
        if len(self._views) > 1:
            keys.append(f"Tab: answer {self._answer + 1} of {len(self._views)}")
        scrolling = [*keys, "up/down: more loops"]
        help_lines = len(_help(scrolling, width))
        room = max(height - len(head) - help_lines - 1, 1)
        lowest = max(len(rows) - room, 0)
        at_exit = min(lowest, [style for _, style in rows].index(EXIT_STYLE))
        top = min(max(at_exit + self._scroll, 0), lowest)
        self._scroll, shown = top - at_exit, rows[top : top + room]
        lines = [self._tokens(width), *(Text(text, style) for text, style in head + shown)]
        lines += [Text(line, "dim") for line in _help(scrolling if len(rows) > room else keys, width)]
        return Text("\n", no_wrap=True, overflow="crop").join(lines)

    def _tokens(self, width: int) -> Text:
        """As many tokens around the chosen one as fit. Brackets mark it where there is no colour."""
        view, at = self._views[self._answer], self._position
        tokens = view.sample.token_ids
        before, chosen, after = "", f"[{view.name(tokens[at])}]", ""
        for token in reversed(tokens[max(at - width, 0) : at]):
            if cell_len(wider := f"{view.name(token)} {before}") > (width - cell_len(chosen)) // 2:
                break
            before = wider
        for token in tokens[at + 1 : at + width]:
            if cell_len(before + chosen + (wider := f"{after} {view.name(token)}")) > width:
                break
            after = wider
        return Text.assemble(before, (chosen, "reverse"), after)


def _help(keys: Sequence[str], width: int) -> list[str]:
    return list(wrap("", keys, width, "   "))
