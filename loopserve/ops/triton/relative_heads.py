"""From the projections of attention with a relative bias to its heads of Q, K and V, and to its bias by distance.

It is one kernel. A row has a program for K, one for V, one for Q and its gate, and one for each range of distances.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from loopserve.ops import Convolution, HeadWeights, LogScaling, limits
from loopserve.ops.state import ConvHistory, DeviceState
from loopserve.ops.triton.convolution import keep_input, load_input, stored_input
from loopserve.ops.triton.heads import NewKV, quantize_kv
from loopserve.ops.triton.launch import Pointer, Value, gpu_info, launch, let_next_start, wait_for_previous

CLIP_EPS = tl.constexpr(limits.CLIP_EPS)
_DISTANCES = 256


class Convolved(NamedTuple):
    """K or V."""

    projected: Tensor
    taps: Tensor
    history: Tensor


@triton.jit
def _clipped(x: Value, longest: Value) -> Value:
    return x * tl.minimum(longest / (tl.sqrt(tl.sum(x * x, 1)) + CLIP_EPS), 1.0)[:, None]


@triton.jit
def _convolved_heads(
    conv: ConvHistory,
    part: Convolved,
    row: Value,
    head: Value,
    at: Value,
    inside: Value,
    KV_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PITCH: tl.constexpr,
    SIZE: tl.constexpr,
    REACH: tl.constexpr,
    PDL: tl.constexpr,
) -> Value:
    """Before the convolution's scale. This waits for the previous kernel."""
    taps: Value = ()
    stored: Value = ()
    others: Value = ()
    for tap in tl.static_range(REACH):
        taps += (tl.load(part.taps + tap * WIDTH + at, inside, 0.0),)
        stored += (stored_input(conv, part.history, row, tap, at, inside, SIZE, REACH),)
        others += (tl.load(conv.earlier_rows + row * REACH + tap),)
    taps += (tl.load(part.taps + REACH * WIDTH + at, inside, 0.0),)
    wait_for_previous(PDL)
    own = load_input(part.projected + row * PITCH + at, inside, part.history, 0, 1)
    total = own
    for tap in tl.static_range(REACH + 1):
        x, weight = own, taps[tap]
        if tap < REACH:
            fresh = load_input(
                part.projected + others[tap] * PITCH + at, inside & (others[tap] >= 0), part.history, 0, 1
            )
            x = tl.where(others[tap] >= 0, fresh, stored[tap])
        if PITCH > WIDTH:
            by_lag = part.projected + row * PITCH + WIDTH + head * (REACH + 1)
            weight += tl.load(by_lag + (REACH - tap), head < KV_HEADS, 0.0)
        total = tl.fma(x, weight, total)
    keep_input(conv, part.history, row, own, at, inside, SIZE)
    return total


@triton.jit
def _scaled_heads(
    source: Pointer,
    gains: Pointer,
    longest: Value,
    factor: Value,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    PDL: tl.constexpr,
) -> Value:
    """Q, or the weights of the profiles, with their offsets and their mask. This waits for the previous kernel."""
    head, channel = tl.arange(0, BM)[:, None], tl.arange(0, BN)[None, :]
    at, inside = head * HEAD + channel, (head < HEADS) & (channel < HEAD)
    gain = tl.load(gains + at, inside, 0.0).to(tl.float32)
    wait_for_previous(PDL)
    return _clipped(tl.load(source + at, inside, 0.0) * gain, longest) * factor, at, inside


@triton.jit
def _prepare_heads(
    count: Pointer,
    positions: Pointer,
    conv: ConvHistory,
    keys: Convolved,
    values: Convolved,
    query_side: Pointer,
    query_gains: Pointer,
    profile_gains: Pointer,
    profiles: Pointer,
    row_pages: Pointer,
    layer: Pointer,
    query: Pointer,
    bias: Pointer,
    scale: Value,
    longest_head: Value,
    longest_weights: Value,
    eps: Value,
    LOG_START: tl.constexpr,
    LOG_RATE: tl.constexpr,
    HEAD: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    PROFILES: tl.constexpr,
    EXTENT: tl.constexpr,
    PADDED: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    PADDED_KV_HEADS: tl.constexpr,
    PADDED_PROFILES: tl.constexpr,
    DISTANCES: tl.constexpr,
    KEY_PITCH: tl.constexpr,
    QUERY_PITCH: tl.constexpr,
    BIAS_PITCH: tl.constexpr,
    RECORD: tl.constexpr,
    SIZE: tl.constexpr,
    REACH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    let_next_start(PDL)
    WIDTH: tl.constexpr = KV_HEADS * HEAD
    row, role = tl.program_id(0), tl.program_id(1)
    position = tl.load(positions + row, row < tl.load(count), -1)
    factor = 1 + LOG_RATE * tl.log(tl.maximum((position + 1).to(tl.float32) / LOG_START, 1.0))
    own = query_side + row.to(tl.int64) * QUERY_PITCH
    if position < tl.maximum(role - 3, 0) * DISTANCES:
        wait_for_previous(PDL)
    elif role < 2:
        head, channel = tl.arange(0, PADDED_KV_HEADS)[:, None], tl.arange(0, PADDED)[None, :]
        at, inside = head * HEAD + channel, (head < KV_HEADS) & (channel < HEAD)
        target = layer + tl.load(row_pages + row).to(tl.int64) * RECORD + role * WIDTH + at
        if role == 0:
            key = _convolved_heads(conv, keys, row, head, at, inside, KV_HEADS, WIDTH, KEY_PITCH, SIZE, REACH, PDL)
            tl.store(target, _clipped(key * scale, longest_head), inside)
        else:
            value = _convolved_heads(conv, values, row, head, at, inside, KV_HEADS, WIDTH, KEY_PITCH, SIZE, REACH, PDL)
            value *= scale
            tl.store(target, value * tl.rsqrt(tl.sum(value * value, 1) / HEAD + eps)[:, None], inside)
    elif role == 2:
        heads, offset, exists = _scaled_heads(
            own, query_gains, longest_head, factor, HEADS, HEAD, PADDED_HEADS, PADDED, PDL
        )
        gate = tl.load(own + HEADS * HEAD + offset, exists)
        tl.store(query + row * (2 * HEADS * HEAD) + offset, heads, exists)
        tl.store(query + (2 * row + 1) * (HEADS * HEAD) + offset, gate, exists)
    else:
        distance = (role - 3) * DISTANCES + tl.arange(0, DISTANCES)[None, :]
        profile, each_head = tl.arange(0, PADDED_PROFILES)[:, None], tl.arange(0, PADDED_HEADS)[:, None]
        curves = tl.load(profiles + profile * EXTENT + distance, (profile < PROFILES) & (distance < EXTENT), 0.0)
        amounts = _scaled_heads(
            own + 2 * HEADS * HEAD,
            profile_gains,
            longest_weights,
            factor,
            HEADS,
            PROFILES,
            PADDED_HEADS,
            PADDED_PROFILES,
            PDL,
        )[0]
        by_distance = tl.dot(amounts.to(curves.dtype), curves, input_precision="ieee")
        written = (each_head < HEADS) & (distance < EXTENT)
        tl.store(bias + (row.to(tl.int64) * HEADS + each_head) * BIAS_PITCH + distance, by_distance, written)


def prepare_heads(state: DeviceState, keys: Tensor, values: Tensor, weights: HeadWeights, layer: int) -> None:
    def convolved(projected: Tensor, convolution: Convolution) -> Convolved:
        return Convolved(projected, convolution.taps, convolution.history(state))

    kv, (profiles, extent), (kv_heads, head_dim) = state.layer_kv(layer), weights.profiles.shape, state.pool.shape[3:]
    heads, scaling, padded = len(weights.query_gains), weights.log_scaling or LogScaling(1, 0), triton.next_power_of_2
    new = NewKV(kv.row_pages, kv.pool.flatten(1)) if kv.scales is None else NewKV(state.row_index, state.new_kv)
    distances = min(_DISTANCES, max(16, padded(extent)))
    launch(
        _prepare_heads,
        (state.bucket.rows, 3 + triton.cdiv(extent, distances)),
        state.counts.computed,
        state.rows.position,
        state.conv,
        convolved(keys, weights.key_convolution),
        convolved(values, weights.value_convolution),
        state.relative.query_side,
        weights.query_gains,
        weights.profile_gains,
        weights.profiles,
        *new,
        state.query,
        state.relative.bias,
        weights.key_convolution.scale,
        float(weights.longest_head),
        float(weights.longest_weights),
        weights.eps,
        LOG_START=float(scaling.start),
        LOG_RATE=float(scaling.rate),
        HEAD=head_dim,
        HEADS=heads,
        KV_HEADS=kv_heads,
        PROFILES=profiles,
        EXTENT=extent,
        PADDED=padded(head_dim),
        PADDED_HEADS=max(16, padded(heads)),
        PADDED_KV_HEADS=padded(kv_heads),
        PADDED_PROFILES=max(16, padded(profiles)),
        DISTANCES=distances,
        KEY_PITCH=keys.shape[1],
        QUERY_PITCH=state.relative.query_side.shape[1],
        BIAS_PITCH=state.relative.bias.shape[2],
        RECORD=new.records.stride(0),
        SIZE=state.conv.entries.shape[3],
        REACH=state.conv.earlier_rows.shape[1],
        PDL=gpu_info(keys.device).hopper,
        num_warps=8,
    )
    if kv.scales is not None:
        quantize_kv(state, kv)
