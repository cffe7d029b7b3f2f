"""Short convolutions, whose earlier inputs are in other rows of the tick or in the slot's history.

After `plan_history`, no entry is both read and written in one phase. So programs need no order among themselves, and
may read the history before they wait for the previous kernel.
"""

import triton
import triton.language as tl

from loopserve.ops.state import ConvHistory, DeviceState, Rows
from loopserve.ops.triton.launch import Pointer, Value, launch


@triton.jit
def _rows_at(rows: Rows, count: Value, table_start: Value, wanted: Value, BLOCK: tl.constexpr) -> Value:
    """The row of this slot and pass at each wanted position, or -1."""
    found = tl.full(wanted.shape, -1, tl.int32)
    for start in range(0, count, BLOCK):
        other = start + tl.arange(0, BLOCK)[None, :]
        is_same = tl.load(rows.table_start + other, other < count, -1) == table_start
        is_same &= tl.load(rows.position + other, other < count, 0) == wanted[:, None]
        found = tl.maximum(found, tl.max(tl.where(is_same, other, -1), 1))
    return found


@triton.jit(do_not_specialize=["positions"])
def _plan_history(
    count: Pointer,
    rows: Rows,
    conv: ConvHistory,
    positions: Value,
    ENTRIES: tl.constexpr,
    SIZE: tl.constexpr,
    REACH: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK: tl.constexpr,
    PIECE: tl.constexpr,
) -> None:
    """A row moves an entry aside if it is the first to read it, which is when the position before it has no row."""
    RING: tl.constexpr = ENTRIES - REACH
    row, total, tap = tl.program_id(0), tl.load(count), tl.arange(0, TAPS)
    if row < total:
        position, table_start = tl.load(rows.position + row), tl.load(rows.table_start + row)
        first_entry, earlier = table_start // positions * ENTRIES, position - REACH + tap
        earlier_rows = _rows_at(rows, total, table_start, earlier, BLOCK)
        is_taken = _rows_at(rows, total, table_start, earlier + RING, BLOCK) >= 0
        is_stored = (earlier >= 0) & (earlier_rows < 0) & (tap < REACH)
        in_ring, spare = first_entry + earlier % RING, first_entry + RING + earlier % REACH
        tl.store(conv.earlier_rows + row * REACH + tap, earlier_rows, tap < REACH)
        entries = tl.where(is_stored, tl.where(is_taken, spare, in_ring), -1)
        tl.store(conv.earlier_entries + row * REACH + tap, entries, tap < REACH)
        tl.store(conv.own_entry + row + 0 * tap, tl.where(is_taken, -1, in_ring), tap == REACH)
        is_first = tl.sum((is_stored & (tap == REACH - 1)).to(tl.int32))
        for each in range(is_first * REACH):
            is_moved = tl.sum((is_stored & is_taken & (tap == each)).to(tl.int32))
            source = conv.entries + (first_entry + (position - REACH + each) % RING).to(tl.int64) * SIZE
            target = conv.entries + (first_entry + RING + (position - REACH + each) % REACH).to(tl.int64) * SIZE
            for start in range(0, is_moved * SIZE, PIECE):
                at = start + tl.arange(0, PIECE)
                tl.store(target + at, tl.load(source + at, at < SIZE), at < SIZE)


def plan_history(state: DeviceState) -> None:
    (*_, entries, size), reach = state.conv.entries.shape, state.conv.earlier_rows.shape[1]
    launch(
        _plan_history,
        (state.bucket.rows,),
        state.counts.computed,
        state.rows,
        state.conv,
        state.page_table.shape[2],
        ENTRIES=entries,
        SIZE=size,
        REACH=reach,
        TAPS=triton.next_power_of_2(reach + 1),
        BLOCK=512,
        PIECE=16384,
        num_warps=8,
        num_stages=1,
    )


@triton.jit
def load_input(source: Pointer, inside: Value, history: Pointer, stride: Value, PARTIALS: tl.constexpr) -> Value:
    """The sum of some partial sums, rounded as the history keeps it."""
    x = tl.load(source, inside, 0.0)
    for split in tl.static_range(1, PARTIALS):
        x += tl.load(source + split * stride, inside, 0.0)
    return x.to(history.dtype.element_ty).to(tl.float32)


@triton.jit
def stored_input(
    conv: ConvHistory,
    history: Pointer,
    row: Value,
    tap: Value,
    at: Value,
    inside: Value,
    SIZE: tl.constexpr,
    REACH: tl.constexpr,
) -> Value:
    """An earlier position's input from the history. It is zero if that has a row, or lies before position 0."""
    entry = tl.load(conv.earlier_entries + row * REACH + tap)
    return tl.load(history + entry.to(tl.int64) * SIZE + at, inside & (entry >= 0), 0.0).to(tl.float32)


@triton.jit
def keep_input(
    conv: ConvHistory, history: Pointer, row: Value, x: Value, at: Value, inside: Value, SIZE: tl.constexpr
) -> None:
    entry = tl.load(conv.own_entry + row)
    tl.store(history + entry.to(tl.int64) * SIZE + at, x, inside & (entry >= 0))
