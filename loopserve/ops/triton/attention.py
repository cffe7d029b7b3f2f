"""Attention over records that the page table names. K and V of every row are already in the pool.

KV tiles have one width and start at fixed positions, so a row's result depends on its own length alone.
"""

from typing import Any

import triton
import triton.language as tl

from loopserve.ops import limits, tiles
from loopserve.ops.cuda import decode
from loopserve.ops.state import Counts, DeviceState, Parts, Rows
from loopserve.ops.triton.launch import Pointer, Value, gpu_info, launch, let_next_start, wait_for_previous

MAX_PARTS = tl.constexpr(limits.MAX_PARTS)
MIN_SPAN = tl.constexpr(limits.MIN_SPAN)
UPCOMING_PARTS = tl.constexpr(limits.UPCOMING_PARTS)
PROMPT_TILE = tl.constexpr(limits.PROMPT_TILE)


@triton.jit
def _span(length: Value) -> Value:
    """The positions in each split-KV part of a row of this length."""
    return tl.maximum(tl.cdiv(length, MAX_PARTS * 128) * 128, MIN_SPAN)


@triton.jit
def _list_upcoming(parts: Parts, page_table: Pointer, total: Value, FIRST: tl.constexpr) -> None:
    """List the records that the QKV GEMM prefetches: the start of a few parts, without any row's own new record."""
    index, offset = tl.arange(0, UPCOMING_PARTS)[:, None], tl.arange(0, MIN_SPAN)[None, :]
    part = FIRST + index
    length, table_start = (
        tl.load(parts.length + part, part < total, 0),
        tl.load(parts.table_start + part, part < total, 0),
    )
    position = tl.load(parts.order + part, part < total, 0) * _span(length) + offset
    tl.store(
        parts.upcoming + index * MIN_SPAN + offset,
        tl.load(page_table + table_start + position, position < length - 1, -1),
    )


@triton.jit
def _list_parts(
    counts: Counts, rows: Rows, parts: Parts, page_table: Pointer, EARLY: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    prompt_start = tl.load(counts.prompt_start)
    index = tl.arange(0, MAX_PARTS)[None, :]
    total = 0
    for start in range(0, prompt_start, BLOCK):
        row = start + tl.arange(0, BLOCK)
        length, table_start = (
            tl.load(rows.position + row, row < prompt_start, -1) + 1,
            tl.load(rows.table_start + row, row < prompt_start, 0),
        )
        count = tl.cdiv(length, _span(length))
        at = (total + tl.cumsum(count, 0) - count)[:, None] + index
        tl.store(parts.row + at, row[:, None], index < count[:, None])
        tl.store(parts.order + at, index, index < count[:, None])
        tl.store(parts.length + at, length[:, None], index < count[:, None])
        tl.store(parts.table_start + at, table_start[:, None], index < count[:, None])
        total += tl.sum(count)
    tl.store(counts.parts, total)
    tl.debug_barrier()
    _list_upcoming(parts, page_table, total, EARLY)


def plan_attention(state: DeviceState) -> Any:
    # Decode attention's blocks load this many parts as soon as they start, so the prefetch list begins after them.
    early = triton.cdiv(gpu_info(state.pool.device).multiprocessors, state.pool.shape[3])
    lists = state.counts, state.rows, state.parts, state.page_table
    launch(_list_parts, (1,), *lists, EARLY=early, BLOCK=128, num_warps=8, num_stages=1)


@triton.jit
def _softmax_over(
    query: Value,
    limit: Value,
    page_table: Pointer,
    keys: Pointer,
    begin: Value,
    end: Value,
    HEAD: tl.constexpr,
    KV_HEADS: tl.constexpr,
    RECORD: tl.constexpr,
    SCALE: tl.constexpr,
    BN: tl.constexpr,
) -> Value:
    """Attend to positions `begin` to `end - 1`, each query to those below its `limit`.

    Returns the normalised output and the log2 of the softmax mass.
    """
    channel = tl.arange(0, query.shape[1])[None, :]
    row_max = tl.full((query.shape[0],), -float("inf"), tl.float32)
    total = tl.zeros((query.shape[0],), tl.float32)
    acc = tl.zeros(query.shape, tl.float32)
    for start in range(begin, end, BN):
        position = start + tl.arange(0, BN)
        record = tl.load(page_table + position, position < end, 0).to(tl.int64)
        key = keys + record[:, None] * RECORD + channel
        written = (position < end)[:, None] & ((channel < HEAD) | (query.shape[1] == HEAD))
        score = tl.dot(query, tl.trans(tl.load(key, written, 0.0)), input_precision="ieee")
        score = tl.where(position[None, :] < limit, score * (1.4426950408889634 * SCALE), -float("inf"))
        new_max = tl.maximum(row_max, tl.max(score, 1))
        weight, decay = tl.exp2(score - new_max[:, None]), tl.exp2(row_max - new_max)
        value = tl.load(key + KV_HEADS * HEAD, written, 0.0)
        acc = tl.dot(weight.to(value.dtype), value, acc * decay[:, None], input_precision="ieee")
        total = total * decay + tl.sum(weight, 1)
        row_max = new_max
    return acc / total[:, None], row_max + tl.log2(total)


@triton.jit
def _merge_parts(
    parts: Parts,
    first: Value,
    count: Value,
    head: Value,
    out: Pointer,
    HEAD: tl.constexpr,
    HEADS: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    index, channel = tl.arange(0, MAX_PARTS), tl.arange(0, PADDED)
    at = (first + index).to(tl.int64) * HEADS + head
    weight = tl.load(parts.weight + at, index < count, -float("inf"), cache_modifier=".cg")
    written = (index < count)[:, None] & (channel < HEAD)[None, :]
    outputs = tl.load(parts.output + at[:, None] * HEAD + channel[None, :], written, 0.0, cache_modifier=".cg")
    share = tl.exp2(weight - tl.max(weight))
    tl.store(out + head * HEAD + channel, tl.sum(outputs * share[:, None], 0) / tl.sum(share), channel < HEAD)


@triton.jit
def _decode(
    counts: Counts,
    parts: Parts,
    page_table: Pointer,
    layer: Pointer,
    query: Pointer,
    out: Pointer,
    HEAD: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    RECORD: tl.constexpr,
    SCALE: tl.constexpr,
    PADDED: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program attends one part of one row, for all the query heads of one KV head."""
    let_next_start(PDL)
    GROUP: tl.constexpr = HEADS // KV_HEADS
    kv_head = tl.program_id(0)
    member, channel = tl.arange(0, BM), tl.arange(0, PADDED)
    head = kv_head * GROUP + member
    inside = (member < GROUP)[:, None] & (channel < HEAD)[None, :]
    for part in range(tl.program_id(1), tl.load(counts.parts), tl.num_programs(1)):
        row, index = tl.load(parts.row + part), tl.load(parts.order + part)
        length, table_start = tl.load(parts.length + part), page_table + tl.load(parts.table_start + part)
        span = _span(length)
        count, end = tl.cdiv(length, span), tl.minimum(length, (index + 1) * span)
        wait_for_previous(PDL)
        at = (row * HEADS + head[:, None]) * HEAD + channel[None, :]
        queries, keys = tl.load(query + at, inside, 0.0), layer + kv_head * HEAD
        result, weight = _softmax_over(
            queries, end, table_start, keys, index * span, end, HEAD, KV_HEADS, RECORD, SCALE, BN
        )
        if count == 1:
            tl.store(out + at, result, inside)
        else:
            own = tl.cast(part, tl.int64) * HEADS + head
            tl.store(parts.output + own[:, None] * HEAD + channel[None, :], result, inside)
            tl.store(parts.weight + own, weight, member < GROUP)
            tl.debug_barrier()
            arrived = parts.arrived + row * KV_HEADS + kv_head
            if tl.atomic_add(arrived, 1) == count - 1:  # whichever part ends last merges them all, in order
                tl.store(arrived, 0)
                for merged_head in range(kv_head * GROUP, kv_head * GROUP + GROUP):
                    _merge_parts(parts, part - index, count, merged_head, out + row * HEADS * HEAD, HEAD, HEADS, PADDED)
    if tl.program_id(1) == 0:
        wait_for_previous(PDL)


@triton.jit
def _prompt(
    counts: Counts,
    rows: Rows,
    page_table: Pointer,
    layer: Pointer,
    query: Pointer,
    out: Pointer,
    HEAD: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    RECORD: tl.constexpr,
    SCALE: tl.constexpr,
    PADDED: tl.constexpr,
    BN: tl.constexpr,
    PDL: tl.constexpr,
    OVERLAPS_DECODE: tl.constexpr,
) -> None:
    """One program attends one tile of consecutive prompt rows, for one query head. Long tiles go first.

    With `OVERLAPS_DECODE`, decode attention has already waited for the QKV GEMM, and the two run at the same time.
    """
    let_next_start(PDL)
    head, count = tl.program_id(0), tl.load(counts.tiles)
    member, channel = tl.arange(0, PROMPT_TILE)[:, None], tl.arange(0, PADDED)[None, :]
    keys = layer + head // (HEADS // KV_HEADS) * HEAD
    for nth in range(tl.program_id(1), count, tl.num_programs(1)):
        row, size = tl.load(rows.tile_start + count - 1 - nth), tl.load(rows.tile_rows + count - 1 - nth)
        position, table_start = tl.load(rows.position + row), page_table + tl.load(rows.table_start + row)
        wait_for_previous(PDL and not OVERLAPS_DECODE)
        inside = (member < size) & (channel < HEAD)
        at = ((row + member) * HEADS + head) * HEAD + channel
        result, _ = _softmax_over(
            tl.load(query + at, inside, 0.0),
            position + member + 1,
            table_start,
            keys,
            0,
            position + size,
            HEAD,
            KV_HEADS,
            RECORD,
            SCALE,
            BN,
        )
        tl.store(out + at, result, inside)
    if (tl.program_id(1) == tl.num_programs(1) - 1) & (head == 0):
        wait_for_previous(PDL)


def attend(state: DeviceState, plan: Any, layer: int, scale: float) -> None:
    kv_heads, head_dim = state.pool.shape[3:]
    heads, rows, gpu = state.query.shape[1] // head_dim, state.bucket.rows, gpu_info(state.pool.device)
    padded = max(16, triton.next_power_of_2(head_dim))
    operands = state.page_table, state.pool[0, layer], state.query, state.attended
    in_cuda = gpu.runs_cuda and decode.supports(state)

    def options(prompt: bool) -> dict[str, float]:
        tile = tiles.for_attention(rows, padded * state.pool.element_size(), prompt, in_cuda, gpu)
        sizes = {
            "HEAD": head_dim,
            "HEADS": heads,
            "KV_HEADS": kv_heads,
            "RECORD": state.pool.stride(0),
            "SCALE": scale,
            "PADDED": padded,
        }
        return sizes | {"BN": tile.width, "PDL": gpu.hopper, "num_warps": tile.warps, "num_stages": tile.stages}

    # Programs stride over the work lists, so a grid only has to be about as large as the usual work.
    if in_cuda:
        decode.run(state, layer, scale, gpu)
    else:
        grid = kv_heads, max(limits.MAX_PARTS, tiles.PARTS_PER_ROW * min(rows, len(state.page_table)))
        members = max(16, triton.next_power_of_2(heads // kv_heads))
        launch(_decode, grid, state.counts, state.parts, *operands, BM=members, **options(prompt=False))
    if state.bucket.prompts:
        grid = heads, rows // limits.PROMPT_TILE + 4
        launch(
            _prompt,
            grid,
            state.counts,
            state.rows,
            *operands,
            OVERLAPS_DECODE=in_cuda,
            maxnreg=decode.SPARE_REGISTERS if in_cuda else None,
            **options(prompt=True),
        )
