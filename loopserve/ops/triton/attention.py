"""Attention over records that the page table names. K and V of every row are already in the pool.

KV tiles have one width and start at fixed positions, so a row's result depends on its own length alone.

Decode attention knows nothing of a sliding window: it is given each row as if that began where its window does.

With a relative bias, a row's softmax starts from its sink, which in decode attention is in its first part.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from loopserve.ops import limits, tiles
from loopserve.ops.cuda import decode
from loopserve.ops.cuda import prompt as cuda_prompt
from loopserve.ops.cuda.build import Waits
from loopserve.ops.state import Counts, DeviceState, Parts, Rows, SlidingBuffers
from loopserve.ops.triton.launch import Pointer, Value, gpu_info, launch, let_next_start, wait_for_previous
from loopserve.ops.triton.parts import list_parts, span_of
from loopserve.ops.triton.slots import page_of
from loopserve.planning.plan import PROMPT_TILE

MAX_PARTS = tl.constexpr(limits.MAX_PARTS)
HALF_TILE = tl.constexpr(PROMPT_TILE // 2)  # a whole tile for each program is no faster
LOG2_E = tl.constexpr(1.4426950408889634)


class Bias(NamedTuple):
    by_distance: Tensor
    sinks: Tensor


@triton.jit
def _softmax_over(
    query: Value,
    limit: Value,
    own_position: Value,
    biases: Pointer,
    sinks: Value,
    page_table: Pointer,
    record_pages: Pointer,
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
    WINDOW: tl.constexpr,
    EXTENT: tl.constexpr,
) -> Value:
    """Attend to positions `begin` to `end - 1`, each query to those below its `limit`, or to the last WINDOW of them.

    With an EXTENT, `biases` points to each query's table, and a query without a sink has -inf in `sinks`.

    Returns the normalised output and the log2 of the softmax mass.
    """
    channel = tl.arange(0, query.shape[1])[None, :]
    if scales is None:
        keys, values = layer + kv_head * HEAD, layer + (KV_HEADS + kv_head) * HEAD
    else:
        keys, values = layer + 2 * kv_head * HEAD, layer + (2 * kv_head + 1) * HEAD
    # A tile may lie wholly before a query's window. With a finite start, such a tile adds exactly nothing.
    row_max = tl.full((query.shape[0],), -1e30 if WINDOW else -float("inf"), tl.float32)
    total = tl.zeros((query.shape[0],), tl.float32)
    if EXTENT:
        row_max, total = tl.maximum(sinks * LOG2_E, -1e30), (sinks != -float("inf")).to(tl.float32)
    acc = tl.zeros(query.shape, tl.float32)
    for start in range(begin // BN * BN if WINDOW else begin, end, BN):
        position = start + tl.arange(0, BN)
        wanted = (position < end) & (position >= begin) if WINDOW else position < end
        record = page_of(record_pages, tl.load(page_table + position, wanted, 0))
        at = record[:, None] * RECORD + channel
        written = wanted[:, None] & ((channel < HEAD) | (query.shape[1] == HEAD))
        score = tl.dot(query, tl.trans(tl.load(keys + at, written, 0).to(query.dtype)), input_precision="ieee")
        if scales is not None:
            # Loaded one by one, they would take the layout of the scores, in which 32 threads copy each of them.
            pairs = scales + record[:, None] * (RECORD // 4) + 2 * kv_head + tl.arange(0, 2)[None, :]
            key_scale, value_scale = tl.split(tl.load(pairs, wanted[:, None], 0.0))
            score *= key_scale[None, :]
        if EXTENT:
            distance = own_position - position[None, :]
            bias = tl.load(biases + distance, (position[None, :] < limit) & (distance < EXTENT), 0.0)
            score = tl.fma(score, SCALE, bias.to(tl.float32)) * LOG2_E
        else:
            score *= LOG2_E * SCALE
        score = tl.where(position[None, :] < limit, score, -float("inf"))
        if WINDOW:
            score = tl.where(position[None, :] >= limit - WINDOW, score, -float("inf"))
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
def _bias_of(bias: Bias, row: Value, head: Value, has_sink: Value, HEADS: tl.constexpr, PITCHES: tl.constexpr) -> Value:
    """The `biases` and `sinks` of some queries."""
    biases = bias.by_distance + (row.to(tl.int64) * HEADS + head)[:, None] * PITCHES[0]
    return biases, tl.load(bias.sinks + row.to(tl.int64) * PITCHES[1] + head, has_sink, -float("inf"))


@triton.jit
def _gated(result: Value, query: Pointer, inside: Value, WIDTH: tl.constexpr, PITCH: tl.constexpr) -> Value:
    """If a row of queries is wider than a row of results, its gate follows them."""
    if PITCH > WIDTH:
        result *= tl.sigmoid(tl.load(query + WIDTH, inside, 0.0).to(tl.float32))
    return result


@triton.jit
def _merge_parts(
    parts: Parts,
    first: Value,
    count: Value,
    head: Value,
    query: Pointer,
    out: Pointer,
    HEAD: tl.constexpr,
    HEADS: tl.constexpr,
    PADDED: tl.constexpr,
    PITCH: tl.constexpr,
) -> None:
    index, channel = tl.arange(0, MAX_PARTS), tl.arange(0, PADDED)
    at = (first + index).to(tl.int64) * HEADS + head
    weight = tl.load(parts.weight + at, index < count, -float("inf"), cache_modifier=".cg")
    written = (index < count)[:, None] & (channel < HEAD)[None, :]
    outputs = tl.load(parts.output + at[:, None] * HEAD + channel[None, :], written, 0.0, cache_modifier=".cg")
    share = tl.exp2(weight - tl.max(weight))
    result, offset = tl.sum(outputs * share[:, None], 0) / tl.sum(share), head * HEAD + channel
    tl.store(out + offset, _gated(result, query + offset, channel < HEAD, HEADS * HEAD, PITCH), channel < HEAD)


@triton.jit
def _decode(
    counts: Counts,
    rows: Rows,
    parts: Parts,
    page_table: Pointer,
    record_pages: Pointer,
    layer: Pointer,
    scales: Pointer,
    query: Pointer,
    out: Pointer,
    bias: Bias,
    ROW_PARTS: tl.constexpr,
    HEAD: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    RECORD: tl.constexpr,
    SCALE: tl.constexpr,
    PADDED: tl.constexpr,
    PITCH: tl.constexpr,
    EXTENT: tl.constexpr,
    BIAS_PITCHES: tl.constexpr,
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
        position = tl.load(rows.position + row)[:, None]
        wait_for_previous(PDL)
        biases, sinks = None, None
        if EXTENT:
            biases, sinks = _bias_of(bias, row, head, order == 0, HEADS, BIAS_PITCHES)
        at = ((row * HEADS + head) * HEAD)[:, None] + channel[None, :]
        inside = (member < size)[:, None] & (channel < HEAD)[None, :]
        own_query = query + (row * PITCH + head * HEAD)[:, None] + channel[None, :]
        result, weight = _softmax_over(
            tl.load(own_query, inside, 0.0),
            tl.minimum(position + 1, end),
            position,
            biases,
            sinks,
            table_start,
            record_pages,
            layer,
            scales,
            kv_head,
            order * span,
            end,
            HEAD,
            KV_HEADS,
            RECORD,
            SCALE,
            BN,
            0,
            EXTENT,
        )
        if length <= span:
            tl.store(out + at, _gated(result, own_query, inside, HEADS * HEAD, PITCH), inside)
        else:
            part_index = (row * ROW_PARTS + order).to(tl.int64) * HEADS + head
            tl.store(parts.output + part_index[:, None] * HEAD + channel[None, :], result, inside)
            tl.store(parts.weight + part_index, weight, member < size)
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
                        source, target = query + merged * PITCH, out + merged * HEADS * HEAD
                        _merge_parts(parts, merged * ROW_PARTS, count, each, source, target, HEAD, HEADS, PADDED, PITCH)
    if tl.program_id(1) == 0:
        wait_for_previous(PDL)


@triton.jit(do_not_specialize=["slot_stride"])
def _prompt(
    counts: Counts,
    rows: Rows,
    prompt_lengths: Pointer,
    slot_stride: Value,
    page_table: Pointer,
    record_pages: Pointer,
    layer: Pointer,
    scales: Pointer,
    query: Pointer,
    out: Pointer,
    bias: Bias,
    HEAD: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    RECORD: tl.constexpr,
    SCALE: tl.constexpr,
    PADDED: tl.constexpr,
    PITCH: tl.constexpr,
    EXTENT: tl.constexpr,
    BIAS_PITCHES: tl.constexpr,
    WINDOW: tl.constexpr,
    BN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program attends half a tile of consecutive prompt rows, for one query head. Long tiles go first.

    With `prompt_lengths`, each row attends to its whole prompt.
    """
    let_next_start(PDL)
    head, count = tl.program_id(0), 2 * tl.load(counts.tiles)
    member, channel = tl.arange(0, HALF_TILE)[:, None], tl.arange(0, PADDED)[None, :]
    for nth in range(tl.program_id(1), count, tl.num_programs(1)):
        tile, skipped = (count - 1 - nth) // 2, (count - 1 - nth) % 2 * HALF_TILE
        row, size = tl.load(rows.tile_start + tile), tl.minimum(tl.load(rows.tile_rows + tile) - skipped, HALF_TILE)
        size = tl.where(row < tl.load(counts.computed), size, 0)  # the model's last layer leaves out the unread rows
        position, table_start = tl.load(rows.position + row) + skipped, tl.load(rows.table_start + row)
        row += skipped
        if prompt_lengths is None:
            limit, end = position + tl.minimum(member + 1, size), position + size
        else:
            end = tl.load(prompt_lengths + table_start // slot_stride)
            limit = end
        wait_for_previous(PDL)
        biases, sinks = None, None
        if EXTENT:  # the tile's spare lines repeat its last row, as in `limit`
            own_row = tl.maximum(row + tl.minimum(tl.arange(0, HALF_TILE), size - 1), 0)
            biases, sinks = _bias_of(bias, own_row, head, size > 0, HEADS, BIAS_PITCHES)
        inside = (member < size) & (channel < HEAD)
        at, own_query = (
            ((row + member) * HEADS + head) * HEAD + channel,
            query + (row + member) * PITCH + head * HEAD + channel,
        )
        result, _ = _softmax_over(
            tl.load(own_query, inside, 0.0),
            limit,
            limit - 1,
            biases,
            sinks,
            page_table + table_start,
            record_pages,
            layer,
            scales,
            head // (HEADS // KV_HEADS),
            tl.maximum(position + 1 - WINDOW, 0) if WINDOW else 0,
            tl.where(size > 0, end, 0),
            HEAD,
            KV_HEADS,
            RECORD,
            SCALE,
            BN,
            WINDOW,
            EXTENT,
        )
        tl.store(out + at, _gated(result, own_query, inside, HEADS * HEAD, PITCH), inside)
    if (tl.program_id(1) == tl.num_programs(1) - 1) & (head == 0):
        wait_for_previous(PDL)


@triton.jit(do_not_specialize=["record_ids", "max_rows"])
def _locate_rows(
    count: Pointer,
    rows: Rows,
    sliding: SlidingBuffers,
    record_pages: Pointer,
    row_pages: Pointer,
    record_ids: Value,
    max_rows: Value,
    WINDOW: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program finds one of the pages for some rows. The first also finds where their windows begin."""
    row, page = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1)
    inside = row < tl.load(count)
    record = tl.load(rows.record + row, inside, 0)
    tl.store(row_pages + page * max_rows + row, page_of(record_pages + page * record_ids, record), inside)
    if page == 0:
        position = tl.load(rows.position + row, inside, 0)
        first = tl.maximum(position + 1 - WINDOW, 0)
        tl.store(sliding.position + row, position - first, inside)
        tl.store(sliding.table_start + row, tl.load(rows.table_start + row, inside, 0) + first, inside)


def _for_decode(state: DeviceState) -> DeviceState:
    if not state.attention_window:
        return state
    return replace(
        state, rows=state.rows._replace(position=state.sliding.position, table_start=state.sliding.table_start)
    )


def _in_cuda(state: DeviceState) -> bool:
    return gpu_info(state.pool.device).runs_cuda and decode.supports(state)


def plan_attention(state: DeviceState) -> Any:
    if state.sliding_window:
        pages = state.record_pages, state.row_pages
        grid = triton.cdiv(state.bucket.rows, 128), len(state.row_pages)
        operands = state.counts.computed, state.rows, state.sliding, *pages, *(each.stride(0) for each in pages)
        launch(_locate_rows, grid, *operands, WINDOW=state.sliding_window, BLOCK=128)
    group = state.attended.shape[1] // state.pool[0, 0, 0].numel()
    members = decode.most_members(state.bucket.rows, group) if _in_cuda(state) else tiles.decode_queries(group) // group
    list_parts(_for_decode(state), members, gpu_info(state.pool.device))


def attend(state: DeviceState, plan: Any, layer: int, scale: float, extent: int = 0) -> None:
    kv_heads, head_dim = state.pool.shape[3:]
    heads, rows, gpu = state.attended.shape[1] // head_dim, state.bucket.rows, gpu_info(state.pool.device)
    padded = max(16, triton.next_power_of_2(head_dim))
    kv, decoding, in_cuda = state.layer_kv(layer), _for_decode(state), _in_cuda(state)
    bias = Bias(state.relative.bias, state.relative.sinks) if extent else None
    operands = state.page_table, kv.record_pages, kv.pool, kv.scales, state.query, state.attended, bias

    def options(prompt: bool) -> dict[str, object]:
        tile = tiles.for_attention(rows, padded * state.query.element_size(), prompt, gpu)
        sizes = {
            "HEAD": head_dim,
            "HEADS": heads,
            "KV_HEADS": kv_heads,
            "RECORD": state.pool.stride(0),
            "SCALE": scale,
            "PADDED": padded,
            "PITCH": state.query.shape[1],
            "EXTENT": extent,
            "BIAS_PITCHES": bias and (bias.by_distance.stride(1), bias.sinks.stride(0)),
        }
        return sizes | {"BN": tile.width, "PDL": gpu.hopper, "num_warps": tile.warps, "num_stages": tile.stages}

    # Decode attention needs the memory bus and prompt attention the tensor cores, so the CUDA kernels run side by side.
    if prompt_in_cuda := state.bucket.prompts and in_cuda and gpu.has_wgmma and not extent:
        cuda_prompt.run(state, kv, scale, gpu)
    # Programs stride over the work lists, so a grid only has to be about as large as the usual work.
    if in_cuda:
        decode.run(decoding, kv, scale, extent, gpu, Waits.BEFORE_EXIT if prompt_in_cuda else Waits.BEFORE_READS)
    else:
        grid = kv_heads, max(limits.MAX_PARTS, tiles.PARTS_PER_ROW * min(rows, len(state.page_table)))
        sizes = {"ROW_PARTS": len(state.parts.members), "BM": tiles.decode_queries(heads // kv_heads)}
        launch(_decode, grid, state.counts, decoding.rows, state.parts, *operands, **sizes, **options(prompt=False))
    if state.bucket.prompts and not prompt_in_cuda:
        grid = heads, 2 * rows // PROMPT_TILE + 4
        launch(
            _prompt,
            grid,
            state.counts,
            state.rows,
            state.slots.prompt_length if state.prefix_lm else None,
            state.page_table.stride(0),
            *operands,
            WINDOW=state.attention_window,
            **options(prompt=True),
        )
