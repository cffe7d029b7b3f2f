"""Hands the tokens of a finished tick to their samples."""

import math
from collections.abc import Iterator
from typing import cast

import numpy as np

from loopserve.engine.logprobs import RawLogprobs
from loopserve.engine.loop_outputs import LazyLoopOutputs
from loopserve.engine.request import Sample
from loopserve.planning.plan import READ
from loopserve.scheduler.prompt_scores import fill, joined
from loopserve.scheduler.sequence import ScheduledTick
from loopserve.text.matcher import Matcher
from loopserve.worker.pinned import TickResults

NOT_FINITE = "the model's logits are not finite: its weights hold NaN or infinity, or overflow this dtype"
NO_TOKEN_LEFT = "structured_outputs allows no token here that allowed_token_ids and min_tokens also allow"


def process_outputs(tick: ScheduledTick, results: TickResults, version: int) -> Iterator[Sample]:
    """Yields a sample for each token that it gets. The caller removes a finished one before asking for the next."""
    count, decoding = int(results.logit_rows), tick.decode_rows
    columns = (column[:count].tolist() for column in (results.row, results.token, results.logprob, results.loops_run))
    for entry in results.loop_entries():
        if (running := tick.owner(int(entry[1]))) is not None:
            running.loop_entries.append(entry)
    # The other rows have drawn a draft, which stays on the device, or have only been read out.
    has_token = (results.outcome[:decoding] > 0).tolist()
    has_token += (tick.prefill.tasks != READ).tolist() if len(tick.prefill.slot) else ()
    if tick.new_scores:
        _store_prompt_scores(tick, results)
    for index, (row, token, logprob, passes) in enumerate(zip(*columns, strict=True)):
        if not has_token[row] or (running := tick.owner(row)) is None:
            continue
        sample = cast(Sample, running.sequence)
        group, prefill_row = sample.group, row - decoding
        if row < decoding:
            place = sample.generated
        else:
            place = int(tick.prefill.position[prefill_row]) + 1 - len(group.prompt)
            passes = int(tick.prefill.loops[prefill_row])
        if place < 0:
            continue
        if place == 0 and running.prompt_scores:
            sample.request.prompt_scores = scores = joined(running.prompt_scores)
            logprob = math.nan if np.isnan(scores["logprob"]).any() else logprob
        if math.isnan(logprob):
            sample.finish("error", NOT_FINITE)
            yield sample
            continue
        loops = group.passes.loops_in(passes)
        if sample.matcher is not None and not _was_allowed(sample, sample.matcher, token):
            sample.finish("error", NO_TOKEN_LEFT)
            yield sample
            continue
        top = None if group.params.logprobs is None else _raw_logprobs(results, index, group.params.logprobs)
        if sample.data.loop_outputs is not None:
            del running.loop_entries[loops - 1 : -1]  # a row that waited for its mask reports again
            cast(LazyLoopOutputs, sample.data.loop_outputs).append(token, running.loop_entries)
            running.loop_entries = []
        running.scores[place] = token, loops, logprob, version, top
        while (result := running.scores.pop(sample.generated, None)) is not None:
            sample.append(*result)
            yield sample


def _store_prompt_scores(tick: ScheduledTick, results: TickResults) -> None:
    row = results.row[: int(results.logit_rows)] - tick.decode_rows
    logit_row, source = (row >= 0).nonzero()[0], results._asdict()
    slot, scored = tick.prefill.slot[row[logit_row]], tick.prefill.position[row[logit_row]] + 1
    for own in tick.new_scores.keys() & set(slot.tolist()):
        start, table = tick.new_scores[own]
        in_prompt = (slot == own) & (scored < start + len(table))
        fill(table, scored[in_prompt] - start, source, logit_row[in_prompt])


def _was_allowed(sample: Sample, matcher: Matcher, token: int) -> bool:
    """If the mask and the other settings together leave no token, the device draws one that breaks any of them."""
    params = sample.group.params
    if sample.generated < params.min_tokens and token in sample.group.stop_tokens:
        return False
    in_grammar = token == matcher.forced[0][0] if matcher.forced else matcher.allows(token)
    return in_grammar and (params.allowed_token_ids is None or token in params.allowed_token_ids)


def _raw_logprobs(results: TickResults, index: int, count: int) -> RawLogprobs:
    drawn = int(results.token[index]), float(results.logprob[index]), int(results.rank[index])
    return *drawn, *results.top_tokens[index, :count].tolist(), *results.top_logprobs[index, :count].tolist()
