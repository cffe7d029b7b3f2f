"""Hands the picks of a finished tick to their samples."""

import math
from collections.abc import Iterator
from typing import cast

import numpy as np

from loopserve.engine.alternatives import Numbers, spelled_out
from loopserve.engine.request import Sample
from loopserve.scheduler.plan import Plan
from loopserve.tasks import CONTINUES, SCORE
from loopserve.text import Tokenizer
from loopserve.worker.pinned import Results

NOT_FINITE = "the model's logits are not finite: its weights hold NaN or infinity, or overflow this dtype"


def deliver(plan: Plan, results: Results, version: int, tokenizer: Tokenizer | None) -> Iterator[Sample]:
    """Yields each sample that has news. The caller removes a finished one before asking for the next."""
    count, decoding = int(results.logit_rows), len(plan.decode_slots)
    columns = (column[:count].tolist() for column in (results.row, results.token, results.logprob))
    guesses = set(np.flatnonzero(results.outcomes[:decoding] <= CONTINUES).tolist()) if plan.width > 1 else ()
    for logit_row, (row, token, logprob) in enumerate(zip(*columns, strict=True)):
        if row in guesses or (running := plan.running(row)) is None:
            continue
        sample = cast(Sample, running.sequence)
        params = sample.group.params
        if math.isnan(logprob):
            sample.finish("error", NOT_FINITE)
        elif row >= decoding and plan.prefill.task[row - decoding] == SCORE:
            position = int(plan.prefill.position[row - decoding]) + 1
            sample.request.scores[position] = spelled_out(
                _numbers(results, logit_row, params.prompt_logprobs or 0), tokenizer
            )
            continue
        else:
            top = None if params.logprobs is None else _numbers(results, logit_row, params.logprobs)
            loops = int(results.depth[logit_row]) if row < decoding else sample.group.max_loops
            sample.append(token, loops - sample.group.prelude, logprob, version, top)
        yield sample


def _numbers(results: Results, logit_row: int, count: int) -> Numbers:
    own = int(results.token[logit_row]), float(results.logprob[logit_row]), int(results.rank[logit_row])
    return *own, *results.top_tokens[logit_row, :count].tolist(), *results.top_logprobs[logit_row, :count].tolist()
