"""What grpo.py trains on: the demo's sums, or a file of prompts and answers."""

import argparse
import itertools
import random
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Protocol

from sums import Sum, draw_sum, draw_sums

from loopserve import LLM, CompletionOutput, ConfigError, RequestOutput, SamplingParams
from loopserve.batch.job import Job
from loopserve.batch.prompt_files import read_entries
from loopserve.batch.prompt_rows import QUESTION_COLUMNS, Columns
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
    """From 0 for a wrong answer to 1 for a right one."""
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


def read_rows(args: argparse.Namespace) -> RowSource:
    """Reads the file as `loopserve eval --input` does, and runs the checks that need no model."""
    chat = args.chat or args.system is not None
    ignored = args.ignore_column or ()
    columns = Columns(args.prompt_column, answer=args.answer_column, usual=QUESTION_COLUMNS, ignore=ignored)
    params = SamplingParams(max_tokens=args.max_tokens, stop=args.stop)
    entries = read_entries(args.data, columns, args.input_format, args.encoding)
    job = Job(entries, params, chat, system=args.system, skip_bad_rows=args.skip_bad_rows, model_names=[args.model])
    return RowSource(job, args.answer_column, args.match, args.pattern, perplexity=False)


class Rows:
    """The rows of a file, in a new order for each epoch, and graded as by `loopserve eval`."""

    def __init__(self, source: RowSource, llm: LLM, args: argparse.Namespace) -> None:
        (workload,) = source.workloads(llm, Setting(llm.engine.num_loops))
        assert isinstance(workload, Questions)
        problems = [
            Problem(each.query.prompt, each.query.params, partial(_is_right, each), each.query.ending)
            for each in workload.questions
        ]
        count = min(HELD_OUT, len(problems) // 10) if args.held_out is None else args.held_out
        self.held_out = random.Random("held out").sample(problems, min(count, len(problems)))
        unseen = {repr(each.prompt) for each in self.held_out}  # a file may have a prompt twice
        self._problems, self._seed = [each for each in problems if repr(each.prompt) not in unseen], args.seed
        if not self._problems:
            raise ConfigError(f"holding out {count} of the {len(problems)} rows leaves no prompt. Lower --held-out")
        print(f"{workload.describe()}: {len(self._problems):,} to train on, {len(self.held_out):,} held out")

    def draw(self, count: int, done: int, rng: random.Random) -> list[Problem]:
        epoch, start = divmod(done, len(self._problems))
        return list(itertools.islice(self._epochs_from(epoch), start, start + count))

    def _epochs_from(self, first: int) -> Iterator[Problem]:
        for epoch in itertools.count(first):
            yield from random.Random(f"{self._seed} {epoch}").sample(self._problems, len(self._problems))


def _is_right(question: Question, sample: CompletionOutput) -> bool:
    return question.grade(Sample.of(sample, question.query)).correct


def answer(llm: LLM, problems: list[Problem], settings: list[SamplingParams]) -> list[RequestOutput]:
    """Samples for each problem, which end where those of `loopserve eval` do."""
    pairs = zip(problems, settings, strict=True)
    return generate(llm, [Query(each.prompt, params, each.ending) for each, params in pairs])


def grade(llm: LLM, problems: list[Problem], max_loops: int) -> tuple[float, float]:
    """The accuracy of greedy answers, and their mean loops."""
    settings = [replace(each.params, n=1, temperature=0, max_loops=max_loops) for each in problems]
    samples = [output.outputs[0] for output in answer(llm, problems, settings)]
    if cut := sum(sample.finish_reason == "length" for sample in samples):
        print(f"{cut:,} of {len(samples):,} held-out answers were cut off, and count as wrong", file=sys.stderr)
    right = sum(each.reward(sample) for each, sample in zip(problems, samples, strict=True))
    return right / len(problems), mean_loops(samples)


def mean_loops(samples: list[CompletionOutput]) -> float:
    """A sample's first depth is the prompt's, so it counts only if no sample has another."""
    depths = [depth for sample in samples for depth in sample.exit_depths[1:]] or samples[0].exit_depths
    return sum(depths) / len(depths)
