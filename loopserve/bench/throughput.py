"""Tokens per second and latency, beside the floor."""

from collections.abc import Iterator
from statistics import median
from typing import Any

import numpy as np

from loopserve.bench import timing
from loopserve.bench.floor import floor_seconds
from loopserve.bench.routing import share_read
from loopserve.bench.setup import Row, Setup, shape_of
from loopserve.bench.workloads import Workload, with_params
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
    run = timing.median_run(runs, lambda run: run.rate)
    worker, experts_read = engine.worker, share_read(engine, workload.running)
    floor = floor_seconds(worker.spec, worker.kv_cache, requests, workload.running, setup.ceilings, experts_read)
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
    for workload in setup.workloads:
        yield throughput_row(setup, setup.engine(), workload, setup.runs(workload))


def sampling(setup: Setup) -> Iterator[Row]:
    """Temperature 1 with top-p 0.95 and five log-probabilities, against greedy decoding, in interleaved runs."""
    for workload in setup.short:
        engine = setup.engine()
        plain = workload.requests(shape_of(engine))
        variants = {"greedy": plain, "sampled": with_params(plain, temperature=1, top_p=0.95, logprobs=5)}
        runs = timing.interleaved(engine, variants, workload.concurrency, setup.repeats)
        greedy, sampled = map(timing.median_rate, runs.values())
        yield {
            "concurrency": workload.concurrency,
            "greedy_tokens_per_s": greedy,
            "sampled_tokens_per_s": sampled,
            "share_added_to_time": greedy / sampled - 1,
        }


def readout(setup: Setup) -> Iterator[Row]:
    """The cost of per-loop outputs and of exit rules that read logits. All variants run at the same depths."""
    for workload in setup.short:
        engine = setup.engine()
        plain = workload.requests(shape_of(engine))
        possible = (None, *engine.info.exit_rules)
        variants = {
            name: with_params(plain, **asked) for name, asked in _READOUTS.items() if asked.get("exit_rule") in possible
        }
        runs = timing.interleaved(engine, variants, workload.concurrency, setup.repeats)
        for name in runs:
            rate = timing.median_rate(runs[name])
            yield {
                "concurrency": workload.concurrency,
                "asked": name,
                "tokens_per_s": rate,
                "share_of_rate": rate / timing.median_rate(runs["nothing"]),
            }
