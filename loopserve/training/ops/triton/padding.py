"""Moves rows into attention's padded layout, with RoPE on the way, and back. Both directions of each are gathers."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd import Function

from loopserve.ops.triton.launch import Pointer, Value, launch
from loopserve.training.ops import Layout
from loopserve.training.ops.triton.pairs import load_pairs, split_pairs

_BLOCK = 1024


@triton.jit
def _rotated(x: Value, cos: Value, sin: Value) -> Value:
    even, odd = split_pairs(x.to(tl.float32))
    return tl.interleave(even * cos - odd * sin, even * sin + odd * cos)


@triton.jit
def _pad_forward(
    layout: Layout,
    cos_sin: Pointer,
    heads: Pointer,
    earlier: Pointer,
    queries: Pointer,
    keys: Pointer,
    values: Pointer,
    latest: Pointer,
    earlier_stride: Value,
    Q: tl.constexpr,
    K: tl.constexpr,
    HEAD: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program fills a block of columns in one place. `Q` and `K` are the widths of all their heads."""
    place, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    position = tl.load(layout.place_positions + place)
    row = tl.load(layout.position_rows + position)
    cos, sin = load_pairs(cos_sin + position * HEAD + at % HEAD, at < Q)
    source, in_query, in_key = heads + row * (Q + 2 * K) + at, at < Q, at < K
    query = tl.load(source, in_query & (tl.load(layout.place_rows + place) >= 0), 0.0)
    key, value = tl.load(source + Q, in_key & (row >= 0), 0.0), tl.load(source + Q + K, in_key & (row >= 0), 0.0)
    key = _rotated(key, cos, sin)
    if earlier is not None:
        kept = earlier + position * earlier_stride + at
        key += tl.load(kept, in_key & (row < 0), 0.0)
        value += tl.load(kept + K, in_key & (row < 0), 0.0)
    tl.store(queries + place * Q + at, _rotated(query, cos, sin), in_query)
    tl.store(keys + place * K + at, key, in_key)
    tl.store(values + place * K + at, value, in_key)
    if tl.load(layout.copies + tl.load(layout.copy_starts + position)) == place:
        tl.store(latest + position * (2 * K) + at, key, in_key)
        tl.store(latest + position * (2 * K) + K + at, value, in_key)


@triton.jit
def _pad_backward(
    layout: Layout,
    cos_sin: Pointer,
    d_queries: Pointer,
    d_keys: Pointer,
    d_values: Pointer,
    d_latest: Pointer,
    d_heads: Pointer,
    d_earlier: Pointer,
    Q: tl.constexpr,
    K: tl.constexpr,
    HEAD: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program sums a block of columns over a position's places. The sum goes to its row, or to its earlier KV."""
    position, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row, in_query, in_key = tl.load(layout.position_rows + position), at < Q, at < K
    kv_at = position * (2 * K) + at
    d_key = tl.load(d_latest + kv_at, in_key, 0.0).to(tl.float32)
    d_value = tl.load(d_latest + kv_at + K, in_key, 0.0).to(tl.float32)
    for copy in range(tl.load(layout.copy_starts + position), tl.load(layout.copy_starts + position + 1)):
        padded_at = tl.load(layout.copies + copy) * K + at
        d_key += tl.load(d_keys + padded_at, in_key, 0.0)
        d_value += tl.load(d_values + padded_at, in_key, 0.0)
    if d_earlier is not None:
        tl.store(d_earlier + kv_at, tl.where(row < 0, d_key, 0.0), in_key)
        tl.store(d_earlier + kv_at + K, tl.where(row < 0, d_value, 0.0), in_key)
    if row >= 0:
        cos, sin = load_pairs(cos_sin + position * HEAD + at % HEAD, in_query)
        d_query = tl.load(d_queries + tl.load(layout.row_places + row) * Q + at, in_query, 0.0)
        target = d_heads + row * (Q + 2 * K) + at
        tl.store(target, _rotated(d_query, cos, -sin), in_query)
        tl.store(target + Q, _rotated(d_key, cos, -sin), in_key)
        tl.store(target + Q + K, d_value, in_key)


@triton.jit
def _gather(source: Pointer, index: Pointer, out: Pointer, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    taken = tl.load(index + row)
    tl.store(out + row * WIDTH + at, tl.load(source + taken * WIDTH + at, (at < WIDTH) & (taken >= 0), 0.0), at < WIDTH)


def _gathered(source: Tensor, index: Tensor) -> Tensor:
    """The rows of `source` at `index`, with zeros for -1."""
    out = source.new_empty(len(index), width := source.shape[1])
    launch(
        _gather, (len(index), triton.cdiv(width, _BLOCK)), source.contiguous(), index, out, WIDTH=width, BLOCK=_BLOCK
    )
    return out


class _PadHeads(Function):
    @staticmethod
    def forward(
        ctx: Any, heads: Tensor, earlier: Tensor | None, cos_sin: Tensor, layout: Layout, kv_heads: int
    ) -> tuple[Tensor, ...]:
        places, query_heads, head = len(layout.place_rows), heads.shape[1] - 2 * kv_heads, heads.shape[2]
        ctx.tables, ctx.shape = (layout, torch.view_as_real(cos_sin.contiguous())), heads.shape
        ctx.blocks = triton.cdiv(query_heads * head, _BLOCK)
        ctx.sizes = {"Q": query_heads * head, "K": kv_heads * head, "HEAD": head, "BLOCK": _BLOCK}
        padded = [heads.new_empty(places, count, head) for count in (query_heads, kv_heads, kv_heads)]
        latest = heads.new_empty(len(layout.position_rows), 2, kv_heads, head)
        assert earlier is None or earlier[0].is_contiguous()
        stride = 0 if earlier is None else earlier.stride(0)
        launch(_pad_forward, (places, ctx.blocks), *ctx.tables, heads, earlier, *padded, latest, stride, **ctx.sizes)
        return *padded, latest

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        *d_padded, d_latest = (each.contiguous() for each in gradients)
        results = d_latest.new_empty(ctx.shape), torch.empty_like(d_latest) if ctx.needs_input_grad[1] else None
        launch(_pad_backward, (len(d_latest), ctx.blocks), *ctx.tables, *d_padded, d_latest, *results, **ctx.sizes)
        return *results, None, None, None


class _Unpad(Function):
    @staticmethod
    def forward(ctx: Any, attended: Tensor, layout: Layout) -> Tensor:
        ctx.layout = layout
        return _gathered(attended, layout.row_places)

    @staticmethod
    def backward(ctx: Any, d_rows: Tensor) -> tuple[Tensor, None]:
        return _gathered(d_rows, ctx.layout.place_rows), None


def pad_heads(
    heads: Tensor, earlier: Tensor | None, cos_sin: Tensor, layout: Layout, kv_heads: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    queries, keys, values, latest = _PadHeads.apply(heads.contiguous(), earlier, cos_sin, layout, kv_heads)  # type: ignore[no-untyped-call]
    return queries, keys, values, latest


def unpad(attended: Tensor, layout: Layout) -> Tensor:
    rows: Tensor = _Unpad.apply(attended, layout)  # type: ignore[no-untyped-call]
    return rows
