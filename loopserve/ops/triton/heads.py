"""What follows the QKV GEMM and needs whole heads: the norms and gains on Q and K, and rounding K and V to 8 bits."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from loopserve.ops import QkvWeights
from loopserve.ops.state import DeviceState, LayerKV
from loopserve.ops.triton.launch import Pointer, Value, gpu_info, launch, let_next_start, wait_for_previous


class NewKV(NamedTuple):
    """Where the QKV GEMM stores K and V: those of row `i` go to `records[record[i]]`."""

    record: Tensor
    records: Tensor


@triton.jit
def _norm_heads(
    count: Pointer,
    query: Pointer,
    record: Pointer,
    layer: Pointer,
    cos_sin: Pointer,
    norms: Pointer,
    gains: Pointer,
    eps: Value,
    gain_scale: Value,
    HEADS: tl.constexpr,
    QUERIES: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    RECORD: tl.constexpr,
    BH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`query` has QUERIES heads: HEADS of Q, and then those of any gate."""
    let_next_start(PDL)
    row, head = tl.program_id(0), tl.program_id(1) * BH + tl.arange(0, BH)[:, None]
    channel, pair = tl.arange(0, BLOCK)[None, :], tl.arange(0, BLOCK // 2)[None, :]
    wanted = row < tl.load(count)
    inside, turns = (head < QUERIES + KV_HEADS) & (channel < HEAD) & wanted, (pair < HEAD // 2) & wanted
    keys = layer + tl.load(record + row, wanted, 0).to(tl.int64) * RECORD - QUERIES * HEAD
    at = tl.where(head < QUERIES, query + row * QUERIES * HEAD + head * HEAD, keys + head * HEAD) + channel
    weight = tl.load(norms + tl.where(head < HEADS, 0, HEAD) + channel, inside, 0.0)
    cos, sin = (
        tl.load(cos_sin + row * HEAD + pair, turns, 0.0),
        tl.load(cos_sin + row * HEAD + HEAD // 2 + pair, turns, 0.0),
    )
    if gains is not None:
        gain = tl.load(gains + head * HEAD + channel, inside & (head < QUERIES), 0.0).to(tl.float32) * gain_scale
    wait_for_previous(PDL)
    if wanted:
        raw = tl.load(at, inside, 0.0).to(tl.float32)
        x = raw * tl.rsqrt(tl.sum(raw * raw, 1, keep_dims=True) / HEAD + eps) * weight.to(tl.float32)
        even, odd = tl.split(tl.reshape(x, (BH, BLOCK // 2, 2)))
        x = tl.reshape(tl.join(even * cos - odd * sin, odd * cos + even * sin), (BH, BLOCK))
        if QUERIES > HEADS:
            x = tl.where((head >= HEADS) & (head < QUERIES), raw, x)
        if gains is not None:
            x = tl.where(head < QUERIES, x * (gain * gain), x)
        tl.debug_barrier()
        tl.store(at, x, inside)


def norm_heads(state: DeviceState, new: NewKV, projection: QkvWeights) -> None:
    """Apply the per-head norms, RoPE and the gains in place, after the QKV GEMM has stored Q and K."""
    kv_heads, head_dim = state.pool.shape[3:]
    queries = state.query.shape[1] // head_dim
    launch(
        _norm_heads,
        (state.bucket.rows, triton.cdiv(queries + kv_heads, 8)),
        state.counts.computed,
        state.query,
        *new,
        state.cos_sin,
        projection.head_norms,
        projection.gains,
        projection.eps,
        float(projection.gain_scale),
        HEADS=state.attended.shape[1] // head_dim,
        QUERIES=queries,
        KV_HEADS=kv_heads,
        HEAD=head_dim,
        RECORD=new.records.stride(0),
        BH=8,
        BLOCK=triton.next_power_of_2(head_dim),
        PDL=gpu_info(state.pool.device).hopper,
    )


@triton.jit
def _quantize_kv(
    count: Pointer,
    new_kv: Pointer,
    record: Pointer,
    layer: Pointer,
    scales: Pointer,
    KV_HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    RECORD: tl.constexpr,
    BH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    let_next_start(PDL)
    row, channel = tl.program_id(0), tl.arange(0, BLOCK)[None, :]
    vector = tl.program_id(1) * BH + tl.arange(0, BH)[:, None]  # in the pool's order: K and V of each head in turn
    inside, wanted = (vector < 2 * KV_HEADS) & (channel < HEAD), row < tl.load(count)
    start = tl.load(record + row, wanted, 0).to(tl.int64) * RECORD
    wait_for_previous(PDL)
    if wanted:
        source = new_kv + ((2 * row + vector % 2) * KV_HEADS + vector // 2) * HEAD
        x = tl.load(source + channel, inside, 0.0).to(tl.float32)
        scale = tl.max(tl.abs(x), 1, keep_dims=True) / 127
        rounded = tl.floor(x * (1 / tl.maximum(scale, 1e-37)) + 0.5)
        tl.store(layer + start + vector * HEAD + channel, rounded.to(tl.int8), inside)
        tl.store(scales + start // 4 + vector, scale, vector < 2 * KV_HEADS)


def quantize_kv(state: DeviceState, layer: LayerKV) -> None:
    """From `new_kv` into each row's page."""
    kv_heads, head_dim = state.pool.shape[3:]
    vectors = min(32, triton.next_power_of_2(2 * kv_heads))
    launch(
        _quantize_kv,
        (state.bucket.rows, triton.cdiv(2 * kv_heads, vectors)),
        state.counts.computed,
        state.new_kv,
        layer.row_pages,
        layer.pool,
        layer.scales,
        KV_HEADS=kv_heads,
        HEAD=head_dim,
        RECORD=state.pool.stride(0),
        BH=vectors,
        BLOCK=triton.next_power_of_2(head_dim),
        PDL=gpu_info(layer.pool.device).hopper,
    )
