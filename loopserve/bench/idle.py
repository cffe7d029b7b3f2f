"""The share of a run in which the device has no tick to work on."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from loopserve.bench import timing
from loopserve.bench.setup import Row, Setup, shape_of
from loopserve.engine import Engine


class HostEvent:
    """A CPU's counterpart of a CUDA event."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds

    def elapsed_time(self, later: "HostEvent") -> float:
        return 1e3 * (later.seconds - self.seconds)


class Tick(NamedTuple):
    start: Any
    end: Any
    late_ms: float
    """How long the launch took, if the GPU reached `start` during it and so may have waited. Otherwise 0."""


def idle_share(ticks: Sequence[Tick]) -> float:
    """The idle share of the time from the first tick's start to the last one's end. Gaps within a tick are ignored."""
    between = sum(before.end.elapsed_time(after.start) for before, after in pairwise(ticks))
    waited = sum(min(tick.late_ms, tick.start.elapsed_time(tick.end)) for tick in ticks)
    return float((between + waited) / ticks[0].start.elapsed_time(ticks[-1].end))


def _event(device: torch.device) -> Any:
    if device.type != "cuda":
        return HostEvent(time.perf_counter())
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


@contextmanager
def _recorded(engine: Engine) -> Iterator[list[Tick]]:
    """Puts an event on the engine's stream before and after each tick."""
    runner: Any = engine.worker.runner
    launch, ticks = runner.run, []

    def between_events(bucket: object) -> Any:
        began, start = time.perf_counter(), _event(engine.device)
        replayed = launch(bucket)
        late = engine.device.type == "cuda" and start.query()
        ticks.append(Tick(start, _event(engine.device), 1e3 * (time.perf_counter() - began) if late else 0.0))
        return replayed

    runner.run = between_events
    try:
        yield ticks
    finally:
        del runner.run
    engine.worker.platform.synchronize()


def idle(setup: Setup) -> Iterator[Row]:
    """Whole runs of `short`, with their prompts and the replacement of finished requests."""
    for workload in setup.short_at(1, 32, 128):
        engine, rows = setup.engine(), []
        for _ in range(setup.repeats):
            with _recorded(engine) as ticks:
                run = timing.run(engine, workload.requests(shape_of(engine)), workload.concurrency)
            rows.append((idle_share(ticks), run.rate, len(ticks), sum(tick.late_ms > 0 for tick in ticks)))
        share, rate, count, late = sorted(rows)[len(rows) // 2]
        yield {
            "concurrency": workload.concurrency,
            "tokens_per_s": rate,
            "ticks": count,
            "late_ticks": late,
            "share_idle": share,
        }
