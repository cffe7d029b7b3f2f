"""Hands the tokens of a finished tick to their samples."""

import math
from collections.abc import Iterator
from typing import cast

import numpy as np

from loopserve.engine.logprobs import RawLogprobs, build_logprobs
from loopserve.engine.request import Sample
from loopserve.plan import CONTINUES, SCORE
from loopserve.scheduler.sequence import ScheduledTick
from loopserve.text import Tokenizer
from loopserve.worker.pinned import TickResults

NOT_FINITE = "the model's logits are not finite: its weights hold NaN or infinity, or overflow this dtype"


def process_outputs(
    tick: ScheduledTick, results: TickResults, version: int, tokenizer: Tokenizer | None
) -> Iterator[Sample]:
    """Yields a sample for each token that it gets. The caller removes a finished one before asking for the next."""
    count, decoding = int(results.logit_rows), len(tick.decode_slots)
    columns = (column[:count].tolist() for column in (results.row, results.token, results.logprob))
    # A row that gave no final token has drawn a draft, which stays on the device.
    drafts = set(np.flatnonzero(results.outcomes[:decoding] <= CONTINUES).tolist()) if tick.width > 1 else ()
    for index, (row, token, logprob) in enumerate(zip(*columns, strict=True)):
        if row in drafts or (running := tick.owner(row)) is None:
            continue
        sample = cast(Sample, running.sequence)
        params = sample.group.params
        if math.isnan(logprob):
            sample.finish("error", NOT_FINITE)
        elif row >= decoding and tick.prefill.task[row - decoding] == SCORE:
            position = int(tick.prefill.position[row - decoding]) + 1
            raw = _raw_logprobs(results, index, params.prompt_logprobs or 0)
            sample.request.prompt_logprobs[position] = build_logprobs(raw, tokenizer)
            continue
        else:
            top = None if params.logprobs is None else _raw_logprobs(results, index, params.logprobs)
            loops = int(results.loops_run[index]) if row < decoding else sample.group.max_loops
            sample.append(token, loops - sample.group.prelude, logprob, version, top)
        yield sample


def _raw_logprobs(results: TickResults, index: int, count: int) -> RawLogprobs:
    own = int(results.token[index]), float(results.logprob[index]), int(results.rank[index])
    return *own, *results.top_tokens[index, :count].tolist(), *results.top_logprobs[index, :count].tolist()
