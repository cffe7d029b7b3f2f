"""Hands the tokens of a finished tick to their samples."""

import math
from collections.abc import Iterator
from typing import cast

from loopserve.engine.logprobs import RawLogprobs, build_logprobs
from loopserve.engine.loop_outputs import LazyLoopOutputs
from loopserve.engine.request import Sample
from loopserve.planning.plan import READ
from loopserve.scheduler.sequence import ScheduledTick
from loopserve.text import Tokenizer
from loopserve.text.matcher import Matcher
from loopserve.worker.pinned import TickResults

NOT_FINITE = "the model's logits are not finite: its weights hold NaN or infinity, or overflow this dtype"
NO_TOKEN_LEFT = "structured_outputs allows no token here that allowed_token_ids and min_tokens also allow"


def process_outputs(
    tick: ScheduledTick, results: TickResults, version: int, tokenizer: Tokenizer | None
) -> Iterator[Sample]:
    """Yields a sample for each token that it gets. The caller removes a finished one before asking for the next."""
    count, decoding = int(results.logit_rows), tick.decode_rows
    columns = (column[:count].tolist() for column in (results.row, results.token, results.logprob, results.loops_run))
    for entry in results.loop_entries():
        if (running := tick.owner(int(entry[1]))) is not None:
            running.loop_entries.append(entry)
    # The other rows have drawn a draft, which stays on the device, or have only been read out.
    has_token = (results.outcome[:decoding] > 0).tolist()
    has_token += (tick.prefill.tasks != READ).tolist() if len(tick.prefill.slot) else ()
    for index, (row, token, logprob, passes) in enumerate(zip(*columns, strict=True)):
        if not has_token[row] or (running := tick.owner(row)) is None:
            continue
        sample = cast(Sample, running.sequence)
        group, prefill_row = sample.group, row - decoding
        if math.isnan(logprob):
            sample.finish("error", NOT_FINITE)
            yield sample
            continue
        if row < decoding:
            place = sample.generated
        else:
            place = int(tick.prefill.position[prefill_row]) + 1 - len(group.prompt)
            passes = int(tick.prefill.loops[prefill_row])
        loops = group.passes.loops_in(passes)
        if place < 0:
            raw = _raw_logprobs(results, index, group.params.prompt_logprobs or 0)
            sample.request.prompt_logprobs[len(group.prompt) + place] = build_logprobs(raw, tokenizer)
            continue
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
