"""Turns Ctrl-C and SIGTERM into a request to stop, so that no engine step or write is cut in half."""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType

# Launchers that forward signals deliver one Ctrl-C twice.
_SAME_PRESS_SECONDS = 1.0


@dataclass
class Interrupt:
    received: signal.Signals | None = None
    at: float = 0.0

    def __bool__(self) -> bool:
        return self.received is not None


@contextmanager
def deferred_interrupt() -> Iterator[Interrupt]:
    """Records the first signal for the caller to act on. A later one raises `KeyboardInterrupt` at once."""
    interrupt = Interrupt()

    def record(number: int, _frame: FrameType | None) -> None:
        if not interrupt:
            interrupt.received, interrupt.at = signal.Signals(number), time.monotonic()
        elif time.monotonic() - interrupt.at > _SAME_PRESS_SECONDS:
            raise KeyboardInterrupt

    previous = {number: signal.signal(number, record) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield interrupt
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
