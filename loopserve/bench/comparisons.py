"""Two values of one engine option, in one run. The engines take turns, so each has the whole device."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

from loopserve.bench import timing
from loopserve.bench.setup import Formats, Row, Setup, shape_of
from loopserve.bench.workloads import CAPPED_SHARE, Workload

INT8 = {"int8 KV": Formats(kv_cache_dtype="int8"), "int8 weights": Formats(quantization="int8")}


def _compare(
    setup: Setup, workloads: Sequence[Workload], option: str, values: Sequence[str | bool], **shared: Any
) -> Iterator[Row]:
    """The runs are interleaved. Each speed-up is relative to the first of `values`."""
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
                    runs[value].append(timing.run(engine, workload.requests(shape_of(engine)), workload.running))
                    engine.suspend("recompute")
            for value, timings in runs.items():
                rate = timing.median_rate(timings)
                yield {
                    "workload": workload.name,
                    "concurrency": workload.concurrency,
                    option: str(value),
                    "tokens_per_s": rate,
                    "slowest": min(run.rate for run in timings),
                    "fastest": max(run.rate for run in timings),
                    "speed_up": rate / timing.median_rate(runs[values[0]]),
                    "peak_kv_bytes": timings[0].peak_kv_bytes,
                    "preemptions": timings[0].preemptions,
                }


def layouts(setup: Setup) -> Iterator[Row]:
    capped, values = setup.preset.capped, ("copy", "alias")
    yield from _compare(setup, setup.preset.compared, "kv_layout", values)
    kv_cache = setup.blueprint().kv_cache
    shape = kv_cache.shape
    records = int(CAPPED_SHARE * capped.concurrency * (capped.prompt + capped.output) * shape.records_per_token)
    pool = records * kv_cache.record_bytes
    yield from _compare(setup, [capped], "kv_layout", values, kv_cache_memory_bytes=pool)


def sharing(setup: Setup) -> Iterator[Row]:
    rollouts = [workload for workload in setup.preset.throughput if workload.n > 1]
    yield from _compare(setup, rollouts, "enable_prefix_caching", (False, True))


def routes(setup: Setup) -> Iterator[Row]:
    workloads = [setup.preset.throughput[0], setup.preset.compared[0]]
    yield from _compare(setup, workloads, "command_route", ("copy", "mapped"))


def int8(setup: Setup) -> Iterator[Row]:
    """Each int8 format against the model's dtype, on the workloads that the user has named.

    If none is named, int8 KV runs `reasoning`, which is bound by KV, and int8 weights run a single request.
    """
    workloads = setup.workloads
    chosen = dict.fromkeys(INT8, workloads)
    if not setup.narrowed:
        chosen = {"int8 KV": [each for each in workloads if each.name == "reasoning"], "int8 weights": setup.short[:1]}
    plain = [each for each in workloads if any(each in group for group in chosen.values())]
    for setting, formats in {setup.options["dtype"]: Formats(), **INT8}.items():
        for workload in chosen.get(setting, plain):
            runs = setup.runs(workload, formats)
            rate = timing.median_rate(runs)
            yield {
                "workload": workload.name,
                "concurrency": workload.concurrency,
                "setting": setting,
                "tokens_per_s": rate,
                "speed_up": rate / timing.median_rate(setup.runs(workload, Formats())),
                "peak_kv_bytes": runs[0].peak_kv_bytes,
                "preemptions": runs[0].preemptions,
            }
