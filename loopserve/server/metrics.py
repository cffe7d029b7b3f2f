"""The Prometheus metrics behind /metrics."""

import collections
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from loopserve.async_llm import AsyncLLM
from loopserve.outputs import FinishReason, RequestOutput

_SECONDS = [digit * 10.0**power for power in range(-3, 3) for digit in (1, 2.5, 5)]


class Metrics(Collector):
    """A request is counted at its first token and at its end, so there is no work for each token."""

    def __init__(self, llm: AsyncLLM, gauges: Callable[[], Iterable[tuple[str, str, int]]]) -> None:
        """`gauges` gives the name, the description and the value of each gauge that is not the engine's."""
        self._llm, self._gauges = llm, gauges
        self._depths = collections.Counter[int]()
        self._registry = registry = CollectorRegistry()

        def seconds(name: str, text: str) -> Histogram:
            return Histogram(f"loopserve_{name}_seconds", text, registry=registry, buckets=_SECONDS)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"loopserve_{name}", text, labels, registry=registry)

        self._first_token = seconds("time_to_first_token", "From a prompt's arrival to its first token.")
        self._per_token = seconds("time_per_output_token", "A prompt's mean time for each token after the first.")
        self._latency = seconds("request_latency", "From a prompt's arrival to its last token.")
        self._prompt_tokens = counter("prompt_tokens", "Tokens of the prompts that have been read.")
        self._generated = counter("generation_tokens", "Tokens of the samples that have ended.")
        samples = counter("samples_finished", "Samples that have ended.", "reason")
        self._samples: dict[str | None, Counter] = {reason: samples.labels(reason) for reason in get_args(FinishReason)}
        self.replies_dropped = counter("replies_dropped", "Replies whose reader stalled for too long.")
        registry.register(self)

    def first_token(self, output: RequestOutput, waited: float) -> None:
        self._first_token.observe(waited)
        self._prompt_tokens.inc(len(output.prompt_token_ids))

    def finished(self, output: RequestOutput, since_arrival: float, since_first_token: float) -> None:
        for sample in output.outputs:
            self._samples[sample.finish_reason].inc()
            self._generated.inc(len(sample.exit_depths))
            self._depths.update(sample.exit_depths[1:])
        if all(sample.finish_reason != "abort" for sample in output.outputs):
            self._latency.observe(since_arrival)
            if (longest := max(len(sample.exit_depths) for sample in output.outputs)) > 1:
                self._per_token.observe(since_first_token / (longest - 1))

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        llm, stats = self._llm, self._llm.stats()
        used = stats.records_total - stats.records_free - stats.records_cached
        for name, text, value in (
            ("engine_up", "0 once the engine has failed.", llm.failure is None),
            ("engine_on_hold", "1 while nothing can run, as in a pause or a sleep.", not llm.is_running),
            ("samples_running", "Samples that have a slot.", stats.slots_used),
            ("samples_waiting", "Samples that wait for a slot.", stats.waiting),
            ("kv_cache_usage_ratio", "The share of the KV pool that requests hold.", used / stats.records_total),
            ("ticks_per_token", "The ticks that a sample has taken for a token, so far.", stats.ticks_per_token),
            ("weight_version", "Weight updates so far.", stats.weight_version),
            *self._gauges(),
        ):
            yield GaugeMetricFamily(f"loopserve_{name}", text, float(value))
        records = GaugeMetricFamily("loopserve_kv_records", "KV of one position at one loop.", labels=["state"])
        for state, count in (("used", used), ("cached", stats.records_cached), ("free", stats.records_free)):
            records.add_metric([state], count)
        yield records
        for name, text, count in (
            ("prefix_cache_queries", "Prompt tokens looked up in the prefix cache.", stats.prefix_queried_tokens),
            ("prefix_cache_hits", "Prompt tokens found in the prefix cache.", stats.prefix_hit_tokens),
            ("preemptions", "Samples that lost their slot for want of KV.", stats.preemptions),
            ("graph_captures", "CUDA graphs captured.", stats.graph_captures),
            ("graph_replays", "Ticks that replayed a graph.", stats.graph_replays),
            ("eager_ticks", "Ticks that ran without a graph.", stats.eager_ticks),
            ("guesses_made", "Draft tokens that were started.", stats.guesses_made),
            ("guesses_accepted", "Draft tokens that were accepted.", stats.guesses_accepted),
            ("decode_ticks", "Ticks launched for each sample after its prompt, added up.", stats.decode_ticks),
            ("decoded_tokens", "Tokens that those ticks gave.", stats.decoded_tokens),
        ):
            yield CounterMetricFamily(f"loopserve_{name}", text, count)
        depths = range(1, llm.engine.loop_limit + 1)
        at_most = [*zip(map(str, map(float, depths)), accumulate(self._depths[depth] for depth in depths), strict=True)]
        yield HistogramMetricFamily(
            "loopserve_exit_depth",
            "Loops behind each token of the samples that have ended, except their first.",
            buckets=[*at_most, ("+Inf", self._depths.total())],
            sum_value=sum(depth * count for depth, count in self._depths.items()),
        )
