"""Replays a trace of arrival times and lengths at full depth, offline and then over HTTP, with random prompts."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path

import numpy as np

from loopserve.batch import tables
from loopserve.batch.text_files import file_name, read_text, split_lines
from loopserve.bench import http_client, serving, timing
from loopserve.bench.beside_vllm import default_rates
from loopserve.bench.setup import Row, Setup, shape_of
from loopserve.bench.synthetic_text import model_with_tokenizer
from loopserve.bench.workloads import FULL_DEPTH, Request, Workload
from loopserve.errors import ConfigError, InputError
from loopserve.planning.shapes import ModelShape

COLUMNS = "TIMESTAMP", "ContextTokens", "GeneratedTokens"  # as in Azure's public traces
MOST_TOKENS = 2**24


@dataclass(frozen=True, kw_only=True)
class Trace(Workload):
    """Its `prompt` and `output` are the longest."""

    arrivals: tuple[float, ...]
    """In seconds from the first."""
    lengths: tuple[tuple[int, int], ...]

    def requests(self, shape: ModelShape, seed: int = 0) -> list[Request]:
        alone = (Workload(self.name, *lengths, 1, waves=1, mix=FULL_DEPTH) for lengths in self.lengths)
        return [each.requests(shape, seed + index)[0] for index, each in enumerate(alone)]


def read_trace(path: Path, most: int, speed: float) -> Trace:
    """The file's first rows, in the order of their times. An infinite `speed` makes them all arrive at once."""
    if not speed > 0:
        raise InputError(f"--trace-speed must be above 0, got {speed}")
    name, lines, columns = file_name(path), split_lines(read_text(path)), [*map(tables.fold, COLUMNS)]
    header = tables.find_header(lines, columns[1:]) if lines else None
    if header is None or any(header.names.count(column) != 1 for column in columns):
        raise InputError(f"{name} must have one column each named {', '.join(COLUMNS)}")
    entries = sorted(map(_entry, islice(tables.read_rows(lines, name, columns[1:]), most)), key=lambda entry: entry[0])
    if not entries:
        raise InputError(f"{name} has no rows under its header")
    times, prompts, outputs = zip(*entries, strict=True)
    arrivals, lengths = tuple((time - times[0]) / speed for time in times), tuple(zip(prompts, outputs, strict=True))
    return Trace("trace", max(prompts), max(outputs), len(entries), arrivals=arrivals, lengths=lengths)


def _entry(row: tables.Row) -> tuple[float, int, int]:
    if row.error is not None:
        raise InputError(f"{row.origin}: {row.error}")
    cells = {tables.fold(name): cell.strip() for name, cell in row.cells}
    time, prompt, output = (cells[tables.fold(column)] for column in COLUMNS)
    prompt, output = prompt.removesuffix(".0"), output.removesuffix(".0")  # as pandas may write them
    for column, cell in zip(COLUMNS[1:], (prompt, output), strict=True):
        if not (cell.isdecimal() and len(cell) < 10 and 1 <= int(cell) <= MOST_TOKENS):
            raise InputError(
                f"{row.origin}: {column} must be a whole number from 1 to {MOST_TOKENS}, got {cell[:40]!r}"
            )
    if not math.isfinite(seconds := _seconds(time)):
        raise InputError(
            f"{row.origin}: {COLUMNS[0]} must be seconds or a time like 2023-11-16 18:15:46.68, got {time[:40]!r}"
        )
    return seconds, int(prompt), int(output)


def _seconds(time: str) -> float:
    try:
        if ":" not in time:
            return float(time)
        moment = datetime.fromisoformat(time)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except ValueError:
        return math.nan


def trace(setup: Setup) -> Iterator[Row]:
    if not isinstance(replayed := setup.trace, Trace):
        raise ConfigError("this suite needs a file: give --trace")
    vllm = default_rates(setup, [] if any(replayed.arrivals) else [replayed]).get(replayed)
    engine = setup.engine()
    requests = replayed.requests(shape_of(engine))
    for request in requests:
        engine.check_request(*request)
    runs = [timing.replay(engine, requests, replayed.arrivals) for _ in range(setup.repeats)]
    yield _row("offline", replayed, runs, vllm)
    with model_with_tokenizer(setup) as model, serving.server(setup, model) as port:
        runs = [http_client.replay(port, requests, replayed.arrivals) for _ in range(setup.repeats)]
    yield _row("http", replayed, runs, vllm)


def _row(route: str, replayed: Trace, runs: list[list[list[float]]], vllm: float | None) -> Row:
    """A run has, for each request, the times at which it got new tokens."""
    run = timing.median_run(runs, timing.replay_seconds)
    seconds, tokens = timing.replay_seconds(run), sum(output for _, output in replayed.lengths)
    waits = {
        "first_token": np.subtract([times[0] for times in run], replayed.arrivals),
        "between_tokens": np.array(timing.token_gaps(run)),
        "request": np.subtract([times[-1] for times in run], replayed.arrivals),
    }
    row: Row = {"route": route, "requests_per_s": len(run) / seconds, "tokens_per_s": tokens / seconds}
    for name, values in waits.items():
        row |= {f"p{at}_{name}_ms": 1e3 * float(np.percentile(values, at)) if len(values) else None for at in (50, 99)}
    return row | ({"times_vllm": tokens / seconds / vllm} if vllm else {})
