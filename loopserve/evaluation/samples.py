"""What an evaluation asks of the engine, and what it keeps of each answer."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self, TypeAlias

from loopserve.outputs import CompletionOutput
from loopserve.params import SamplingParams


class Query(NamedTuple):
    prompt: Any
    params: SamplingParams


class Sample(NamedTuple):
    """A finished sample, in plain values that a journal can hold."""

    text: str
    token_ids: list[int]
    exit_depths: list[int]
    finish_reason: str
    logprob: float
    """Of all its tokens together."""
    likeliest: int | None
    """How many of its tokens were the model's first choice. Only a scored completion has this."""
    error: str | None

    @classmethod
    def of(cls, sample: CompletionOutput, scored: bool) -> Self:
        likeliest = None
        if scored:
            ranked = zip(sample.token_ids, sample.logprobs or (), strict=True)
            likeliest = sum(position[token].rank == 1 for token, position in ranked)
        error = str(sample.stop_reason) if sample.finish_reason == "error" else None
        reason = str(sample.finish_reason)
        return cls(
            sample.text, sample.token_ids, sample.exit_depths, reason, sample.cumulative_logprob, likeliest, error
        )


Run: TypeAlias = Callable[[Sequence[Query]], list[list[Sample]]]
"""Runs queries, and returns the samples of each."""


def is_scored(query: Query) -> bool:
    return isinstance(query.prompt, dict) and "completion" in query.prompt


def scoring_query(prompt: Any, completion: str | list[int], params: SamplingParams) -> Query:
    """Forces the completion's tokens. Of `params`, only what decides the loops is kept."""
    loops = ("exit_rule", "exit_threshold", "min_loops", "max_loops", "exit_delay")
    kept = {name: getattr(params, name) for name in loops}
    fields = {"prompt": prompt} if isinstance(prompt, str) else prompt
    own = SamplingParams(logprobs=0, seed=0)
    return Query({**fields, "completion": completion}, replace(own, **kept))


def mean_loops(samples: Iterable[Sample]) -> float | None:
    """Each sample's first depth is the prompt's, and is left out. None if that leaves nothing."""
    loops = positions = 0
    for sample in samples:
        loops += sum(sample.exit_depths[1:])
        positions += len(sample.exit_depths[1:])
    return loops / positions if positions else None
