"""What grpo.py trains on: the demo's sums, or a file of prompts and answers."""

import argparse
import itertools
import math
import random
import runpy
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any, NamedTuple, Protocol

from common.data import Epochs, read_job
from common.loops import mean_loops
from sums import Sum, draw_sum, draw_sums

from loopserve import LLM, CompletionOutput, ConfigError, RequestOutput, SamplingParams
from loopserve.batch.job import Job
from loopserve.batch.prompt_rows import PromptEntry
from loopserve.evaluation.endings import Ending
from loopserve.evaluation.generation import generate
from loopserve.evaluation.row_source import RowSource
from loopserve.evaluation.samples import Query, Sample
from loopserve.evaluation.settings import Setting
from loopserve.evaluation.sums import MAX_ANSWER_TOKENS
from loopserve.evaluation.workloads import Question, Questions

HELD_OUT = 500


class Problem(NamedTuple):
    prompt: Any
    params: SamplingParams
    """What belongs to this prompt, such as the length of its answers."""
    reward: Callable[[CompletionOutput], float]
    """0 for a wrong answer and 1 for a right one, unless it is the user's."""
    ending: Ending = Ending()
    """Where its answers end, apart from the end of the turn."""


class Task(Protocol):
    held_out: list[Problem]

    def draw(self, count: int, done: int, rng: random.Random) -> list[Problem]:
        """The next problems to train on, after `done` others."""


class Sums:
    """Fresh sums at every step. The whole working must be right."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._max_numbers = args.max_numbers
        sums = draw_sums(HELD_OUT if args.held_out is None else args.held_out, random.Random("held out"))
        self._unseen = set(sums)
        self.held_out = [self._problem(each, MAX_ANSWER_TOKENS) for each in sums]

    def draw(self, count: int, done: int, rng: random.Random) -> list[Problem]:
        fresh = (each for each in iter(lambda: draw_sum(rng, self._max_numbers), None) if each not in self._unseen)
        # Anything longer than the answer and EOS is wrong already.
        return [self._problem(each, len(each.answer) + 1) for each in itertools.islice(fresh, count)]

    def _problem(self, each: Sum, max_tokens: int) -> Problem:
        return Problem(each.prompt, SamplingParams(max_tokens=max_tokens), each.solved_by)


class RewardedRows(NamedTuple):
    """The rows of a file, and the user's function that rewards their samples."""

    job: Job
    function: Callable[[CompletionOutput, dict[str, Any]], object]

    def reward(self, entry: PromptEntry, sample: CompletionOutput) -> float:
        value = self.function(sample, {**entry.carried, "prompt": entry.messages or entry.text or entry.token_ids})
        if not (isinstance(value, Real) and math.isfinite(value)):
            raise ConfigError(f"--reward must return a finite number, and returned {value!r} for {entry.origin}")
        return float(value)


def read_rows(args: argparse.Namespace) -> RowSource | RewardedRows:
    """Reads the file, and runs the checks that need no model."""
    job = read_job(args, SamplingParams(max_tokens=args.max_tokens, stop=args.stop), has_answers=not args.reward)
    if not args.reward:
        return RowSource(job, args.answer_column, args.match, args.pattern, perplexity=False)
    job.check_rows()
    path, _, name = args.reward.rpartition(":")
    if not path.endswith(".py") or not callable(function := runpy.run_path(path).get(name)):
        raise ConfigError(f"--reward must name a Python file and a function in it, as FILE.py:NAME, got {args.reward}")
    return RewardedRows(job, function)


class Rows(Epochs[Problem]):
    """The rows of a file, graded as by `loopserve eval` or by the user's function."""

    def __init__(self, source: RowSource | RewardedRows, llm: LLM, args: argparse.Namespace) -> None:
        if isinstance(source, RewardedRows):
            tasks, description = source.job.check(llm.engine)[0], f"rewarded by {args.reward}"
            problems = [Problem(each.prompt, each.params, partial(source.reward, each.entry)) for each in tasks]
        else:
            (workload,) = source.workloads(llm, Setting(llm.engine.num_loops))
            assert isinstance(workload, Questions)
            description = workload.describe()
            problems = [
                Problem(each.query.prompt, each.query.params, partial(_is_right, each), each.query.ending)
                for each in workload.questions
            ]
        super().__init__(problems, description, HELD_OUT, args)


def _is_right(question: Question, sample: CompletionOutput) -> bool:
    return question.grade(Sample.of(sample, question.query)).correct


def answer(llm: LLM, problems: list[Problem], settings: list[SamplingParams]) -> list[RequestOutput]:
    """Samples for each problem, which end where those of `loopserve eval` do."""
    pairs = zip(problems, settings, strict=True)
    return generate(llm, [Query(each.prompt, params, each.ending) for each, params in pairs])


def grade(llm: LLM, problems: list[Problem], max_loops: int) -> tuple[float, float]:
    """The mean reward of greedy answers, and their mean loops."""
    settings = [replace(each.params, n=1, temperature=0, max_loops=max_loops) for each in problems]
    samples = [output.outputs[0] for output in answer(llm, problems, settings)]
    if cut := sum(sample.finish_reason == "length" for sample in samples):
        print(f"{cut:,} of {len(samples):,} held-out answers were cut off by --max-tokens", file=sys.stderr)
    right = sum(each.reward(sample) for each, sample in zip(problems, samples, strict=True))
    return right / len(problems), mean_loops(samples)
