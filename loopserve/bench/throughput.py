"""Tokens per second and latency, beside the floor."""

from collections.abc import Iterator
from dataclasses import replace
from statistics import median
from typing import Any

import numpy as np

from loopserve.bench import timing
from loopserve.bench.floor import floor_seconds
from loopserve.bench.setup import Row, Setup, shape_of
from loopserve.bench.workloads import Workload
from loopserve.engine import Engine

_READOUTS: dict[str, dict[str, Any]] = {
    "nothing": {},
    "loop_logprobs=5": {"loop_logprobs": 5},
    "entropy": {"exit_rule": "entropy", "exit_threshold": 0.0},
    "kl": {"exit_rule": "kl", "exit_threshold": 0.0},
    "loop_hidden_states": {"loop_hidden_states": True},
}


def throughput_row(setup: Setup, engine: Engine, workload: Workload, runs: list[timing.Timing]) -> Row:
    requests = workload.requests(shape_of(engine))
    run = sorted(runs, key=lambda run: run.rate)[(len(runs) - 1) // 2]
    floor = floor_seconds(engine.worker.spec, engine.worker.kv_cache, requests, workload.running, setup.ceilings)
    decoding = sum(run.last_token) - sum(run.first_token)
    return {
        "workload": workload.name,
        "concurrency": workload.concurrency,
        "tokens_per_s": run.rate,
        "floor_tokens_per_s": run.tokens / floor,
        "share_of_floor": floor / run.seconds,
        "first_token_ms": 1e3 * median(run.first_token),
        "ms_per_token": 1e3 * decoding / (run.tokens - len(requests)),
        "p99_request_s": float(np.percentile(run.last_token, 99)),
        "eager_ticks": sum(run.eager_ticks for run in runs),
    }


def throughput(setup: Setup) -> Iterator[Row]:
    for workload in filter(setup.selected, setup.preset.throughput):
        yield throughput_row(setup, setup.engine(), workload, setup.runs(workload))


def sampling(setup: Setup) -> Iterator[Row]:
    """Temperature 1 with top-p 0.95 and five log-probabilities, against greedy decoding, in interleaved runs."""
    for workload in setup.short:
        engine = setup.engine()
        plain = workload.requests(shape_of(engine))
        both = plain, [(prompt, replace(own, temperature=1, top_p=0.95, logprobs=5)) for prompt, own in plain]
        pairs = [
            [timing.run(engine, requests, workload.concurrency).rate for requests in both] for _ in range(setup.repeats)
        ]
        greedy, sampled = map(median, zip(*pairs, strict=True))
        yield {
            "concurrency": workload.concurrency,
            "greedy_tokens_per_s": greedy,
            "sampled_tokens_per_s": sampled,
            "share_added_to_time": greedy / sampled - 1,
        }


def readout(setup: Setup) -> Iterator[Row]:
    """Per-loop outputs and exit rules that read logits, against neither, in interleaved runs at the same depths."""
    for workload in setup.short:
        engine = setup.engine()
        plain = workload.requests(shape_of(engine))
        possible = (None, *engine.info.exit_rules)
        names = [name for name, own in _READOUTS.items() if own.get("exit_rule") in possible]
        rates: dict[str, list[float]] = {name: [] for name in names}
        for name in names * setup.repeats:
            requests = [(prompt, replace(own, **_READOUTS[name])) for prompt, own in plain]
            rates[name].append(timing.run(engine, requests, workload.concurrency).rate)
        for name, own in rates.items():
            yield {
                "concurrency": workload.concurrency,
                "asked": name,
                "tokens_per_s": median(own),
                "share_of_rate": median(own) / median(rates["nothing"]),
            }
