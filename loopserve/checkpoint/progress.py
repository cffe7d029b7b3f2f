"""Progress on stderr while weights are read."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

WORTH_SHOWING = 100_000_000  # bytes; anything smaller is read before a bar could be seen


@contextmanager
def loading(total_bytes: int, wanted: bool) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with each count of bytes read. A terminal gets a bar, and a log gets one line."""
    if not wanted or total_bytes < WORTH_SHOWING:
        yield lambda _: None
    elif not (console := Console(stderr=True)).is_interactive:
        print(f"Loading weights ({decimal(total_bytes)})", file=sys.stderr, flush=True)
        yield lambda _: None
    else:
        columns = ("Loading weights", BarColumn(), DownloadColumn(), TimeRemainingColumn())
        with Progress(*columns, console=console, transient=True, redirect_stdout=False, redirect_stderr=False) as bar:
            task = bar.add_task("", total=total_bytes)
            yield lambda count: bar.advance(task, count)
