"""The hidden state and gate value of the rows after every loop, for comparing KV layouts."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from loopserve.engine import Engine
from loopserve.planning.plan import NOTHING
from loopserve.verify.cases import Case
from loopserve.verify.load import Work


class States(NamedTuple):
    rows: dict[tuple[int, int, int], Tensor]
    """Maps (noise key of the sample, position, depth) to the hidden state followed by the gate's logit."""
    rows_per_depth: tuple[int, ...]


def record_states(engine: Engine, cases: Sequence[Case]) -> States:
    """The engine must be synchronous. Each case runs with n=1, since further samples may share their prompt's rows."""
    before, state = engine.stats(), engine.worker.runner.state
    for index, case in enumerate(cases):
        params = replace(case.params, n=1)
        engine.add_request(str(index), case.request(f"states {index}"), params)
    found: dict[tuple[int, int, int], Tensor] = {}
    owners: dict[int, int] = {}  # kept after a sample ends, because its last tick is read after that
    while engine.has_unfinished_requests():
        engine.step()
        owners |= {running.slot: sequence.noise_key for sequence, running in engine.scheduler.running.items()}
        with engine.worker.platform.active():
            count, rows = int(state.counts.computed), state.rows
            wanted = (rows.exited[:count] == 0) & (rows.depth[:count] >= state.has_coda)
            # A prompt row without a task may skip the end of its last loop, depending on where its chunk ends.
            prompts = slice(int(state.counts.prompt_start), count)
            wanted[prompts] &= (rows.ends[prompts] == 0) | (rows.task[prompts] != NOTHING)
            ran = wanted.nonzero()[:, 0]
            states = state.hidden[rows.hidden_row[ran]]
            values = torch.cat([states, (state.change if state.has_coda else state.gate)[ran, None]], 1).cpu()
            places = torch.stack([rows.slot[ran], rows.position[ran], rows.depth[ran]], 1).tolist()
        found |= {(owners[slot], at, depth): row for (slot, at, depth), row in zip(places, values, strict=True)}
    return States(found, Work.between(before, engine.stats()).rows_per_depth)


def state_faults(found: States, wanted: States, tolerance: float) -> Iterator[str]:
    if found.rows_per_depth != wanted.rows_per_depth or found.rows.keys() != wanted.rows.keys():
        yield f"the layouts computed different rows: {found.rows_per_depth} and {wanted.rows_per_depth} per depth"
        return
    values, expected = (torch.stack([states.rows[place] for place in wanted.rows]) for states in (found, wanted))
    same_bits = values.view(torch.int32) == expected.view(torch.int32)
    equal = (values - expected).abs() <= tolerance if tolerance else same_bits
    for name, part in (("hidden states", equal[:, :-1].all(1)), ("gate values", equal[:, -1])):
        if not part.all():
            yield f"{int((~part).sum())} of {len(part)} {name} differ between the layouts"
