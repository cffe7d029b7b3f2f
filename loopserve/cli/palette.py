"""A colour for each number of loops."""

from itertools import groupby

from loopserve.cli.terminal import Terminal

# Among the eight standard colours, so that they stay distinct on any terminal and follow its theme.
_COLOURS = ("green", "cyan", "yellow", "magenta")


def colour(depth: int, num_loops: int) -> str:
    """A model with more loops than there are colours gets a range of loops for each. The last is open-ended."""
    return "" if num_loops == 1 else _COLOURS[(min(depth, num_loops) * len(_COLOURS) - 1) // num_loops]


def show_legend(terminal: Terminal, num_loops: int) -> None:
    if num_loops == 1 or not terminal.coloured:
        return
    terminal.write("Loops behind each token:", "dim")
    for name, group in groupby(range(1, num_loops + 1), lambda depth: colour(depth, num_loops)):
        first, *rest = group
        terminal.write(" ")
        terminal.write(f" {first}-{rest[-1]} " if rest else f" {first} ", f"reverse {name}")
    terminal.end_line()
