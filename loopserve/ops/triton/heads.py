"""What follows the QKV GEMM and needs whole heads: the norms on Q and K, and rounding K and V to 8 bits."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from loopserve.ops.state import DeviceState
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
    eps: Value,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    RECORD: tl.constexpr,
    BH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    let_next_start(PDL)
    row, head = tl.program_id(0), tl.program_id(1) * BH + tl.arange(0, BH)[:, None]
    channel, pair = tl.arange(0, BLOCK)[None, :], tl.arange(0, BLOCK // 2)[None, :]
    inside, wanted = (head < HEADS + KV_HEADS) & (channel < HEAD), row < tl.load(count)
    wait_for_previous(PDL)
    if wanted:
        keys = layer + tl.load(record + row).to(tl.int64) * RECORD - HEADS * HEAD
        at = tl.where(head < HEADS, query + row * HEADS * HEAD + head * HEAD, keys + head * HEAD) + channel
        x = tl.load(at, inside, 0.0).to(tl.float32)
        weight = tl.load(norms + tl.where(head < HEADS, 0, HEAD) + channel, inside, 0.0).to(tl.float32)
        x = x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / HEAD + eps) * weight
        rope = cos_sin + row * HEAD + pair
        cos, sin = tl.load(rope, pair < HEAD // 2, 0.0), tl.load(rope + HEAD // 2, pair < HEAD // 2, 0.0)
        even, odd = tl.split(tl.reshape(x, (BH, BLOCK // 2, 2)))
        tl.debug_barrier()
        tl.store(at, tl.reshape(tl.join(even * cos - odd * sin, odd * cos + even * sin), (BH, BLOCK)), inside)


def norm_heads(state: DeviceState, new: NewKV, norms: Tensor, eps: float) -> None:
    """Apply the per-head norms and RoPE to Q and K in place, after the QKV GEMM has stored them."""
    kv_heads, head_dim = state.pool.shape[3:]
    heads = state.query.shape[1] // head_dim
    launch(
        _norm_heads,
        (state.bucket.rows, triton.cdiv(heads + kv_heads, 8)),
        state.counts.computed,
        state.query,
        *new,
        state.cos_sin,
        norms,
        eps,
        HEADS=heads,
        KV_HEADS=kv_heads,
        HEAD=head_dim,
        RECORD=new.records.stride(0),
        BH=8,
        BLOCK=triton.next_power_of_2(head_dim),
        PDL=gpu_info(norms.device).hopper,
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


def quantize_kv(state: DeviceState, layer: Tensor, scales: Tensor) -> None:
    """From `new_kv` into each row's record. `layer` and `scales` are those of record 0."""
    kv_heads, head_dim = state.pool.shape[3:]
    vectors = min(32, triton.next_power_of_2(2 * kv_heads))
    launch(
        _quantize_kv,
        (state.bucket.rows, triton.cdiv(2 * kv_heads, vectors)),
        state.counts.computed,
        state.new_kv,
        state.rows.record,
        layer,
        scales,
        KV_HEADS=kv_heads,
        HEAD=head_dim,
        RECORD=state.pool.stride(0),
        BH=vectors,
        BLOCK=triton.next_power_of_2(head_dim),
        PDL=gpu_info(layer.device).hopper,
    )
