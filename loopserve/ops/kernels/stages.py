"""For models with a prelude and a coda: the rows of each stage, and the state that goes round the loop."""

import math
from dataclasses import replace

import triton
import triton.language as tl

from loopserve.ops import state
from loopserve.ops.kernels.launch import Pointer, Value, launch
from loopserve.ops.kernels.noise import hashed
from loopserve.ops.kernels.rowwise import row_shape
from loopserve.ops.kernels.slots import BLOCK as ROWS
from loopserve.ops.state import Batch, Counts, Rows, Stage

PRELUDE = tl.constexpr(int(Stage.PRELUDE))
CODA = tl.constexpr(int(Stage.CODA))
KEPT_MASS = tl.constexpr(math.erf(state.FIRST_STATE_CUT / 2**0.5))


@triton.jit
def _due(rows: Rows, row: Value, inside: Value, STAGE: tl.constexpr) -> Value:
    if STAGE == CODA:
        due = tl.load(rows.ends + row, inside, 0) != 0
    else:
        looping = (tl.load(rows.position + row, inside, -1) >= 0) & (tl.load(rows.parked + row, inside, 0) == 0)
        depth = tl.load(rows.depth + row, inside, 0)
        due = looping & (depth == 0 if STAGE == PRELUDE else depth > 0)
    return due


@triton.jit(do_not_specialize=["slot_stride"])
def _select(
    counts: Counts,
    rows: Rows,
    chosen_counts: Counts,
    chosen: Rows,
    table: Pointer,
    slot_stride: Value,
    STAGE: tl.constexpr,
) -> None:
    count, stepped, tiles = tl.load(counts.computed), tl.load(counts.stepped), tl.load(counts.tiles)
    live, total, total_live, total_stepped, total_tiles = tl.load(counts.live), 0, 0, 0, 0
    for start in range(0, count, ROWS):
        row = start + tl.arange(0, ROWS)
        due = _due(rows, row, row < count, STAGE)
        place = total + tl.cumsum(due.to(tl.int32), 0) - 1
        position = tl.load(rows.position + row, due, 0)
        if STAGE == CODA:
            plane = tl.load(rows.slot + row, due, 0) * slot_stride
            record = tl.load(table + plane + position, due)
        else:
            plane, record = tl.load(rows.plane + row, due), tl.load(rows.record + row, due)
        tl.store(chosen.position + place, position, due)
        tl.store(chosen.depth + place, tl.load(rows.depth + row, due), due)
        tl.store(chosen.token + place, tl.load(rows.token + row, due), due)
        tl.store(chosen.home + place, tl.load(rows.home + row, due), due)
        tl.store(chosen.record + place, record, due)
        tl.store(chosen.plane + place, plane, due)
        tl.store(chosen.twin + place, row, due)
        tl.store(rows.twin + row, place, due)
        total += tl.sum(due.to(tl.int32))
        total_live += tl.sum((due & (row < live)).to(tl.int32))
        total_stepped += tl.sum((due & (row < stepped)).to(tl.int32))
    tl.debug_barrier()
    for start in range(0, tiles, ROWS):
        tile = start + tl.arange(0, ROWS)
        first = tl.load(rows.tile_start + tile, tile < tiles, 0)
        due = _due(rows, first, tile < tiles, STAGE)
        place = total_tiles + tl.cumsum(due.to(tl.int32), 0) - 1
        tl.store(chosen.tile_start + place, tl.load(rows.twin + first, due), due)
        tl.store(chosen.tile_rows + place, tl.load(rows.tile_rows + tile, due), due)
        total_tiles += tl.sum(due.to(tl.int32))
    tl.store(chosen_counts.computed, total)
    tl.store(chosen_counts.live, total_live)
    tl.store(chosen_counts.stepped, total_stepped)
    tl.store(chosen_counts.tiles, total_tiles)


def select(batch: Batch, stage: Stage) -> Batch:
    lists = batch.counts, batch.rows, batch.stage_counts, batch.stage_rows
    launch(_select, (1,), *lists, batch.table, batch.table.stride(0), STAGE=int(stage), num_warps=8, num_stages=1)
    return replace(batch, counts=batch.stage_counts, rows=batch.stage_rows)


@triton.jit(do_not_specialize=["seed"])
def _start_state(
    count: Pointer,
    rows: Rows,
    residual: Pointer,
    hidden: Pointer,
    seed: Value,
    spread: Value,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    if row < tl.load(count):
        bits = hashed(seed, seed ^ -1, tl.load(rows.position + row), at)
        wanted = (((bits & 0x7FFFFF).to(tl.float32) + 0.5) * 2.0**-22 - 1) * KEPT_MASS
        x = tl.zeros((BLOCK,), tl.float32)
        for _ in range(12):  # Newton's method for erf(x) = wanted, which closes in from zero's side
            x += (wanted - tl.erf(x)) * tl.exp(x * x) * 0.886226925452758
        home = hidden + tl.load(rows.home + row) * 2 * WIDTH + at
        tl.store(home, x * 2.0**0.5 * spread, at < WIDTH)
        tl.store(home + WIDTH, tl.load(residual + row * WIDTH + at, at < WIDTH), at < WIDTH)


def start_state(batch: Batch, spread: float) -> None:
    operands = batch.counts.computed, batch.rows, batch.residual, batch.hidden, batch.seed, float(spread)
    launch(_start_state, (batch.bucket.rows,), *operands, **row_shape(batch))


@triton.jit
def _recall(
    count: Pointer,
    home: Pointer,
    hidden: Pointer,
    recalled: Pointer,
    residual: Pointer,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, at, both = tl.program_id(0), tl.arange(0, BLOCK), tl.arange(0, 2 * BLOCK)
    if row < tl.load(count):
        carried = tl.load(hidden + tl.load(home + row) * 2 * WIDTH + both, both < 2 * WIDTH)
        tl.store(recalled + row * 2 * WIDTH + both, carried, both < 2 * WIDTH)
        tl.store(residual + row * WIDTH + at, 0.0, at < WIDTH)


def recall(batch: Batch) -> None:
    operands = batch.counts.computed, batch.rows.home, batch.hidden, batch.recalled, batch.residual
    launch(_recall, (batch.bucket.rows,), *operands, **row_shape(batch))


@triton.jit
def _keep_state(
    count: Pointer,
    rows: Rows,
    residual: Pointer,
    hidden: Pointer,
    gate: Pointer,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    if row < tl.load(count):
        home = hidden + tl.load(rows.home + row) * 2 * WIDTH + at
        new = tl.load(residual + row * WIDTH + at, at < WIDTH, 0.0)
        change = new - tl.load(home, at < WIDTH, 0.0)
        tl.store(gate + tl.load(rows.twin + row), tl.sqrt(tl.sum(change * change) / tl.sum(new * new)))
        tl.store(home, new, at < WIDTH)


def keep_state(batch: Batch) -> None:
    operands = batch.counts.computed, batch.rows, batch.residual, batch.hidden, batch.gate
    launch(_keep_state, (batch.bucket.rows,), *operands, **row_shape(batch))
