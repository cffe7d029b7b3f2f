"""Reads the file of prompts, and deals its rows out in steps and micro-batches."""

import argparse
import itertools
import random
from collections.abc import Iterator, Sequence
from typing import Any, Generic, Protocol, TypeVar

from loopserve import ConfigError, SamplingParams
from loopserve.batch.job import Job
from loopserve.batch.prompt_files import read_entries
from loopserve.batch.prompt_rows import QUESTION_COLUMNS, Columns


class Row(Protocol):
    @property
    def prompt(self) -> Any: ...


class Measured(Protocol):
    @property
    def length(self) -> int:
        """In tokens, with the prompt."""


R = TypeVar("R", bound=Row)
M = TypeVar("M", bound=Measured)


def read_job(args: argparse.Namespace, params: SamplingParams, has_answers: bool = True) -> Job:
    """Reads --data as `loopserve eval --input` does. Without answers, each row keeps all its columns."""
    answer, keep = (args.answer_column, []) if has_answers else (None, ["*"])
    columns = Columns(args.prompt_column, keep, answer=answer, usual=QUESTION_COLUMNS, ignore=args.ignore_column or ())
    entries, chat = (
        read_entries(args.data, columns, args.input_format, args.encoding),
        args.chat or args.system is not None,
    )
    return Job(entries, params, chat, system=args.system, skip_bad_rows=args.skip_bad_rows, model_names=[args.model])


class Epochs(Generic[R]):
    """Holds some rows out, and gives the others in a new order for each epoch."""

    def __init__(self, rows: Sequence[R], description: str, most_held_out: int, args: argparse.Namespace) -> None:
        count = min(most_held_out, len(rows) // 10) if args.held_out is None else args.held_out
        self.held_out = random.Random("held out").sample(rows, min(count, len(rows)))
        unseen = {repr(each.prompt) for each in self.held_out}  # a file may have a prompt twice
        self._rows, self._seed = [each for each in rows if repr(each.prompt) not in unseen], args.seed
        if not self._rows:
            raise ConfigError(f"holding out {count} of the {len(rows)} rows leaves no prompt. Lower --held-out")
        print(f"{description}: {len(self._rows):,} to train on, {len(self.held_out):,} held out")

    def draw(self, count: int, done: int, rng: object = None) -> list[R]:
        """The next rows, after `done` others. The order depends only on the seed."""
        epoch, start = divmod(done, len(self._rows))
        return list(itertools.islice(self._epochs_from(epoch), start, start + count))

    def _epochs_from(self, first: int) -> Iterator[R]:
        for epoch in itertools.count(first):
            yield from random.Random(f"{self._seed} {epoch}").sample(self._rows, len(self._rows))


def micro_batches(samples: Sequence[M], limit: int) -> Iterator[list[M]]:
    """As few as fit, since each call of the model has a fixed cost. A sample above the limit goes alone."""
    batch: list[M] = []
    tokens = 0
    for each in samples:
        if batch and tokens + each.length > limit:
            yield batch
            batch, tokens = [], 0
        batch.append(each)
        tokens += each.length
    if batch:
        yield batch
