"""The gates through which a loop reads the previous one: a projection to a low rank, one back, and the input's norm.

Both projections work as `narrow_gemm` describes. Rows in their first loop have no message, and keep their inputs.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from loopserve.ops import MessageGates, limits
from loopserve.ops.state import DeviceState, GateBuffers
from loopserve.ops.triton.launch import Pointer, Value, gpu_info, launch, let_next_start, wait_for_previous
from loopserve.ops.triton.narrow_gemm import TILE, narrow_gemm, row_programs
from loopserve.ops.triton.rowwise import row_shape
from loopserve.ops.triton.soft_caps import soft_cap

SPANS_AT_ONCE = tl.constexpr(16)
_CHANNELS = 64


@triton.jit
def unit_rms(x: Value, eps: Value, WIDTH: tl.constexpr) -> Value:
    return x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps)


@triton.jit
def input_row(first: Pointer, others: Pointer, index: Value, row: Value, stride: Value, WIDTH: tl.constexpr) -> Pointer:
    """A row of a branch's first input, or of one of the others."""
    if index == 0:  # noqa: SIM108  (Triton 3.6 selects between pointers only in a statement)
        start = first
    else:
        start = others + (index - 1) * stride
    return start + row * WIDTH


@triton.jit
def _project_up(
    count: Pointer,
    depth: Pointer,
    gates: GateBuffers,
    forget: Pointer,
    gain: Pointer,
    max_rows: Value,
    RANK: tl.constexpr,
    PADDED: tl.constexpr,
    SPANS: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    PRECISION: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program has a few channels. The gated input takes the place of the mix in `pairs`."""
    let_next_start(PDL)
    channel, rank = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)[None, :], tl.arange(0, PADDED)
    index, rows = tl.program_id(1), tl.load(count)
    at, exists = (index * WIDTH + channel) * RANK + rank[:, None], (channel < WIDTH) & (rank < RANK)[:, None]
    to_forget, to_gain = tl.load(forget + at, exists & (rows > 0), 0.0), tl.load(gain + at, exists & (rows > 0), 0.0)
    wait_for_previous(PDL)
    for top in range(tl.program_id(2) * TILE, rows, tl.num_programs(2) * TILE):
        row = top + tl.arange(0, TILE)[:, None]
        is_gated, place = tl.load(depth + row, row < rows, 0) > 1, (index * max_rows + row).to(tl.int64)
        pair, inside = gates.pairs + place * (2 * WIDTH) + channel, is_gated & (channel < WIDTH)
        x, message = tl.split(
            tl.load(pair[:, :, None] + tl.arange(0, 2)[None, None, :] * WIDTH, inside[:, :, None], 0.0)
        )
        low_rank = tl.zeros((TILE, PADDED), tl.float32)
        # Loaded one by one, each span would go through shared memory before the next is asked for.
        for first in tl.static_range(0, SPANS, SPANS_AT_ONCE):
            span = first + tl.arange(0, SPANS_AT_ONCE)[None, :, None]
            parts = gates.low_rank + (place * (SPANS * RANK) + rank[None, :])[:, None, :] + span * RANK
            low_rank += tl.sum(tl.load(parts, (is_gated & (rank < RANK)[None, :])[:, None, :] & (span < SPANS), 0.0), 1)
        kept = 1 - soft_cap(tl.dot(low_rank, to_forget, input_precision=PRECISION), 1.0)
        added = soft_cap(tl.dot(low_rank, to_gain, input_precision=PRECISION), 1.0) * message
        tl.store(pair, tl.fma(kept, x, added), inside)


@triton.jit
def _norm_gated(
    count: Pointer,
    depth: Pointer,
    pairs: Pointer,
    norms: Pointer,
    first_input: Pointer,
    other_inputs: Pointer,
    stride: Value,
    eps: Value,
    NORM_PITCH: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    let_next_start(PDL)
    row, index, at = tl.program_id(0), tl.program_id(1), tl.max_contiguous(tl.arange(0, BLOCK), 4)
    is_gated, inside = tl.load(depth + row, row < tl.load(count), 0) > 1, at < WIDTH
    weight = tl.load(norms + index * NORM_PITCH + at, inside & is_gated, 0.0)
    wait_for_previous(PDL)
    if is_gated:
        x = tl.load(pairs + 2 * (index.to(tl.int64) * stride + row * WIDTH) + at, inside, 0.0)
        target = input_row(first_input, other_inputs, index, row, stride, WIDTH)
        tl.store(target + at, unit_rms(x, eps, WIDTH) * weight.to(tl.float32), inside)


def apply_gates(state: DeviceState, gates: MessageGates, norms: Tensor, eps: float) -> None:
    (inputs, width, rank), (_, max_rows, spans, _) = gates.forget.shape, state.gates.low_rank.shape
    rows, hopper = (state.counts.computed, state.rows.depth), gpu_info(norms.device).hopper
    narrow_gemm(state, state.gates.normed_pairs, gates.down, state.gates.low_rank, limits.GATE_SPAN)
    launch(
        _project_up,
        (triton.cdiv(width, _CHANNELS), inputs, row_programs(state)),
        *rows,
        state.gates,
        gates.forget,
        gates.gain,
        max_rows,
        RANK=rank,
        SPANS=spans,
        PADDED=max(16, triton.next_power_of_2(rank)),
        WIDTH=width,
        CHANNELS=_CHANNELS,
        PRECISION="ieee" if state.normed.dtype == torch.float32 else "tf32",  # which has the digits of float16
        PDL=hopper,
        num_warps=8,
        num_stages=1,
    )
    launch(
        _norm_gated,
        (state.bucket.rows, inputs),
        *rows,
        state.gates.pairs,
        norms,
        state.normed,
        state.mixing.inputs,
        max_rows * width,
        eps,
        NORM_PITCH=width * (len(norms) > 1),
        PDL=hopper,
        **row_shape(state),
    )
