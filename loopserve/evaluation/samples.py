"""What an evaluation asks of the engine, and what it keeps of each answer."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

from loopserve.batch.identity import json_digest
from loopserve.batch.job import is_scored, prompt_fields
from loopserve.evaluation.endings import Ending
from loopserve.evaluation.settings import SWEPT
from loopserve.outputs import CompletionOutput
from loopserve.sampling_params import SamplingParams


class Query(NamedTuple):
    prompt: Any
    params: SamplingParams
    ending: Ending = Ending()


class Sample(NamedTuple):
    """A finished sample, in plain values that a journal can hold."""

    text: str
    token_ids: list[int]
    exit_depths: list[int]
    finish_reason: str
    logprob: float
    """The sum over its tokens."""
    likeliest: int | None
    """How many of its tokens were the model's first choice. Only a scored completion has this."""
    error: str | None

    @property
    def is_cut(self) -> bool:
        """Whether `max_tokens` or the context ended it before the model did."""
        return self.finish_reason == "length" and self.likeliest is None

    @classmethod
    def of(cls, sample: CompletionOutput, query: Query) -> Self:
        likeliest = None
        if is_scored(query.prompt):
            ranked = zip(sample.token_ids, sample.logprobs or (), strict=True)
            likeliest = sum(position[token].rank == 1 for token, position in ranked)
        error = str(sample.stop_reason) if sample.finish_reason == "error" else None
        text, is_stopped = query.ending.trim(sample.text, sample.token_ids)
        reason = "stop" if is_stopped and error is None else str(sample.finish_reason)
        return cls(text, sample.token_ids, sample.exit_depths, reason, sample.cumulative_logprob, likeliest, error)


Run: TypeAlias = Callable[[Sequence[Query]], list[list[Sample]]]
"""Runs queries, and returns the samples of each."""


def scoring_query(prompt: Any, completion: str | list[int], params: SamplingParams) -> Query:
    """Forces the completion's tokens. Of `params`, only what decides the loops is kept."""
    kept = {name: getattr(params, name) for name in (*SWEPT, "exit_delay")}
    return Query({**prompt_fields(prompt), "completion": completion}, SamplingParams(logprobs=0, seed=0, **kept))


def is_greedy(params: SamplingParams) -> bool:
    return params.temperature == 0 or params.top_k == 1 or params.min_p == 1


def prompt_seeds(prompts: Iterable[Any], salt: int = 0) -> Iterator[int]:
    """A seed for each prompt, whatever other prompts are run beside it. Each copy of a prompt gets another."""
    copies: Counter[str] = Counter()
    for prompt in prompts:
        key = digest(prompt)
        copies[key] += 1
        yield int(digest([salt, key, copies[key]]), 16)


def digest(values: object) -> str:
    """64 bits, in hexadecimal."""
    return json_digest([values])[:16]


def mean_loops(samples: Iterable[Sample]) -> float | None:
    """Leaves out each sample's first depth, which is the prompt's. None if no sample has a second token."""
    loops = positions = 0
    for sample in samples:
        loops += sum(sample.exit_depths[1:])
        positions += len(sample.exit_depths[1:])
    return loops / positions if positions else None
