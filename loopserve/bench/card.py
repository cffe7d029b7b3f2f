"""A short report on a card's kernels: a few workloads in the model's dtype, and then with int8 weights and KV."""

from collections.abc import Iterator
from statistics import median

from loopserve.bench import timing
from loopserve.bench.floor import floor_seconds
from loopserve.bench.setup import Formats, Row, Setup, shape_of
from loopserve.bench.workloads import Workload


def card(setup: Setup) -> Iterator[Row]:
    """The speed-up is of the median time between a request's tokens, which leaves out the prompts."""
    plain: dict[Workload, float] = {}
    for setting, formats in {setup.options["dtype"]: Formats(), "int8": Formats("int8", "int8")}.items():
        for workload in filter(setup.selected, setup.preset.card):
            engine = setup.engine(formats)
            requests = workload.requests(shape_of(engine))
            runs = [timing.replay(engine, requests, [0] * len(requests)) for _ in range(setup.repeats)]
            run = timing.median_run(runs, timing.replay_seconds)
            seconds, between = timing.replay_seconds(run), median(timing.token_gaps(run))
            floor = floor_seconds(engine.worker.spec, engine.worker.kv_cache, requests, len(requests), setup.ceilings)
            yield {
                "setting": setting,
                "workload": workload.name,
                "concurrency": workload.concurrency,
                "tokens_per_s": len(requests) * workload.output / seconds,
                "share_of_floor": floor / seconds,
                "ms_between_tokens": 1e3 * between,
                "speed_up": plain.setdefault(workload, between) / between,
            }
