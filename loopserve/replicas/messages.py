"""What travels between the caller's process and a replica."""

from dataclasses import dataclass
from typing import NamedTuple

from loopserve.config import Capacity, ModelShape
from loopserve.engine.alternatives import Entries
from loopserve.outputs import FinishReason, Logprob, SampleData
from loopserve.scheduler.sequence import SequenceGroup
from loopserve.text import Tokenizer


class ModelOutline(NamedTuple):
    shape: ModelShape
    exit_threshold: float


@dataclass(frozen=True)
class Outline:
    """The part of a replica's `Machine` that is needed to check requests and show results. It has no tensors."""

    model: ModelOutline
    tokenizer: Tokenizer | None
    eos: frozenset[int]
    capacity: Capacity
    record_bytes: int


class Order(NamedTuple):
    """One round of work. A request goes by a number that is never used again."""

    jobs: dict[int, tuple[SequenceGroup, set[int]]]
    """Each with the samples that are wanted: all, unless some had finished on a replica that is lost."""
    aborts: list[int]
    shares: bool
    """Another replica is short of work, so hand back half of what has not started."""


class Result(NamedTuple):
    """A finished sample. Nothing less is sent, so no sample is ever joined from the work of two replicas."""

    number: int
    sample: int
    data: SampleData
    logprobs: Entries | None
    """Taken out of the transcript, as plain numbers: building and pickling objects would keep the GPU waiting."""
    finish_reason: FinishReason
    stop_reason: int | str | None
    cached_tokens: int | None
    prompt_logprobs: list[dict[int, Logprob] | None] | None


class Report(NamedTuple):
    """The answer to an `Order`."""

    results: list[Result]
    handed_back: list[int]
    waiting: int
    """Samples for which the engine has no room yet."""
