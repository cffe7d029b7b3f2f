"""The things that a sweep grades: questions with answers, and texts to predict."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple, Protocol

from loopserve.batch.messages import count
from loopserve.evaluation.answers import NO_ANSWER, Matcher
from loopserve.evaluation.intervals import Interval, normal_interval, wilson_interval
from loopserve.evaluation.math_grader import Verdict
from loopserve.evaluation.samples import Query, Run, Sample, mean_loops, prompt_seeds
from loopserve.evaluation.settings import Setting
from loopserve.evaluation.votes import majority_at, pass_at, sample_counts
from loopserve.sampling_params import SamplingParams

Record = dict[str, Any]


@dataclass(frozen=True)
class Grade:
    """A workload's result under one setting."""

    metric: str
    value: float
    interval: Interval | None
    accuracy: float | None
    records: list[Record]
    """One for each sample. Those that can be right or wrong have `extracted` and `correct`."""
    extra: Mapping[str, Any] = field(default_factory=dict)
    truncated_contexts: int = 0
    """The prompts that lost their start, and the texts that were scored in several windows."""
    higher_is_better: bool = True


class Workload(Protocol):
    @property
    def task(self) -> str | None:
        """Its name in lm-eval."""

    def describe(self) -> str: ...

    def grade(self, setting: Setting, run: Run) -> Grade: ...


class Question(NamedTuple):
    query: Query
    matcher: Matcher
    expected: Sequence[str]
    """Any of these is right."""
    record: Record
    """What identifies it in the results."""

    def grade(self, sample: Sample) -> Verdict:
        answer = self._answer(sample)
        return NO_ANSWER if answer is None else self.matcher.grade(answer, self.expected)

    def equal_answers(self, samples: Sequence[Sample]) -> list[list[int]]:
        """The indexes of the samples that give each answer."""
        return self.matcher.equal_answers(list(map(self._answer, samples)), self.expected)

    def _answer(self, sample: Sample) -> str | None:
        """A sample that was cut off, failed, or never left its thought has no answer."""
        return self.query.ending.answer(sample.text, sample.token_ids) if sample.finish_reason == "stop" else None


@dataclass(frozen=True)
class Questions:
    questions: Sequence[Question]
    task: None = None

    def describe(self) -> str:
        words = {"exact": "exactly", "number": "as mathematics", "pattern": "by the pattern"}
        modes = {question.matcher.mode_for(each) for question in self.questions for each in question.expected}
        how = " or ".join(sorted(words[mode] for mode in modes))
        return f"{count(len(self.questions), 'prompt')}, with answers compared {how}"

    def grade(self, setting: Setting, run: Run) -> Grade:
        seeds = prompt_seeds(question.query.prompt for question in self.questions)
        queries = [
            question.query._replace(params=setting.apply(_seeded(question.query.params, seed)))
            for question, seed in zip(self.questions, seeds, strict=True)
        ]
        graded, votes = [], []
        has_votes = any(query.params.n > 1 for query in queries)
        for question, samples in zip(self.questions, run(queries), strict=True):
            graded.append(own := [self._record(question, index, sample) for index, sample in enumerate(samples)])
            if has_votes:  # right after the grades, whose answers the grader still remembers
                votes.append([[own[at]["correct"] for at in group] for group in question.equal_answers(samples)])
        right, totals = [sum(record["correct"] for record in group) for group in graded], list(map(len, graded))
        accuracy, records = sum(right) / sum(totals), [record for group in graded for record in group]
        extra: Record = {"correct": sum(right), "no_answer": sum(not record["extracted"] for record in records)}
        extra["grading_timeouts"] = sum(record["grading_timed_out"] for record in records)
        if has_votes:
            extra |= _by_samples(right, votes, totals)
        return Grade("accuracy", accuracy, wilson_interval(right, totals), accuracy, records, extra)

    def _record(self, question: Question, index: int, sample: Sample) -> Record:
        verdict = question.grade(sample)
        return question.record | {
            "sample_index": index,
            "text": sample.text,
            "extracted": verdict.extracted,
            "correct": verdict.correct,
            "grading_timed_out": verdict.timed_out,
            "mean_loops": mean_loops([sample]),
            "finish_reason": sample.finish_reason,
            "error": sample.error,
            "token_ids": sample.token_ids,
            "exit_depths": sample.exit_depths,
        }


class Text(NamedTuple):
    windows: Sequence[Query]
    """Scoring queries that together predict the text."""
    record: Record


@dataclass(frozen=True)
class Texts:
    """Perplexity for each token. Accuracy is the share of tokens that were the model's first choice."""

    texts: Sequence[Text]
    task: None = None

    def describe(self) -> str:
        return count(len(self.texts), "text")

    def grade(self, setting: Setting, run: Run) -> Grade:
        queries = [each._replace(params=setting.apply(each.params)) for text in self.texts for each in text.windows]
        results, records = iter(run(queries)), []
        for text in self.texts:
            samples = [next(results)[0] for _ in text.windows]
            tokens, logprob = sum(len(each.token_ids) for each in samples), sum(each.logprob for each in samples)
            error = next((each.error for each in samples if each.error), None)
            scores: Record = {
                "tokens": tokens,
                "logprob": math.nan if error else logprob,
                "perplexity": math.nan if error else _exp(-logprob / tokens),
                "likeliest_tokens": sum(each.likeliest or 0 for each in samples),
                "mean_loops": mean_loops(samples),
                "error": error,
                "exit_depths": [depth for each in samples for depth in each.exit_depths],
            }
            records.append(text.record | scores)
        losses, totals = [-record["logprob"] for record in records], [max(record["tokens"], 1) for record in records]
        perplexity, bounds = _exp(sum(losses) / sum(totals)), normal_interval(losses, totals)
        interval = None if bounds is None else (max(1.0, _exp(bounds[0])), _exp(bounds[1]))
        accuracy = sum(record["likeliest_tokens"] for record in records) / sum(totals)
        cut = sum(len(text.windows) > 1 for text in self.texts)
        return Grade("perplexity", perplexity, interval, accuracy, records, {"perplexity": perplexity}, cut, False)


def _by_samples(right: Sequence[int], votes: Sequence[Sequence[Sequence[bool]]], totals: Sequence[int]) -> Record:
    """The means over the prompts. Rows may have their own n, so k goes up to the least of those."""
    counts = sample_counts(min(totals))
    return {
        "pass_at_n": fmean(map(bool, right)),
        "majority_at_n": fmean(map(majority_at, totals, votes, totals)),
        "k": counts,
        "pass_at_k": [fmean(map(partial(pass_at, k), right, totals)) for k in counts],
        "majority_at_k": [fmean(map(partial(majority_at, k), votes, totals)) for k in counts],
    }


def _seeded(params: SamplingParams, seed: int) -> SamplingParams:
    """Every setting draws from the same noise, so that only the loops can change an answer."""
    return replace(params, seed=seed) if params.seed is None else params


def _exp(value: float) -> float:
    return math.inf if value > 700 else math.exp(value)
