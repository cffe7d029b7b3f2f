"""Runs requests in a closed loop: a finished one is replaced at once."""

import gc
import time
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from statistics import median
from typing import TypeVar

from loopserve.bench.workloads import ANSWER_TOKENS, Request
from loopserve.engine import Engine
from loopserve.engine.protocol import Prompt
from loopserve.errors import LoopserveError
from loopserve.outputs import RequestOutput
from loopserve.sampling_params import SamplingParams

T = TypeVar("T")


@dataclass(frozen=True)
class Timing:
    seconds: float
    """The time from the first submission to the last token."""
    tokens: int
    first_token: list[float]
    """For each request, the seconds since its submission."""
    last_token: list[float]
    decode_ticks: int
    eager_ticks: int
    preemptions: int
    peak_kv_bytes: int

    @property
    def rate(self) -> float:
        return self.tokens / self.seconds


def clear_earlier_runs(engine: Engine) -> None:
    if engine.device.type == "cuda":
        gc.collect()  # otherwise a collection of earlier garbage could stall the next run
    engine.reset_prefix_cache()


def run(engine: Engine, requests: Sequence[tuple[Prompt, SamplingParams]], concurrency: int) -> Timing:
    clear_earlier_runs(engine)
    engine.scheduler.kv.peak_records = 0
    before, queue = engine.stats(), enumerate(requests)
    submitted: dict[str, float] = {}
    first: dict[str, float] = {}
    last: list[float] = []
    tokens = 0

    def submit(count: int) -> None:
        for index, request in islice(queue, count):
            submitted[str(index)] = time.perf_counter()
            engine.add_request(str(index), *request)

    start = time.perf_counter()
    submit(concurrency)
    while engine.has_unfinished_requests():
        for output in engine.step():
            waited = time.perf_counter() - submitted[output.request_id]
            first.setdefault(output.request_id, waited)
            if output.finished:
                last.append(waited)
                submit(1)
                tokens += read_output(output)
    seconds, after = time.perf_counter() - start, engine.stats()
    return Timing(
        seconds,
        tokens,
        list(first.values()),
        last,
        after.decode_ticks - before.decode_ticks,
        after.eager_ticks - before.eager_ticks,
        after.preemptions - before.preemptions,
        after.records_peak * after.record_bytes,
    )


def read_output(output: RequestOutput) -> int:
    """Counts its tokens. Log-probabilities are built when read, so this reads the samples' and the prompt's last."""
    if output.prompt_logprobs is not None:
        output.prompt_logprobs[-ANSWER_TOKENS:]
    for sample in output.outputs:
        if sample.finish_reason == "error":
            raise LoopserveError(str(sample.stop_reason))
    return sum(len(sample.logprobs or sample.token_ids) for sample in output.outputs)


def replay(engine: Engine, requests: Sequence[Request], arrivals: Sequence[float]) -> list[list[float]]:
    """Submits each request at its time. Returns the times at which each got new tokens, in seconds from the start."""
    engine.reset_prefix_cache()
    times: list[list[float]] = [[] for _ in requests]
    start, submitted = time.perf_counter(), 0
    while submitted < len(requests) or engine.has_unfinished_requests():
        if not engine.has_unfinished_requests():
            time.sleep(max(start + arrivals[submitted] - time.perf_counter(), 0))
        due = bisect_right(arrivals, time.perf_counter() - start)
        for index in range(submitted, due):
            engine.add_request(str(index), *requests[index])
        submitted, outputs = due, engine.step()
        for output in outputs:
            times[int(output.request_id)].append(time.perf_counter() - start)
            if output.outputs[0].finish_reason == "error":
                raise LoopserveError(str(output.outputs[0].stop_reason))
    return times


def replay_seconds(run: list[list[float]]) -> float:
    """From the start of a replay to its last token."""
    return max(times[-1] for times in run)


def token_gaps(run: list[list[float]]) -> list[float]:
    """The seconds from each of a replay's tokens to its request's next."""
    return [later - earlier for times in run for earlier, later in pairwise(times)]


def interleaved(
    engine: Engine, variants: Mapping[str, Sequence[Request]], concurrency: int, repeats: int
) -> dict[str, list[Timing]]:
    """Runs the variants in turn, so that a drift in the device's speed affects all alike."""
    runs: dict[str, list[Timing]] = {name: [] for name in variants}
    for name in list(variants) * repeats:
        runs[name].append(run(engine, variants[name], concurrency))
    return runs


def median_rate(runs: Iterable[Timing]) -> float:
    return median(each.rate for each in runs)


def median_run(runs: Sequence[T], key: Callable[[T], float]) -> T:
    """The run with the median `key`. Of two in the middle, it is the lower."""
    return sorted(runs, key=key)[(len(runs) - 1) // 2]
