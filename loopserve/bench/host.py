"""The host's time per tick, which must not grow with the queue or with the length of the outputs."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from statistics import fmean, median
from typing import Any

from loopserve.bench.setup import Row, Setup, shape_of
from loopserve.bench.workloads import Workload
from loopserve.engine import Engine

RUNNING = 32
PROMPT = 16
MEASURED_TICKS = 200


class _HostClock:
    """Times steps, less the time spent waiting for a GPU or, on a CPU, computing the tick."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._device_seconds = engine, 0.0
        name = "collect" if engine.device.type == "cuda" else "launch"
        setattr(engine.worker.runner, name, self._excluded(getattr(engine.worker.runner, name)))

    def _excluded(self, call: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any) -> Any:
            start = time.perf_counter()
            result = call(*args)
            self._device_seconds += time.perf_counter() - start
            return result

        return timed

    def step(self) -> float:
        start, self._device_seconds = time.perf_counter(), 0.0
        self._engine.step()
        return time.perf_counter() - start - self._device_seconds


def _measure(engine: Engine, clock: _HostClock, waiting: int, prompt: int, output: int) -> Row:
    requests = Workload("host", prompt, output + MEASURED_TICKS, RUNNING, waves=1).requests(shape_of(engine))
    queued = requests[0][0][:PROMPT], replace(requests[0][1], exit_trace=None)
    for index, (tokens, params) in enumerate(requests):
        trace = [1] * output + list(params.exit_trace or ())[output:]  # one loop a token until the clock starts
        engine.submit(last := engine.prepare_request(str(index), tokens, replace(params, exit_trace=trace)))
    for index in range(RUNNING, RUNNING + waiting):
        engine.add_request(str(index), *queued)
    while last.samples[0].generated < output:
        engine.step()
    seconds, stats = [clock.step() for _ in range(MEASURED_TICKS)], engine.stats()
    for index in range(RUNNING + waiting):
        engine.abort_request(str(index))
    engine.reset_prefix_cache()
    return {
        "running": stats.slots_used,
        "waiting": stats.waiting,
        "output_tokens": output,
        "mean_us_per_tick": 1e6 * fmean(seconds),
        "median_us_per_tick": 1e6 * median(seconds),
    }


def host(setup: Setup) -> Iterator[Row]:
    """Each row times the ticks after the outputs reach its length, while its number of requests wait.

    Short outputs get longer prompts, so that the device's ticks are equally long in every case.
    """
    (few, many), (short, long) = setup.preset.queues, setup.preset.outputs
    with setup.load(max_num_seqs=RUNNING) as llm:
        clock = _HostClock(llm.engine)
        for waiting, output in ((few, short), (many, short), (many, long)):
            yield _measure(llm.engine, clock, waiting, PROMPT + long - output, output)
