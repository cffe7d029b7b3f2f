"""The rows of a prelude, a core and a coda, and the two states that some models carry from loop to loop."""

import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import torch
from torch import Tensor

from loopserve.ops.limits import FIRST_STATE_CUT, SCRATCH_RECORD
from loopserve.ops.reference.layers import rms
from loopserve.ops.reference.sampler import hashed
from loopserve.ops.state import DeviceState, Phase


def select_rows(state: DeviceState, phase: Phase) -> DeviceState:
    rows, chosen, count = state.rows, state.stage_rows, int(state.counts.computed)
    if phase == Phase.CODA:
        due = rows.ends[:count] != 0
    else:
        looping = (rows.position[:count] >= 0) & (rows.exited[:count] == 0)
        depth, decodes = rows.depth[:count], state.row_index[:count] < state.counts.decoding
        due = looping & (depth == decodes if phase == Phase.PRELUDE else depth > 0)
    row, staged = due.nonzero()[:, 0], replace(state, counts=state.stage_counts, rows=chosen)
    if not len(row):
        for name in ("decoding", "prompt_start", "computed", "read", "tiles"):
            getattr(staged.counts, name).zero_()
        return staged
    for name in ("position", "depth", "token", "hidden_row", "record", "table_start"):
        getattr(chosen, name)[: len(row)] = getattr(rows, name)[row]
    if phase == Phase.PRELUDE:
        chosen.depth[: len(row)] = 0
    if phase != Phase.CORE:
        chosen.table_start[: len(row)] = table_start = rows.slot[row] * state.page_table.stride(0)
        record = state.page_table.view(-1)[table_start + rows.position[row]]
        is_cached = rows.position[row] < state.slots.cached_end[rows.slot[row]]
        chosen.record[: len(row)] = torch.where(is_cached, SCRATCH_RECORD, record)
    chosen.tick_row[: len(row)], rows.stage_row[row] = row, torch.arange(len(row), dtype=torch.int32, device=row.device)

    tile = due[rows.tile_start[: int(state.counts.tiles)]].nonzero()[:, 0]
    chosen.tile_start[: len(tile)] = rows.stage_row[rows.tile_start[tile]]
    chosen.tile_rows[: len(tile)] = rows.tile_rows[tile]
    state.stage_counts.decoding.copy_((row < state.counts.decoding).sum())
    state.stage_counts.prompt_start.copy_((row < state.counts.prompt_start).sum())
    state.stage_counts.computed.fill_(len(row))
    state.stage_counts.read.fill_(len(row) - int(state.counts.unread) * (phase == Phase.CODA))
    state.stage_counts.tiles.fill_(len(tile))
    return staged


def first_states(seed: int, position: Tensor, width: int, spread: float) -> Tensor:
    key = torch.full_like(position, seed)
    uniform = ((hashed(key, ~key, position, width) & 0x7FFFFF) + 0.5) * 2.0**-22 - 1
    noise: Tensor = torch.erfinv(uniform * math.erf(FIRST_STATE_CUT / 2**0.5)) * 2**0.5 * spread
    return noise


def unless_empty(state: DeviceState) -> AbstractContextManager[None]:
    return nullcontext()


def load_state(state: DeviceState) -> None:
    count = int(state.counts.computed)
    state.adapter_input[:count], state.residual[:count] = state.hidden[state.rows.hidden_row[:count]], 0


def start_states(
    state: DeviceState, norm: Tensor | None, eps: float, spread: float | None, second: Tensor | None
) -> None:
    row = (state.rows.depth[: int(state.counts.computed)] == 0).nonzero()[:, 0]
    if len(row):
        x = rms(state.residual[row], norm, eps)
        first = x if spread is None else first_states(state.seed, state.rows.position[row], x.shape[1], spread)
        state.hidden[state.rows.hidden_row[row]] = torch.cat([first, x if second is None else second.expand_as(x)], 1)


def store_state(state: DeviceState, norm: Tensor | None, eps: float, step: float) -> None:
    if not (count := int(state.counts.computed)):
        return
    new = rms(state.residual[:count], norm, eps)
    hidden_row, width = state.rows.hidden_row[:count], new.shape[1]
    old = (state.loop_input if state.loop_input.numel() else state.hidden)[hidden_row, :width]
    if step != 1:
        new = old + step * (new - old)
    if not state.loop_input.numel():
        state.change[state.rows.tick_row[:count]] = (new - old).norm(dim=1) / new.norm(dim=1)
    state.hidden[hidden_row, :width] = new
