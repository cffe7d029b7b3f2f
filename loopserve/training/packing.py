"""Lays a batch of samples out as one list of positions, without padding and with each shared prompt once."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from loopserve.planning.plan import Ints
from loopserve.training.inputs import Sample


class Packing(NamedTuple):
    """A position comes after all that it attends to. A sample's last token never runs, so it has no position."""

    sample: Ints  # [position], like the next five: the first sample that has it
    place: Ints  # its index within that sample
    token: Ints
    target: Ints  # the next token
    loops: Ints
    is_prompt: Ints  # 1 if it takes prompt attention, and 0 for decode attention
    tables: list[Ints]  # for each sample, its positions
    scored: Ints  # the positions whose targets are scored
    columns: Ints  # for each of those, the target's index in its sample's row of the result


def pack(samples: Sequence[Sample]) -> Packing:
    prompts: dict[tuple[int, bytes], Ints] = {}
    fields, tables, scored, columns, count = [], [], [], [], 0
    for index, sample in enumerate(samples):
        tokens, depths, loops = np.array(sample.tokens, np.int32), np.array(sample.depths), np.array(sample.loops)
        places = np.flatnonzero(sample.is_scored[1:])
        length = int(places.max(initial=-1)) + 1
        # The position that gives the first generated token is not shared, since each sample has its own target there.
        common = int(np.argmax(depths > 0)) - 1 if length else 0
        key = sample.max_loops, tokens[:common].tobytes()
        shared = prompts.get(key, tokens[:0])
        unshared = np.arange(len(shared), length)
        tables.append(np.concatenate([shared, count + unshared - len(shared)]).astype(np.int32))
        prompts[key], count = tables[-1][:common], count + len(unshared)
        is_prompt = (depths[unshared] == 0) | (depths[unshared + 1] == 0)
        owner = np.full(len(unshared), index)
        fields.append(np.stack([owner, unshared, tokens[unshared], tokens[unshared + 1], loops[unshared], is_prompt]))
        scored.append(tables[-1][places])
        columns.append(places + 1 - sample.prompt_length)
    by_position = np.concatenate(fields, 1).astype(np.int32)
    return Packing(*by_position, tables, np.concatenate(scored), np.concatenate(columns))  # type: ignore[call-arg]


def pack_matrix(tokens: Ints, loops: int) -> Packing:
    """Each row of `tokens` as a prompt of its own, with nothing scored."""
    sample, place = np.indices(tokens.shape, np.int32).reshape(2, -1)
    ones, tables = np.ones_like(place), list(np.arange(tokens.size, dtype=np.int32).reshape(tokens.shape))
    return Packing(sample, place, tokens.ravel(), 0 * ones, loops * ones, ones, tables, ones[:0], ones[:0])
