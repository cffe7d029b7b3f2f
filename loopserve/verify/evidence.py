"""Signs that an arm did what its name says. Without them, finding no difference would prove nothing."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from loopserve.engine import Engine
from loopserve.ops.limits import MIN_SPAN
from loopserve.outputs import CompletionOutput
from loopserve.verify.cases import CONSTRAINT_STEP
from loopserve.verify.load import Observed


class Evidence(NamedTuple):
    holds: Callable[[Observed], object]
    complaint: str


def _samples(seen: Observed) -> list[CompletionOutput]:
    return [sample for _, output in seen.outputs for sample in output.outputs]


def _depths(seen: Observed) -> set[int]:
    return {depth for sample in _samples(seen) for depth in sample.exit_depths[1:]}


def _followed_traces(seen: Observed) -> bool:
    return len(_depths(seen)) > 1 and all(
        sample.exit_depths[1:] == list(case.params.exit_trace or ())[1 : len(sample.exit_depths)]
        for case, output in seen.outputs
        for sample in output.outputs
    )


def _reused(seen: Observed) -> list[bool]:
    """For each continuation, whether the KV of a generated position came from the cache."""
    return [any(case.depths[: output.num_cached_tokens]) for case, output in seen.outputs if case.depths]


def running(count: int) -> Evidence:
    return Evidence(
        lambda seen: seen.most_running >= count, f"{count} samples never ran at once: is the pool too small?"
    )


def cut_at(chunk: int) -> Evidence:
    return Evidence(lambda seen: any(len(case.prompt) > chunk for case, _ in seen.outputs), "no prompt was cut")


MIXED_DEPTHS = Evidence(
    lambda seen: len(_depths(seen)) > 1, "the gate gave every token one depth: try another exit threshold"
)
DELAYED = Evidence(
    lambda seen: 1 < min(_depths(seen), default=0) < max(sample.exit_depths[0] for sample in _samples(seen)),
    "no token exited late and still before the last loop: try an exit threshold that gives sooner exits",
)
REPLAYED = Evidence(_followed_traces, "the exits did not follow the traces")
COLD = Evidence(
    lambda seen: seen.work.prefix_hit_tokens and not any(output.num_cached_tokens for _, output in seen.outputs[:1]),
    "the prefix cache did not start empty and then give hits",
)
WARM = Evidence(
    lambda seen: any(output.num_cached_tokens == len(case.prompt) - 1 for case, output in seen.outputs[:1]),
    "the first prompt was not in the prefix cache",
)
READ_ONCE = Evidence(
    lambda seen: seen.most_running > 1 and any(output.num_cached_tokens >= MIN_SPAN for _, output in seen.outputs),
    "no requests ran together on a long shared prefix",
)
TURN_REUSED = Evidence(lambda seen: any(_reused(seen)[:1]), "the first continuation did not find its earlier turn's KV")
TURN_REBUILT = Evidence(lambda seen: set(_reused(seen)) == {False}, "not every earlier turn was rebuilt")
PREEMPTED = Evidence(lambda seen: seen.work.preemptions, "nothing was preempted")
DRAFTED = Evidence(
    lambda seen: 0 < seen.work.guesses_accepted < seen.work.guesses_made, "drafts were not both accepted and rejected"
)
CANCELLED = Evidence(
    lambda seen: any(sample.finish_reason == "abort" and sample.token_ids for sample in _samples(seen)),
    "no request was cancelled in mid-output",
)
UPDATED = Evidence(
    lambda seen: any(len(sample.weight_versions) > 1 for sample in _samples(seen)), "no update came in mid-output"
)
TEXT_STOP = Evidence(
    lambda seen: any(isinstance(sample.stop_reason, str) for sample in _samples(seen)), "no stop string matched"
)
TOKEN_STOP = Evidence(
    lambda seen: any(isinstance(sample.stop_reason, int) for sample in _samples(seen)), "no stop token was drawn"
)
SHARED_PROMPT = Evidence(lambda seen: seen.work.prefix_hit_tokens, "no samples shared their prompt")
READ_OUT = Evidence(lambda seen: any(sample.loop_outputs for sample in _samples(seen)), "no per-loop outputs came back")
CONSTRAINED = Evidence(
    lambda seen: all(re.fullmatch(f"({CONSTRAINT_STEP})+[0-9]{{0,3}}", sample.text) for sample in _samples(seen)),
    "an output did not follow its regex",
)
SCORED = Evidence(
    lambda seen: any(output.prompt_logprobs and output.outputs[0].logprobs for _, output in seen.outputs),
    "no prompt scores came back",
)


def faults(engine: Engine, seen: Observed) -> Iterator[str]:
    """The checks that every arm must pass, made once the engine is idle again."""
    config, platform, work, stats = engine.config, engine.worker.platform, seen.work, engine.stats()
    if seen.stalled:
        yield "the engine stalled with requests waiting"
    if platform.has_graphs and not config.enforce_eager:
        if work.eager_ticks or not work.graph_replays:
            yield f"{work.eager_ticks} of {work.ticks} ticks ran without a graph"
    elif work.graph_replays:
        yield "graphs were replayed in eager mode"
    if seen.ran_ahead != (config.async_scheduling and max(platform.run_ahead, config.pipeline_parallel_size) > 1):
        yield "the host ran ahead in synchronous mode" if seen.ran_ahead else "the host never ran ahead"
    if lost := stats.records_total - stats.records_free - stats.records_cached:
        yield f"records that did not come back: {lost}"
    if stats.slots_used:
        yield f"slots that did not come back: {stats.slots_used}"
    try:
        engine.audit()
    except AssertionError as error:
        yield f"the audit failed: {error}"
