"""Tokens per second and latency, beside the floor."""

from collections.abc import Iterator
from statistics import median

import numpy as np

from loopserve.bench import timing
from loopserve.bench.floor import floor_seconds
from loopserve.bench.setup import Row, Setup, shape_of


def throughput(setup: Setup) -> Iterator[Row]:
    with setup.load() as llm:
        engine, shape = llm.engine, shape_of(llm.engine)
        for workload in filter(setup.selected, setup.preset.throughput):
            requests = workload.requests(shape)
            runs = [timing.run(engine, requests, workload.concurrency) for _ in range(setup.repeats)]
            run = sorted(runs, key=lambda run: run.rate)[(len(runs) - 1) // 2]
            floor = floor_seconds(shape, engine.dtype.itemsize, requests, workload.concurrency, setup.ceilings)
            yield {
                "workload": workload.name,
                "concurrency": workload.concurrency,
                "tokens_per_s": run.rate,
                "floor_tokens_per_s": run.tokens / floor,
                "share_of_floor": floor / run.seconds,
                "first_token_ms": 1e3 * median(run.first_token),
                "ms_per_token": 1e3
                * (sum(run.last_token) - sum(run.first_token))
                / len(requests)
                / (workload.output - 1),
                "p99_request_s": float(np.percentile(run.last_token, 99)),
                "eager_ticks": sum(run.eager_ticks for run in runs),
            }
