"""The rows of a prelude, a core and a coda, and the two states that some models carry from loop to loop."""

import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import triton
import triton.language as tl
from torch import Tensor

from loopserve.ops import limits
from loopserve.ops.cuda import conditional
from loopserve.ops.state import Counts, DeviceState, Phase, Rows
from loopserve.ops.triton.launch import Pointer, Value, gpu_info, launch
from loopserve.ops.triton.rowwise import loop_input_of, row_shape, with_norm
from loopserve.ops.triton.sampler import hashed
from loopserve.ops.triton.slots import BLOCK as ROWS
from loopserve.ops.triton.slots import SCRATCH_RECORD

PRELUDE = tl.constexpr(int(Phase.PRELUDE))
CORE = tl.constexpr(int(Phase.CORE))
CODA = tl.constexpr(int(Phase.CODA))
KEPT_MASS = tl.constexpr(math.erf(limits.FIRST_STATE_CUT / 2**0.5))


@triton.jit
def _due(rows: Rows, row: Value, inside: Value, decoding: Value, PHASE: tl.constexpr) -> Value:
    if PHASE == CODA:
        due = tl.load(rows.ends + row, inside, 0) != 0
    else:
        looping = (tl.load(rows.position + row, inside, -1) >= 0) & (tl.load(rows.exited + row, inside, 0) == 0)
        depth = tl.load(rows.depth + row, inside, 0)
        due = looping & (depth == (row < decoding).to(tl.int32) if PHASE == PRELUDE else depth > 0)
    return due


@triton.jit(do_not_specialize=["slot_stride"])
def _select_rows(
    counts: Counts,
    rows: Rows,
    chosen_counts: Counts,
    chosen: Rows,
    cached_end: Pointer,
    page_table: Pointer,
    slot_stride: Value,
    PHASE: tl.constexpr,
) -> None:
    count, prompt_start, tiles = tl.load(counts.computed), tl.load(counts.prompt_start), tl.load(counts.tiles)
    decoding, total, total_decoding, total_prompt_start, total_tiles = tl.load(counts.decoding), 0, 0, 0, 0
    for start in range(0, count, ROWS):
        row = start + tl.arange(0, ROWS)
        due = _due(rows, row, row < count, decoding, PHASE)
        place = total + tl.cumsum(due.to(tl.int32), 0) - 1
        position = tl.load(rows.position + row, due, 0)
        if PHASE != CORE:
            slot = tl.load(rows.slot + row, due, 0)
            table_start, writes = slot * slot_stride, due & (position >= tl.load(cached_end + slot))
            record = tl.load(page_table + table_start + position, writes, SCRATCH_RECORD)
        else:
            table_start, record = tl.load(rows.table_start + row, due), tl.load(rows.record + row, due)
        tl.store(chosen.position + place, position, due)
        tl.store(chosen.depth + place, 0 if PHASE == PRELUDE else tl.load(rows.depth + row, due), due)
        tl.store(chosen.token + place, tl.load(rows.token + row, due), due)
        tl.store(chosen.hidden_row + place, tl.load(rows.hidden_row + row, due), due)
        tl.store(chosen.record + place, record, due)
        tl.store(chosen.table_start + place, table_start, due)
        tl.store(chosen.tick_row + place, row, due)
        tl.store(rows.stage_row + row, place, due)
        total += tl.sum(due.to(tl.int32))
        total_decoding += tl.sum((due & (row < decoding)).to(tl.int32))
        total_prompt_start += tl.sum((due & (row < prompt_start)).to(tl.int32))
    tl.debug_barrier()
    for start in range(0, tiles, ROWS):
        tile = start + tl.arange(0, ROWS)
        first = tl.load(rows.tile_start + tile, tile < tiles, 0)
        due = _due(rows, first, tile < tiles, decoding, PHASE)
        place = total_tiles + tl.cumsum(due.to(tl.int32), 0) - 1
        tl.store(chosen.tile_start + place, tl.load(rows.stage_row + first, due), due)
        tl.store(chosen.tile_rows + place, tl.load(rows.tile_rows + tile, due), due)
        total_tiles += tl.sum(due.to(tl.int32))
    tl.store(chosen_counts.computed, total)
    tl.store(chosen_counts.read, total - tl.load(counts.unread) * (PHASE == CODA))
    tl.store(chosen_counts.decoding, total_decoding)
    tl.store(chosen_counts.prompt_start, total_prompt_start)
    tl.store(chosen_counts.tiles, total_tiles)


def select_rows(state: DeviceState, phase: Phase) -> DeviceState:
    lists = state.counts, state.rows, state.stage_counts, state.stage_rows
    launch(
        _select_rows,
        (1,),
        *lists,
        state.slots.cached_end,
        state.page_table,
        state.page_table.stride(0),
        PHASE=int(phase),
        num_warps=8,
        num_stages=1,
    )
    return replace(state, counts=state.stage_counts, rows=state.stage_rows)


def unless_empty(state: DeviceState) -> AbstractContextManager[None]:
    count, gpu = state.counts.computed, gpu_info(state.pool.device)
    return (
        conditional.if_positive(count, gpu) if gpu.runs_cuda and conditional.available(count.device) else nullcontext()
    )


@triton.jit
def _load_state(
    count: Pointer,
    hidden_row: Pointer,
    hidden: Pointer,
    adapter_input: Pointer,
    residual: Pointer,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, at, both = tl.program_id(0), tl.arange(0, BLOCK), tl.arange(0, 2 * BLOCK)
    if row < tl.load(count):
        carried = tl.load(hidden + tl.load(hidden_row + row) * 2 * WIDTH + both, both < 2 * WIDTH)
        tl.store(adapter_input + row * 2 * WIDTH + both, carried, both < 2 * WIDTH)
        tl.store(residual + row * WIDTH + at, 0.0, at < WIDTH)


def load_state(state: DeviceState) -> None:
    operands = state.counts.computed, state.rows.hidden_row, state.hidden, state.adapter_input, state.residual
    launch(_load_state, (state.bucket.rows,), *operands, **row_shape(state))


@triton.jit
def _truncated_normal(seed: Value, position: Value, channel: Value) -> Value:
    bits = hashed(seed, seed ^ -1, position, channel)
    wanted = (((bits & 0x7FFFFF).to(tl.float32) + 0.5) * 2.0**-22 - 1) * KEPT_MASS
    x = tl.zeros(channel.shape, tl.float32)
    for _ in range(12):  # Newton's method for erf(x) = wanted, which converges from the side of zero
        x += (wanted - tl.erf(x)) * tl.exp(x * x) * 0.886226925452758
    return x * 2.0**0.5


@triton.jit(do_not_specialize=["seed"])
def _start_states(
    count: Pointer,
    rows: Rows,
    residual: Pointer,
    norm: Pointer,
    second: Pointer,
    hidden: Pointer,
    eps: Value,
    seed: Value,
    spread: Value,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    if tl.load(rows.depth + row, row < tl.load(count), 1) == 0:
        x = with_norm(tl.load(residual + row * WIDTH + at, at < WIDTH, 0.0), norm, eps, WIDTH)
        target = hidden + tl.load(rows.hidden_row + row) * 2 * WIDTH + at
        if spread is None:
            tl.store(target, x, at < WIDTH)
        else:
            tl.store(target, _truncated_normal(seed, tl.load(rows.position + row), at) * spread, at < WIDTH)
        if second is not None:
            x = tl.load(second + at, at < WIDTH).to(tl.float32)
        tl.store(target + WIDTH, x, at < WIDTH)


def start_states(
    state: DeviceState, norm: Tensor | None, eps: float, spread: float | None, second: Tensor | None
) -> None:
    operands = state.counts.computed, state.rows, state.residual, norm, second, state.hidden, eps, state.seed
    launch(
        _start_states, (state.bucket.rows,), *operands, None if spread is None else float(spread), **row_shape(state)
    )


@triton.jit
def _store_state(
    count: Pointer,
    rows: Rows,
    residual: Pointer,
    norm: Pointer,
    hidden: Pointer,
    loop_input: Pointer,
    changes: Pointer,
    eps: Value,
    step: Value,
    PITCH: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    if row < tl.load(count):
        hidden_row = tl.load(rows.hidden_row + row)
        target = hidden + hidden_row * PITCH + at
        new = with_norm(tl.load(residual + row * WIDTH + at, at < WIDTH, 0.0), norm, eps, WIDTH)
        old = tl.load(target if loop_input is None else loop_input + hidden_row * WIDTH + at, at < WIDTH, 0.0)
        if step is not None:
            new = tl.fma(new - old, step, old)
        if loop_input is None:
            change = new - old
            tl.store(changes + tl.load(rows.tick_row + row), tl.sqrt(tl.sum(change * change) / tl.sum(new * new)))
        tl.store(target, new, at < WIDTH)


def store_state(state: DeviceState, norm: Tensor | None, eps: float, step: float) -> None:
    buffers = state.counts.computed, state.rows, state.residual, norm, state.hidden, loop_input_of(state), state.change
    damping = None if step == 1 else float(step)
    launch(_store_state, (state.bucket.rows,), *buffers, eps, damping, PITCH=state.hidden.shape[1], **row_shape(state))
