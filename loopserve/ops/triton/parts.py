"""Lists the work of decode attention: the parts of all rows, with those that several rows share listed once.

A record at one depth stands for the whole prefix before it. So rows at one depth that have the same record at the end
of a part have the same records in all of it. That covers shared prompts, blocks of drafts and rebuilt rows.

Rows of one sequence at one depth also share the part in which they end. They come in the order of their positions, so
the last member of an entry is its longest.
"""

import triton
import triton.language as tl

from loopserve.ops import limits
from loopserve.ops.state import Counts, DeviceState, Parts, Rows
from loopserve.ops.tiles import GpuInfo
from loopserve.ops.triton.launch import Pointer, Value, launch

MAX_PARTS = tl.constexpr(limits.MAX_PARTS)
MIN_SPAN = tl.constexpr(limits.MIN_SPAN)
UPCOMING_PARTS = tl.constexpr(limits.UPCOMING_PARTS)
LAST_PART = tl.constexpr(2**61)  # a flag in a key
UNSHARED = tl.constexpr(2**62)  # a key that sorts last


@triton.jit
def span_of(length: Value) -> Value:
    """The positions in each part of a row of this length."""
    below = tl.maximum(length - 1, 0) // MAX_PARTS | (MIN_SPAN - 1)
    for shift in tl.static_range(5):
        below |= below >> (1 << shift)
    return below + 1


@triton.jit
def _part_keys(
    rows: Rows, page_table: Pointer, row: Value, count: Value, order: Value, loops: Value, positions: Value
) -> Value:
    """Equal for rows that can share this part."""
    length, table_start = (
        tl.load(rows.position + row, row < count, -1) + 1,
        tl.load(rows.table_start + row, row < count, 0),
    )
    span = span_of(length)
    end = (order + 1) * span
    record = tl.load(page_table + table_start + end - 1, end < length, 0)
    kind = (span // MIN_SPAN) * loops + table_start // positions % loops
    key = kind.to(tl.int64) << 31 | tl.where(end < length, record, table_start)
    return tl.where(end < length, key, tl.where(end - span < length, key | LAST_PART, UNSHARED))


@triton.jit
def _enter(
    parts: Parts, at: Value, row: Value, order: Value, length: Value, table_start: Value, size: Value, listed: Value
) -> None:
    tl.store(parts.row + at, row, listed)
    tl.store(parts.order + at, order, listed)
    tl.store(parts.length + at, length, listed)
    tl.store(parts.table_start + at, table_start, listed)
    tl.store(parts.size + at, size, listed)


@triton.jit(do_not_specialize=["loops", "positions", "max_rows"])
def _list_shared(
    counts: Counts,
    rows: Rows,
    parts: Parts,
    page_table: Pointer,
    loops: Value,
    positions: Value,
    max_rows: Value,
    ROW_PARTS: tl.constexpr,
    MEMBERS: tl.constexpr,
    BLOCK: tl.constexpr,
    OTHERS: tl.constexpr,
) -> None:
    """One program sorts a few rows' parts of one order among all the others, by counting those that come before."""
    order, count = tl.program_id(1), tl.load(counts.prompt_start)
    for first in range(tl.program_id(0) * BLOCK, count, tl.num_programs(0) * BLOCK):
        row = first + tl.arange(0, BLOCK)
        key = _part_keys(rows, page_table, row, count, order, loops, positions)
        lower, rank, equal = tl.zeros_like(row), tl.zeros_like(row), tl.zeros_like(row)
        for start in range(0, tl.where(tl.min(key) < UNSHARED, count, 0), OTHERS):
            other = start + tl.arange(0, OTHERS)
            other_key = _part_keys(rows, page_table, other, count, order, loops, positions)[None, :]
            same = other_key == key[:, None]
            lower += tl.sum((other_key < key[:, None]).to(tl.int32), 1)
            rank += tl.sum((same & (other[None, :] < row[:, None])).to(tl.int32), 1)
            equal += tl.sum(same.to(tl.int32), 1)
        size = tl.minimum(equal - rank // MEMBERS * MEMBERS, MEMBERS)
        is_shared, member = (key < UNSHARED) & (size > 1), order * max_rows + lower + rank
        tl.store(parts.is_shared + row * ROW_PARTS + order, is_shared.to(tl.int32), row < count)
        tl.store(parts.members + member, row, is_shared)
        leads = is_shared & (rank % MEMBERS == size - 1)
        if tl.sum(leads.to(tl.int32)) > 0:
            at = tl.atomic_add(parts.shared, tl.sum(leads.to(tl.int32))) + tl.cumsum(leads.to(tl.int32), 0) - 1
            length, table_start = tl.load(rows.position + row, leads) + 1, tl.load(rows.table_start + row, leads)
            _enter(parts, at, row, order, length, table_start, size, leads)
            tl.store(parts.first_member + at, member + 1 - size, leads)


@triton.jit
def _list_upcoming(parts: Parts, page_table: Pointer, total: Value, FIRST: tl.constexpr) -> None:
    """List the records that the QKV GEMM prefetches: the start of a few parts, without any row's own new record."""
    index, offset = tl.arange(0, UPCOMING_PARTS)[:, None], tl.arange(0, MIN_SPAN)[None, :]
    part = FIRST + index
    length, table_start = (
        tl.load(parts.length + part, part < total, 0),
        tl.load(parts.table_start + part, part < total, 0),
    )
    position = tl.load(parts.order + part, part < total, 0) * span_of(length) + offset
    tl.store(
        parts.upcoming + index * MIN_SPAN + offset,
        tl.load(page_table + table_start + position, position < length - 1, -1),
    )


@triton.jit
def _list_unshared(
    counts: Counts,
    rows: Rows,
    parts: Parts,
    page_table: Pointer,
    ROW_PARTS: tl.constexpr,
    SHARES: tl.constexpr,
    EARLY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """These follow the shared parts. A row's own part then ends last, and no program has to merge many rows."""
    count, total = tl.load(counts.prompt_start), tl.load(parts.shared)
    order = tl.arange(0, MAX_PARTS)[None, :]
    for start in range(0, count, BLOCK):
        row = start + tl.arange(0, BLOCK)[:, None]
        length, table_start = (
            tl.load(rows.position + row, row < count, -1) + 1,
            tl.load(rows.table_start + row, row < count, 0),
        )
        is_shared = tl.load(parts.is_shared + row * ROW_PARTS + order, (row < count) & (order < ROW_PARTS) & SHARES, 0)
        listed = (order * span_of(length) < length) & (is_shared == 0)
        in_row = tl.sum(listed.to(tl.int32), 1)
        at = (total + tl.cumsum(in_row, 0) - in_row)[:, None] + tl.cumsum(listed.to(tl.int32), 1) - 1
        _enter(parts, at, row, order, length, table_start, 1, listed)
        total += tl.sum(in_row)
    tl.debug_barrier()
    tl.store(counts.parts, total)
    tl.store(parts.shared, 0)
    _list_upcoming(parts, page_table, total, EARLY)


def list_parts(state: DeviceState, members: int, gpu: GpuInfo) -> None:
    """Up to `members` rows share one entry."""
    lists, (row_parts, max_rows) = (state.counts, state.rows, state.parts, state.page_table), state.parts.members.shape
    if shares := members > 1:
        grid, sizes = (min(triton.cdiv(state.bucket.rows, 32), 16), row_parts), (*state.page_table.shape[1:], max_rows)
        launch(
            _list_shared, grid, *lists, *sizes, ROW_PARTS=row_parts, MEMBERS=members, BLOCK=32, OTHERS=128, num_stages=1
        )
    # Decode attention's blocks load this many parts as soon as they start, so the prefetch list begins after them.
    early = triton.cdiv(gpu.multiprocessors, state.pool.shape[3])
    launch(
        _list_unshared,
        (1,),
        *lists,
        ROW_PARTS=row_parts,
        SHARES=shares,
        EARLY=early,
        BLOCK=64,
        num_warps=8,
        num_stages=1,
    )
