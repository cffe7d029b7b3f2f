"""For models with a prelude and a coda: the rows of each stage, and the state that goes round the loop."""

import math
from dataclasses import replace

import torch

from loopserve.ops.reference.sampler import hashed
from loopserve.ops.state import FIRST_STATE_CUT, Batch, Stage


def select(batch: Batch, stage: Stage) -> Batch:
    rows, chosen, count = batch.rows, batch.stage_rows, int(batch.counts.computed)
    if stage == Stage.CODA:
        due = rows.ends[:count] != 0
    else:
        looping = (rows.position[:count] >= 0) & (rows.parked[:count] == 0)
        due = looping & ((rows.depth[:count] == 0) == (stage == Stage.PRELUDE))
    row = due.nonzero()[:, 0]
    for name in ("position", "depth", "token", "home", "record", "plane"):
        getattr(chosen, name)[: len(row)] = getattr(rows, name)[row]
    if stage == Stage.CODA:
        chosen.plane[: len(row)] = plane = rows.slot[row] * batch.table.stride(0)
        chosen.record[: len(row)] = batch.table.view(-1)[plane + rows.position[row]]
    chosen.twin[: len(row)], rows.twin[row] = row, torch.arange(len(row), dtype=torch.int32, device=row.device)

    tile = due[rows.tile_start[: int(batch.counts.tiles)]].nonzero()[:, 0]
    chosen.tile_start[: len(tile)] = rows.twin[rows.tile_start[tile]]
    chosen.tile_rows[: len(tile)] = rows.tile_rows[tile]
    batch.stage_counts.live.copy_((row < batch.counts.live).sum())
    batch.stage_counts.stepped.copy_((row < batch.counts.stepped).sum())
    batch.stage_counts.computed.fill_(len(row))
    batch.stage_counts.tiles.fill_(len(tile))
    return replace(batch, counts=batch.stage_counts, rows=chosen)


def start_state(batch: Batch, spread: float) -> None:
    count = int(batch.counts.computed)
    position = batch.rows.position[:count]
    seed = torch.full_like(position, batch.seed)
    uniform = ((hashed(seed, ~seed, position, batch.residual.shape[1]) & 0x7FFFFF) + 0.5) * 2.0**-22 - 1
    noise = torch.erfinv(uniform * math.erf(FIRST_STATE_CUT / 2**0.5)) * 2**0.5 * spread
    batch.hidden[batch.rows.home[:count]] = torch.cat([noise, batch.residual[:count]], 1)


def recall(batch: Batch) -> None:
    count = int(batch.counts.computed)
    batch.recalled[:count], batch.residual[:count] = batch.hidden[batch.rows.home[:count]], 0


def keep_state(batch: Batch) -> None:
    count = int(batch.counts.computed)
    state, home, width = batch.residual[:count], batch.rows.home[:count], batch.residual.shape[1]
    batch.gate[batch.rows.twin[:count]] = (state - batch.hidden[home, :width]).norm(dim=1) / state.norm(dim=1)
    batch.hidden[home, :width] = state
