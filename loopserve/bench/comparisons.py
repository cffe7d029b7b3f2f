"""Two values of one engine option, in interleaved runs. The engines take turns, so each has the whole device."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from statistics import median
from typing import Any

import torch

from loopserve.bench import timing
from loopserve.bench.setup import Row, Setup, shape_of
from loopserve.bench.workloads import CAPPED_SHARE, Workload
from loopserve.layers.kv_cache import KVCache


def _compare(
    setup: Setup, workloads: Sequence[Workload], option: str, values: Sequence[str | bool], **shared: Any
) -> Iterator[Row]:
    """Each speed-up is relative to the first of `values`."""
    workloads = list(filter(setup.selected, workloads))
    if not workloads:
        return
    with ExitStack() as stack:
        engines = {}
        for value in values:
            engines[value] = stack.enter_context(setup.load(**shared, **{option: value})).engine
            engines[value].suspend("recompute")
        for workload in workloads:
            runs: dict[str | bool, list[timing.Timing]] = {value: [] for value in values}
            for repeat in range(setup.repeats):
                for value in values[:: -1 if repeat % 2 else 1]:
                    engine = engines[value]
                    engine.resume()
                    runs[value].append(timing.run(engine, workload.requests(shape_of(engine)), workload.concurrency))
                    engine.suspend("recompute")
            for value, own in runs.items():
                rates = [run.rate for run in own]
                yield {
                    "workload": workload.name,
                    "concurrency": workload.concurrency,
                    option: str(value),
                    "tokens_per_s": median(rates),
                    "slowest": min(rates),
                    "fastest": max(rates),
                    "speed_up": median(rates) / median(run.rate for run in runs[values[0]]),
                    "peak_kv_bytes": own[0].peak_kv_bytes,
                    "preemptions": own[0].preemptions,
                }


def layouts(setup: Setup) -> Iterator[Row]:
    capped, values = setup.preset.capped, ("copy", "alias")
    yield from _compare(setup, setup.preset.compared, "kv_layout", values)
    shape, dtype = setup.outline().shape, getattr(torch, setup.options["dtype"])
    records = int(
        CAPPED_SHARE * capped.concurrency * (capped.prompt + capped.output) * (shape.num_loops + shape.prelude)
    )
    pool = records * KVCache(shape, dtype).record_bytes
    yield from _compare(setup, [capped], "kv_layout", values, kv_cache_memory_bytes=pool)


def sharing(setup: Setup) -> Iterator[Row]:
    rollouts = [workload for workload in setup.preset.throughput if workload.n > 1]
    yield from _compare(setup, rollouts, "enable_prefix_caching", (False, True))


def routes(setup: Setup) -> Iterator[Row]:
    workloads = [setup.preset.throughput[0], setup.preset.compared[0]]
    yield from _compare(setup, workloads, "command_route", ("copy", "mapped"))
