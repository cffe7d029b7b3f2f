"""Counts the differences between outputs and their references."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest

from loopserve.outputs import CompletionOutput, Logprob, LoopOutput, RequestOutput
from loopserve.verify.reference import Reference

CPU_TOLERANCE = 1e-3

Top = Mapping[int, Logprob] | None


@dataclass
class Differences:
    tolerance: float
    compared: int = 0
    """The number of output tokens compared."""
    tokens: int = 0
    exits: int = 0
    logprobs: int = 0
    """Differing log-probabilities of sampled tokens, alternatives and prompts, and per-loop outputs.

    They are counted up to where a sample diverges.
    """
    endings: int = 0
    """Samples with the same tokens but a different text or reason for stopping."""
    ties: int = 0
    """Samples that diverged from the reference at a near tie. They are compared up to there."""
    largest_gap: float = 0.0
    cases: dict[str, None] = field(default_factory=dict)
    """The names of the cases that differed."""

    @property
    def total(self) -> int:
        return self.tokens + self.exits + self.logprobs + self.endings

    def add(self, name: str, output: RequestOutput, reference: Reference) -> None:
        before = self.total
        for sample, wanted in zip(output.outputs, reference.output.outputs, strict=True):
            self._sample(sample, wanted, reference)
        if output.outputs[0].token_ids:  # scores come with the first token
            self._tops(output.prompt_logprobs or (), reference.output.prompt_logprobs or ())
        if self.total > before:
            self.cases[name] = None

    def _sample(self, sample: CompletionOutput, wanted: CompletionOutput, reference: Reference) -> None:
        cancelled = sample.finish_reason == "abort"
        end = len(sample.token_ids) if cancelled else None
        tokens = _unequal(sample.token_ids, wanted.token_ids[:end])
        exits = _unequal(sample.exit_depths, wanted.exit_depths[:end])
        self.compared += len(sample.token_ids)
        if tokens or exits:
            end = min(tokens + exits)
            near = reference.near_ties.exits if end in exits else reference.near_ties.tokens
            if (sample.index, end) in near:
                self.ties += 1
            else:
                self.tokens += len(tokens)
                self.exits += len(exits)
        elif not cancelled:
            self.endings += _ending(sample) != _ending(wanted)
        for logprob, expected in zip(sample.token_logprobs[:end], wanted.token_logprobs[:end], strict=True):
            self.logprobs += self._beyond(abs(logprob - expected))
        self._tops((sample.logprobs or [])[:end], (wanted.logprobs or [])[:end])
        for loops in zip((sample.loop_outputs or [])[:end], (wanted.loop_outputs or [])[:end], strict=True):
            for pair in zip(*loops, strict=True):
                self._loop(*pair)

    def _loop(self, found: LoopOutput, wanted: LoopOutput) -> None:
        self._tops([found.logprobs], [wanted.logprobs])
        self.logprobs += self._beyond(abs((found.exit_signal or 0) - (wanted.exit_signal or 0)))
        if found.hidden_state is not None and wanted.hidden_state is not None:
            self.logprobs += self._beyond(float((found.hidden_state - wanted.hidden_state).abs().max()))

    def _tops(self, found: Sequence[Top], wanted: Sequence[Top]) -> None:
        for top, expected in zip_longest(found, wanted):
            if top and expected:
                gap = max(_gap(top, expected), _gap(expected, top))
                self.logprobs += self._beyond(gap) or (not self.tolerance and top != expected)
            else:
                self.logprobs += top != expected

    def _beyond(self, gap: float) -> bool:
        gap = math.inf if math.isnan(gap) else gap
        self.largest_gap = max(self.largest_gap, gap)
        return gap > self.tolerance


def _unequal(found: Sequence[int], wanted: Sequence[int]) -> list[int]:
    return [at for at, (value, expected) in enumerate(zip_longest(found, wanted)) if value != expected]


def _ending(sample: CompletionOutput) -> tuple[object, ...]:
    return sample.text, sample.finish_reason, sample.stop_reason


def _gap(top: Mapping[int, Logprob], other: Mapping[int, Logprob]) -> float:
    """The largest difference. A token that `other` lacks may have tied for last, so the nearest value there is used."""
    return max(
        min(abs(entry.logprob - match.logprob) for match in ([other[token]] if token in other else other.values()))
        for token, entry in top.items()
    )
