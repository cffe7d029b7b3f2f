"""Prompts that hold tokens which the model generated in earlier turns.

A position is *generated* if its token and the next one both were. It ran as a decode row, and it is rebuilt as one:
with decode attention, for the loops that the next token's depth gives. Every other position is a prompt position. That
includes a turn's last token, which never ran.
"""

from copy import copy
from dataclasses import replace

import numpy as np

from loopserve.planning.plan import Ints, SequenceGroup
from loopserve.scheduler.prefix_cache import Keys

_TOKEN_BITS = 32


def generated_loops(group: SequenceGroup) -> Ints:
    """For each position of the prompt that prefill computes: its loops if it is generated, and otherwise 0."""
    loops = np.zeros(len(group.prompt) - bool(group.open_turn), np.int32)
    if (depths := group.prompt_depths) is not None:
        loops[: len(depths) - 1] = np.where((depths[:-1] > 0) & (depths[1:] > 0), group.passes.of(depths[1:]), 0)
    return loops


def cache_keys(tokens: Ints, generated: Ints) -> Keys:
    """A prompt position's key is its token. A generated one's has its loops too, so it equals no prompt's."""
    return generated.astype(np.int64) << _TOKEN_BITS | tokens[: len(generated)]


def loops_in_keys(keys: Keys) -> Ints:
    return (keys.astype(np.int64) >> _TOKEN_BITS).astype(np.int32)


def as_preempted(group: SequenceGroup) -> SequenceGroup:
    """A prompt that ends in generated tokens resumes on the device like a preempted request.

    So its last token starts as a decode row, and the penalties count the turn as they did before it was cut.
    """
    if not (count := group.open_turn):
        return group
    params = copy(group.params)
    params.min_tokens += count if params.min_tokens else 0
    if params.prompt_logprobs is not None:  # the device scores the turn as output, and the host takes what it needs
        params.logprobs = max(params.logprobs or 0, params.prompt_logprobs)
    prompt, turn = group.prompt[:-count], group.prompt[-count:]
    return replace(
        group,
        prompt=prompt,
        prompt_depths=None,
        open_turn=0,
        params=params,
        max_tokens=count + group.max_tokens,
        trace=np.concatenate([group.passes.loops_in(generated_loops(group)[len(prompt) :]), group.trace]),
        forced=np.concatenate([turn, group.forced]) if len(group.forced) else group.forced,
    )
