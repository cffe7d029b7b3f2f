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
MEASURED_TICKS = 200


class _HostClock:
    """Times steps, less the time spent waiting for a GPU or, on a CPU, computing the tick."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._device_seconds = engine, 0.0
        name = "collect" if engine.device.type == "cuda" else "launch"
        setattr(engine._runner, name, self._excluded(getattr(engine._runner, name)))

    def _excluded(self, call: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any) -> Any:
            start = time.perf_counter()
            result = call(*args)
            self._device_seconds += time.perf_counter() - start
            return result

        return timed

    def step(self) -> tuple[float, int]:
        """The host's seconds, and the length of the longest output that had news."""
        start, self._device_seconds = time.perf_counter(), 0.0
        outputs = self._engine.step()
        seconds = time.perf_counter() - start - self._device_seconds
        return seconds, max((len(output.outputs[0].token_ids) for output in outputs[:1]), default=0)


def host(setup: Setup) -> Iterator[Row]:
    """Each figure is over the ticks after the outputs reach the stated length, with the stated queue behind them."""
    (few, many), (short, long) = setup.preset.queues, setup.preset.outputs
    with setup.load(max_num_seqs=RUNNING) as llm:
        engine, clock = llm.engine, _HostClock(llm.engine)
        workload = Workload("host", 16, long + MEASURED_TICKS, RUNNING, waves=1)
        requests = workload.requests(shape_of(engine))
        for index, request in enumerate(requests):
            engine.add_request(str(index), *request)
        queued = requests[0][0], replace(requests[0][1], exit_trace=None)
        waiting = 0
        for wanted, length in ((few, short), (many, short), (many, long)):
            for index in range(waiting, wanted):
                engine.add_request(f"queued {index}", *queued)
            waiting = wanted
            while clock.step()[1] < length:
                pass
            seconds = [clock.step()[0] for _ in range(MEASURED_TICKS)]
            yield {
                "running": engine.stats().slots_used,
                "waiting": engine.stats().waiting,
                "output_tokens": length,
                "mean_us_per_tick": 1e6 * fmean(seconds),
                "median_us_per_tick": 1e6 * median(seconds),
            }
