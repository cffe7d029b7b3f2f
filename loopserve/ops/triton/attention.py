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
from loopserve.ops.triton.parts import list_parts, span_of

MAX_PARTS = tl.constexpr(limits.MAX_PARTS)
PROMPT_TILE = tl.constexpr(limits.PROMPT_TILE)


@triton.jit
def _softmax_over(
    query: Value,
    limit: Value,
    page_table: Pointer,
    layer: Pointer,
    scales: Pointer,
    kv_head: Value,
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
    if scales is None:
        keys, values = layer + kv_head * HEAD, layer + (KV_HEADS + kv_head) * HEAD
    else:
        keys, values = layer + 2 * kv_head * HEAD, layer + (2 * kv_head + 1) * HEAD
    row_max = tl.full((query.shape[0],), -float("inf"), tl.float32)
    total = tl.zeros((query.shape[0],), tl.float32)
    acc = tl.zeros(query.shape, tl.float32)
    for start in range(begin, end, BN):
        position = start + tl.arange(0, BN)
        record = tl.load(page_table + position, position < end, 0).to(tl.int64)
        at = record[:, None] * RECORD + channel
        written = (position < end)[:, None] & ((channel < HEAD) | (query.shape[1] == HEAD))
        score = tl.dot(query, tl.trans(tl.load(keys + at, written, 0).to(query.dtype)), input_precision="ieee")
        if scales is not None:
            # Loaded one by one, they would take the layout of the scores, in which 32 threads copy each of them.
            pairs = scales + record[:, None] * (RECORD // 4) + 2 * kv_head + tl.arange(0, 2)[None, :]
            key_scale, value_scale = tl.split(tl.load(pairs, (position < end)[:, None], 0.0))
            score *= key_scale[None, :]
        score = tl.where(position[None, :] < limit, score * (1.4426950408889634 * SCALE), -float("inf"))
        new_max = tl.maximum(row_max, tl.max(score, 1))
        weight, decay = tl.exp2(score - new_max[:, None]), tl.exp2(row_max - new_max)
        total = total * decay + tl.sum(weight, 1)
        value = tl.load(values + at, written, 0).to(query.dtype)
        if scales is not None:  # the factor keeps small weights within float16's range
            weight *= (64 * value_scale)[None, :]
        acc = tl.dot(weight.to(value.dtype), value, acc * decay[:, None], input_precision="ieee")
        row_max = new_max
    if scales is not None:
        acc *= 1 / 64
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
    rows: Rows,
    parts: Parts,
    page_table: Pointer,
    layer: Pointer,
    scales: Pointer,
    query: Pointer,
    out: Pointer,
    ROW_PARTS: tl.constexpr,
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
    """One program attends one part, for all the rows that share it and all the query heads of one KV head."""
    let_next_start(PDL)
    GROUP: tl.constexpr = HEADS // KV_HEADS
    kv_head, channel = tl.program_id(0), tl.arange(0, PADDED)
    member, head = tl.arange(0, BM) // GROUP, kv_head * GROUP + tl.arange(0, BM) % GROUP
    for part in range(tl.program_id(1), tl.load(counts.parts), tl.num_programs(1)):
        own_row, order, size = tl.load(parts.row + part), tl.load(parts.order + part), tl.load(parts.size + part)
        length, table_start = tl.load(parts.length + part), page_table + tl.load(parts.table_start + part)
        members, span = parts.members + tl.load(parts.first_member + part), span_of(length)
        row, end = (
            tl.load(members + member, (size > 1) & (member < size), own_row),
            tl.minimum(length, (order + 1) * span),
        )
        wait_for_previous(PDL)
        at = ((row * HEADS + head) * HEAD)[:, None] + channel[None, :]
        inside = (member < size)[:, None] & (channel < HEAD)[None, :]
        queries = tl.load(query + at, inside, 0.0)
        result, weight = _softmax_over(
            queries, end, table_start, layer, scales, kv_head, order * span, end, HEAD, KV_HEADS, RECORD, SCALE, BN
        )
        if length <= span:
            tl.store(out + at, result, inside)
        else:
            own = (row * ROW_PARTS + order).to(tl.int64) * HEADS + head
            tl.store(parts.output + own[:, None] * HEAD + channel[None, :], result, inside)
            tl.store(parts.weight + own, weight, member < size)
            tl.debug_barrier()
            for nth in range(size):
                merged = tl.load(members + nth, size > 1, own_row)
                count, arrived = (
                    tl.load(rows.position + merged) // span + 1,
                    parts.arrived + merged * KV_HEADS + kv_head,
                )
                if tl.atomic_add(arrived, 1) == count - 1:  # whichever part of a row ends last merges all, in order
                    tl.store(arrived, 0)
                    for each in range(kv_head * GROUP, kv_head * GROUP + GROUP):
                        target = out + merged * HEADS * HEAD
                        _merge_parts(parts, merged * ROW_PARTS, count, each, target, HEAD, HEADS, PADDED)
    if tl.program_id(1) == 0:
        wait_for_previous(PDL)


@triton.jit
def _prompt(
    counts: Counts,
    rows: Rows,
    page_table: Pointer,
    layer: Pointer,
    scales: Pointer,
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
            layer,
            scales,
            head // (HEADS // KV_HEADS),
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


def _in_cuda(state: DeviceState) -> bool:
    return gpu_info(state.pool.device).runs_cuda and decode.supports(state)


def plan_attention(state: DeviceState) -> Any:
    group = state.query.shape[1] // state.pool[0, 0, 0].numel()
    members = decode.most_members(state.bucket.rows, group) if _in_cuda(state) else tiles.decode_queries(group) // group
    list_parts(state, members, gpu_info(state.pool.device))


def attend(state: DeviceState, plan: Any, layer: int, scale: float) -> None:
    kv_heads, head_dim = state.pool.shape[3:]
    heads, rows, gpu = state.query.shape[1] // head_dim, state.bucket.rows, gpu_info(state.pool.device)
    padded = max(16, triton.next_power_of_2(head_dim))
    scales, in_cuda = None if state.pool_scales is None else state.pool_scales[0, layer], _in_cuda(state)
    operands = state.page_table, state.pool[0, layer], scales, state.query, state.attended

    def options(prompt: bool) -> dict[str, float]:
        tile = tiles.for_attention(rows, padded * state.query.element_size(), prompt, in_cuda, gpu)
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
        sizes = {"ROW_PARTS": len(state.parts.members), "BM": tiles.decode_queries(heads // kv_heads)}
        launch(_decode, grid, state.counts, state.rows, state.parts, *operands, **sizes, **options(prompt=False))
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
