"""Attention with a bias by distance and with sinks, over the work lists of `plan_attention`.

KV tiles have one width and start at fixed positions, so a row's result depends on its own length alone. A row's softmax
starts from its sink, which in decode attention is in its first part.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from loopserve.ops import limits, tiles
from loopserve.ops.state import Counts, DeviceState, Parts, Rows
from loopserve.ops.triton.launch import Pointer, Value, gpu_info, launch, let_next_start, prefetch, wait_for_previous
from loopserve.ops.triton.parts import MAX_PARTS, MIN_SPAN, span_of
from loopserve.ops.triton.slots import page_of
from loopserve.planning.plan import PROMPT_TILE

LOG2_E = tl.constexpr(1.4426950408889634)
HALF_TILE = tl.constexpr(PROMPT_TILE // 2)
MERGED_AT_ONCE = tl.constexpr(8)  # parts
INT8_HEADROOM = tl.constexpr(64.0)  # keeps small shares, times the scales of V, within float16's range
_MOST_PREFETCHING_ROWS = 64


class Operands(NamedTuple):
    page_table: Tensor
    layer: Tensor  # of page 0
    query: Tensor
    query_side: Tensor
    bias: Tensor
    out: Tensor


class Sizes(NamedTuple):
    head: int
    heads: int
    kv_heads: int
    padded: int
    record: int  # the strides of the pool, in elements
    to_value: int
    to_next_head: int
    side_pitch: int
    bias_pitch: int
    extent: int
    tile: int
    scale: float


@triton.jit
def _attend(
    operands: Operands,
    record_pages: Pointer,
    scales: Pointer,
    row: Value,
    head: Value,
    is_wanted: Value,
    position: Value,
    has_sink: Value,
    table_start: Value,
    kv_head: Value,
    begin: Value,
    end: Value,
    S: tl.constexpr,
    WINDOW: tl.constexpr,
) -> Value:
    """Each query is a `head` of a `row` at a `position`. It sees what it may of positions `begin` to `end - 1`.

    Returns the normalised output and the log2 of the softmax mass.
    """
    channel = tl.arange(0, S.padded)[None, :]
    in_head, index = (channel < S.head) | (S.padded == S.head), row.to(tl.int64) * S.heads + head
    query = tl.load(operands.query + index[:, None] * S.head + channel, is_wanted[:, None] & in_head, 0.0)
    sinks = operands.query_side + row.to(tl.int64) * S.side_pitch + (S.side_pitch - S.heads) + head
    # With a finite start, a tile that a query sees nothing of adds exactly nothing.
    highest = tl.load(sinks, is_wanted & has_sink, -1e30) * LOG2_E
    mass, acc = tl.where(is_wanted & has_sink, 1.0, 0.0), tl.zeros(query.shape, tl.float32)
    keys, biases = operands.layer + kv_head * S.to_next_head + channel, operands.bias + index[:, None] * S.bias_pitch
    for start in range(begin // S.tile * S.tile, end, S.tile):
        seen = start + tl.arange(0, S.tile)
        exists, distance = (seen >= begin) & (seen < end), position[:, None] - seen[None, :]
        is_visible = (distance >= 0) & exists[None, :]
        if WINDOW > 0:
            is_visible &= distance < WINDOW
        page = page_of(record_pages, tl.load(operands.page_table + table_start + seen, exists, 0))
        at, written = keys + page[:, None] * S.record, exists[:, None] & in_head
        bias = tl.load(biases + distance, is_wanted[:, None] & is_visible & (distance < S.extent), 0.0)
        score = tl.dot(query, tl.trans(tl.load(at, written, 0).to(query.dtype)), input_precision="ieee")
        if scales is not None:
            pairs = scales + page[:, None] * (S.record // 4) + 2 * kv_head + tl.arange(0, 2)[None, :]
            key_scale, value_scale = tl.split(tl.load(pairs, exists[:, None], 0.0))
            score *= key_scale[None, :]
        score = tl.where(is_visible, tl.fma(score, S.scale, bias.to(tl.float32)) * LOG2_E, -float("inf"))
        new_highest = tl.maximum(highest, tl.max(score, 1))
        share, decay = tl.exp2(score - new_highest[:, None]), tl.exp2(highest - new_highest)
        mass, highest = tl.fma(mass, decay, tl.sum(share, 1)), new_highest
        value = tl.load(at + S.to_value, written, 0).to(query.dtype)
        if scales is not None:
            share *= (value_scale * INT8_HEADROOM)[None, :]
        acc = tl.dot(share.to(value.dtype), value, acc * decay[:, None], input_precision="ieee")
    if scales is not None:
        acc /= INT8_HEADROOM
    mass = tl.where(is_wanted, mass, 1.0)
    return acc / mass[:, None], highest + tl.log2(mass)


@triton.jit
def _store_gated(operands: Operands, result: Value, row: Value, head: Value, is_wanted: Value, S: tl.constexpr) -> None:
    channel, row = tl.arange(0, S.padded)[None, :], row.to(tl.int64)[:, None]
    at, inside = head[:, None] * S.head + channel, is_wanted[:, None] & (channel < S.head)
    gate = tl.load(operands.query_side + row * S.side_pitch + S.heads * S.head + at, inside, 0.0)
    tl.store(operands.out + row * (S.heads * S.head) + at, result * tl.sigmoid(gate), inside)


@triton.jit
def _merge_parts(
    operands: Operands,
    parts: Parts,
    row: Value,
    count: Value,
    kv_head: Value,
    S: tl.constexpr,
    ROW_PARTS: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
) -> None:
    """For all the query heads of one KV head."""
    GROUP: tl.constexpr = S.heads // S.kv_heads
    PADDED: tl.constexpr = S.padded
    nth, channel = tl.arange(0, PADDED_GROUP), tl.arange(0, PADDED)[None, None, :]
    head, every = kv_head * GROUP + tl.minimum(nth, GROUP - 1), tl.arange(0, MAX_PARTS)[None, :]
    first = (row.to(tl.int64) * ROW_PARTS * S.heads + head)[:, None]
    weights = tl.load(parts.weight + first + every * S.heads, every < count, -float("inf"), cache_modifier=".cg")
    highest, acc = tl.max(weights, 1)[:, None], tl.zeros((PADDED_GROUP, PADDED), tl.float32)
    for start in range(0, count, MERGED_AT_ONCE):
        order = start + tl.arange(0, MERGED_AT_ONCE)[None, :]
        at = first + order * S.heads
        share = tl.exp2(tl.load(parts.weight + at, order < count, -float("inf"), cache_modifier=".cg") - highest)
        written = (order < count)[:, :, None] & (channel < S.head)
        outputs = tl.load(parts.output + at[:, :, None] * S.head + channel, written, 0.0, cache_modifier=".cg")
        acc += tl.sum(outputs * share[:, :, None], 1)
    _store_gated(operands, acc / tl.sum(tl.exp2(weights - highest), 1)[:, None], row + 0 * nth, head, nth < GROUP, S)


@triton.jit
def _decode_with_bias(
    counts: Counts,
    positions: Pointer,
    parts: Parts,
    operands: Operands,
    record_pages: Pointer,
    scales: Pointer,
    S: tl.constexpr,
    ROW_PARTS: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    BM: tl.constexpr,
    PREFETCH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program attends one part, for the rows that share it and the query heads of one KV head.

    While the kernels before it run, it prefetches the start of its KV, of which a head has `PREFETCH` bytes.
    """
    let_next_start(PDL)
    GROUP: tl.constexpr = S.heads // S.kv_heads
    kv_head, column, channel = tl.program_id(0), tl.arange(0, BM), tl.arange(0, S.padded)[None, :]
    head = kv_head * GROUP + column % GROUP
    for part in range(tl.program_id(1), tl.load(counts.parts), tl.num_programs(1)):
        own_row, order, size = tl.load(parts.row + part), tl.load(parts.order + part), tl.load(parts.size + part)
        length, table_start = tl.load(parts.length + part), tl.load(parts.table_start + part)
        members, span = parts.members + tl.load(parts.first_member + part), span_of(length)
        begin, end = order * span, tl.minimum(length, (order + 1) * span)
        if PREFETCH > 0:
            early = tl.minimum(begin + tl.arange(0, MIN_SPAN), end - 1)
            keys = operands.layer + page_of(record_pages, tl.load(operands.page_table + table_start + early)) * S.record
            prefetch(keys + kv_head * S.to_next_head, PREFETCH)
            prefetch(keys + kv_head * S.to_next_head + S.to_value, PREFETCH)
        wait_for_previous(PDL)
        for first in range(0, size, BM // GROUP):
            member = first + column // GROUP
            is_wanted = (member < size) & (column < BM // GROUP * GROUP)
            row = tl.load(members + member, is_wanted & (size > 1), own_row)
            position = tl.load(positions + row)
            result, weight = _attend(
                operands,
                record_pages,
                scales,
                row,
                head,
                is_wanted,
                position,
                order == 0,
                table_start,
                kv_head,
                begin,
                end,
                S,
                0,
            )
            if length <= span:
                _store_gated(operands, result, row, head, is_wanted, S)
            else:
                at = (row * ROW_PARTS + order).to(tl.int64) * S.heads + head
                tl.store(parts.output + at[:, None] * S.head + channel, result, is_wanted[:, None] & (channel < S.head))
                tl.store(parts.weight + at, weight, is_wanted)
        if length > span:
            tl.debug_barrier()
            for nth in range(size):
                merged = tl.load(members + nth, size > 1, own_row)
                count, arrived = tl.load(positions + merged) // span + 1, parts.arrived + merged * S.kv_heads + kv_head
                if tl.atomic_add(arrived, 1) == count - 1:  # whichever part of a row ends last merges all, in order
                    tl.store(arrived, 0)
                    _merge_parts(operands, parts, merged, count, kv_head, S, ROW_PARTS, PADDED_GROUP)
    if tl.program_id(1) == 0:
        wait_for_previous(PDL)


@triton.jit
def _prompt_with_bias(
    counts: Counts,
    rows: Rows,
    operands: Operands,
    record_pages: Pointer,
    scales: Pointer,
    S: tl.constexpr,
    WINDOW: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program attends half a tile of consecutive prompt rows, for one query head. Long tiles go first."""
    let_next_start(PDL)
    count, member = 2 * tl.load(counts.tiles), tl.arange(0, HALF_TILE)
    head, kv_head = tl.program_id(0) + 0 * member, tl.program_id(0) // (S.heads // S.kv_heads)
    wait_for_previous(PDL)
    for nth in range(tl.program_id(1), count, tl.num_programs(1)):
        tile, skipped = (count - 1 - nth) // 2, (count - 1 - nth) % 2 * HALF_TILE
        top, size = tl.load(rows.tile_start + tile), tl.minimum(tl.load(rows.tile_rows + tile) - skipped, HALF_TILE)
        first, table_start = tl.load(rows.position + top) + skipped, tl.load(rows.table_start + top)
        row, begin = top + skipped + member, tl.maximum(first + 1 - WINDOW, 0) * (WINDOW > 0)
        end, is_wanted = tl.where(size > 0, first + size, 0), member < size
        result = _attend(
            operands,
            record_pages,
            scales,
            row,
            head,
            is_wanted,
            first + member,
            True,
            table_start,
            kv_head,
            begin,
            end,
            S,
            WINDOW,
        )[0]
        _store_gated(operands, result, row, head, is_wanted, S)


def attend_with_bias(state: DeviceState, plan: Any, layer: int, scale: float, extent: int) -> None:
    (kv_heads, head_dim), kv, buffers = state.pool.shape[3:], state.layer_kv(layer), state.relative
    heads, rows, gpu = state.attended.shape[1] // head_dim, state.bucket.rows, gpu_info(state.pool.device)
    padded, head_bytes = max(16, triton.next_power_of_2(head_dim)), head_dim * state.pool.element_size()
    tensors = Operands(state.page_table, kv.pool, state.query, buffers.query_side, buffers.bias, state.attended)
    operands, padded_group = (tensors, kv.record_pages, kv.scales), triton.next_power_of_2(heads // kv_heads)

    def options(prompt: bool) -> dict[str, object]:
        tile = tiles.for_attention(rows, padded * state.query.element_size(), prompt, gpu)
        pitches = *kv.pool.stride()[:3], buffers.query_side.shape[1], buffers.bias.shape[2]
        sizes = Sizes._make((head_dim, heads, kv_heads, padded, *pitches, extent, tile.width, scale))
        return {"S": sizes, "PDL": gpu.hopper, "num_warps": tile.warps, "num_stages": tile.stages}

    launch(
        _decode_with_bias,
        (kv_heads, max(limits.MAX_PARTS, tiles.PARTS_PER_ROW * min(rows, len(state.page_table)))),
        state.counts,
        state.sliding.position if state.attention_window else state.rows.position,
        state.parts,
        *operands,
        ROW_PARTS=len(state.parts.members),
        PADDED_GROUP=padded_group,
        BM=max(16, padded_group),
        PREFETCH=head_bytes * (gpu.hopper and rows <= _MOST_PREFETCHING_ROWS and head_bytes % 16 == 0),
        **options(prompt=False),
    )
    if state.bucket.prompts:
        grid, lists = (heads, 2 * rows // PROMPT_TILE + 4), (state.counts, state.rows)
        launch(_prompt_with_bias, grid, *lists, *operands, WINDOW=state.attention_window, **options(prompt=True))
