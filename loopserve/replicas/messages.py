"""What travels between the caller's process and a replica."""

from typing import NamedTuple

from loopserve.engine.logprobs import Entries
from loopserve.errors import LoopserveError
from loopserve.outputs import EngineStats, FinishReason, Logprob, SampleData
from loopserve.plan import SequenceGroup


class WorkOrder(NamedTuple):
    """One round of work. A request is known by its serial number."""

    groups: dict[int, tuple[SequenceGroup, set[int]]]
    """Each with the samples that are wanted: all, unless some had finished on a replica that is lost."""
    aborts: list[int]
    shares: bool
    """Another replica is short of work, so hand back half of what has not started."""


class SampleResult(NamedTuple):
    """A finished sample. Nothing less is sent, so no sample is ever joined from the work of two replicas."""

    number: int
    sample: int
    data: SampleData
    logprobs: Entries | None
    """Taken out of `data`, as plain numbers: building and pickling objects would keep the GPU waiting."""
    finish_reason: FinishReason
    stop_reason: int | str | None
    cached_tokens: int | None
    prompt_logprobs: dict[int, dict[int, Logprob]]


class ReplicaStatus(NamedTuple):
    is_suspended: bool
    weights_complete: bool
    refusal: LoopserveError | None
    """Why it cannot generate now."""
    stats: EngineStats


class WorkReport(NamedTuple):
    """The answer to a `WorkOrder`."""

    results: list[SampleResult]
    handed_back: list[int]
    status: ReplicaStatus
