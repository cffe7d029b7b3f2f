"""Hands the picks of a finished tick to their samples."""

import math
from collections.abc import Iterator
from typing import cast

import numpy as np

from loopserve.engine.alternatives import Numbers, spelled_out
from loopserve.engine.request import Sample
from loopserve.runtime.mailbox import Results
from loopserve.scheduling.plan import Plan
from loopserve.tasks import GOES_ON, SCORE
from loopserve.text import Tokenizer

NOT_FINITE = "the model's logits are not finite: its weights hold NaN or infinity, or overflow this dtype"


def deliver(plan: Plan, results: Results, version: int, tokenizer: Tokenizer | None) -> Iterator[Sample]:
    """Yields each sample that has news. The caller removes a finished one before asking for the next."""
    count, live = int(results.picks), len(plan.live)
    columns = (column[:count].tolist() for column in (results.row, results.token, results.logprob))
    guesses = set(np.flatnonzero(results.fates[:live] <= GOES_ON).tolist()) if plan.width > 1 else ()
    for pick, (row, token, logprob) in enumerate(zip(*columns, strict=True)):
        if row in guesses or (tenancy := plan.tenancy(row)) is None:
            continue
        sample = cast(Sample, tenancy.sequence)
        params = sample.job.params
        if math.isnan(logprob):
            sample.finish("error", NOT_FINITE)
        elif row >= live and plan.script.task[row - live] == SCORE:
            position = int(plan.script.position[row - live]) + 1
            sample.request.scores[position] = spelled_out(
                _numbers(results, pick, params.prompt_logprobs or 0), tokenizer
            )
            continue
        else:
            top = None if params.logprobs is None else _numbers(results, pick, params.logprobs)
            loops = int(results.depth[pick]) if row < live else sample.job.max_loops
            sample.append(token, loops - sample.job.prelude, logprob, version, top)
        yield sample


def _numbers(results: Results, pick: int, count: int) -> Numbers:
    own = int(results.token[pick]), float(results.logprob[pick]), int(results.rank[pick])
    return *own, *results.top_tokens[pick, :count].tolist(), *results.top_logprobs[pick, :count].tolist()
