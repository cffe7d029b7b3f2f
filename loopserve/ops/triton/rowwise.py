"""Kernels with one program per row: norms, RoPE's cos and sin, and exit signals. No shape depends on the batch."""

import triton
import triton.language as tl
from torch import Tensor

from loopserve.ops import Matrix, Residual, tiles
from loopserve.ops.packed import stored_data
from loopserve.ops.state import DeviceState, Rows, TickReport
from loopserve.ops.triton.branch_sums import adds_atomically, partials
from loopserve.ops.triton.launch import (
    Pointer,
    Value,
    gpu_info,
    launch,
    let_next_start,
    prefetch_lines,
    wait_for_previous,
)
from loopserve.ops.triton.slots import RESULT_WORDS

NORM_PREFETCH = tl.constexpr(tiles.NORM_PREFETCH)


def row_shape(state: DeviceState) -> dict[str, int]:
    width = state.residual.shape[1]
    block = triton.next_power_of_2(width)
    return {"WIDTH": width, "BLOCK": block, "num_warps": max(1, min(block // 256, 16))}


def loop_input_of(state: DeviceState) -> Tensor | None:
    return state.loop_input if state.loop_input.numel() else None


@triton.jit
def _rms(x: Value, weight: Value, eps: Value, WIDTH: tl.constexpr) -> Value:
    return x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * weight.to(tl.float32)


@triton.jit
def with_norm(x: Value, norm: Pointer, eps: Value, WIDTH: tl.constexpr) -> Value:
    if norm is not None:
        at = tl.arange(0, x.shape[0])
        x = _rms(x, tl.load(norm + at, at < WIDTH, 0.0), eps, WIDTH)
    return x


@triton.jit
def _rotary(
    count: Pointer, position: Pointer, frequencies: Pointer, cos_sin: Pointer, PAIRS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row, pair = tl.program_id(0), tl.arange(0, BLOCK)
    if row < tl.load(count):
        angle = tl.load(position + row).to(tl.float32) * tl.load(frequencies + pair, pair < PAIRS, 0.0)
        tl.store(cos_sin + row * 2 * PAIRS + pair, tl.cos(angle), pair < PAIRS)
        tl.store(cos_sin + row * 2 * PAIRS + PAIRS + pair, tl.sin(angle), pair < PAIRS)


def rotary(state: DeviceState) -> None:
    pairs = len(state.frequencies)
    launch(
        _rotary,
        (state.bucket.rows,),
        state.counts.computed,
        state.rows.position,
        state.frequencies,
        state.cos_sin,
        PAIRS=pairs,
        BLOCK=triton.next_power_of_2(pairs),
        num_warps=2,
    )


@triton.jit
def _embed(
    count: Pointer,
    rows: Rows,
    embedding: Pointer,
    hidden: Pointer,
    state_norm: Pointer,
    norm: Pointer,
    residual: Pointer,
    normed: Pointer,
    loop_input: Pointer,
    scale: Value,
    eps: Value,
    PITCH: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    STARTS_NEXT: tl.constexpr,
) -> None:
    let_next_start(STARTS_NEXT)
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    if row < tl.load(count):
        inside, fresh = at < WIDTH, tl.load(rows.depth + row) == 0
        embedded = tl.load(embedding + tl.load(rows.token + row).to(tl.int64) * WIDTH + at, inside & fresh, 0.0)
        carried = tl.load(hidden + tl.load(rows.hidden_row + row) * PITCH + at, inside & ~fresh, 0.0)
        x = with_norm(tl.where(fresh, embedded.to(tl.float32) * scale, carried), state_norm, eps, WIDTH)
        tl.store(residual + row * WIDTH + at, x, inside)
        tl.store(normed + row * WIDTH + at, with_norm(x, norm, eps, WIDTH), inside)
        if loop_input is not None:
            tl.store(loop_input + tl.load(rows.hidden_row + row) * WIDTH + at, x, inside)


def embed(
    state: DeviceState,
    embedding: Tensor,
    scale: float,
    norm: Tensor | None,
    eps: float,
    state_norm: Tensor | None = None,
) -> None:
    launch(
        _embed,
        (state.bucket.rows,),
        state.counts.computed,
        state.rows,
        embedding,
        state.hidden,
        state_norm,
        norm,
        state.residual,
        state.normed,
        loop_input_of(state),
        float(scale),
        eps,
        PITCH=state.hidden.shape[1],
        # Letting the next kernel start early gains 1% at 32 rows, and loses 2% at 16.
        STARTS_NEXT=gpu_info(embedding.device).hopper and state.bucket.rows > 16,
        **row_shape(state),
    )


@triton.jit
def _sum_states(
    count: Pointer,
    hidden_row: Pointer,
    hidden: Pointer,
    state_norm: Pointer,
    norm: Pointer,
    residual: Pointer,
    normed: Pointer,
    eps: Value,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    STARTS_NEXT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    let_next_start(STARTS_NEXT)
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    wanted = row < tl.load(count)
    first, inside = hidden + tl.load(hidden_row + row, wanted, 0) * 2 * WIDTH + at, at < WIDTH
    wait_for_previous(PDL)
    if wanted:
        x = with_norm(tl.load(first, inside, 0.0) + tl.load(first + WIDTH, inside, 0.0), state_norm, eps, WIDTH)
        tl.store(residual + row * WIDTH + at, x, inside)
        tl.store(normed + row * WIDTH + at, with_norm(x, norm, eps, WIDTH), inside)


def sum_states(state: DeviceState, state_norm: Tensor | None, norm: Tensor | None, eps: float) -> None:
    operands = (
        state.counts.computed,
        state.rows.hidden_row,
        state.hidden,
        state_norm,
        norm,
        state.residual,
        state.normed,
    )
    hopper = gpu_info(state.hidden.device).hopper
    early = {"STARTS_NEXT": hopper, "PDL": hopper and not state.has_coda}  # a stage's bookkeeping comes just before
    launch(_sum_states, (state.bucket.rows,), *operands, eps, **early, **row_shape(state))


@triton.jit
def _flushed(x: Value) -> Value:
    """Subnormal numbers become zeros of their sign, as they do in an atomic addition."""
    return x * (tl.abs(x) >= 2.0**-126).to(tl.float32)


@triton.jit
def _add_norm(
    count: Pointer,
    residual: Pointer,
    branch: Pointer,
    bias: Pointer,
    branch_norm: Pointer,
    rates: Pointer,
    sum_norm: Pointer,
    norm: Pointer,
    out: Pointer,
    hidden_row: Pointer,
    following: Pointer,
    split_stride: Value,
    scale: Value,
    eps: Value,
    branch_eps: Value,
    PARTIALS: tl.constexpr,
    AS_ATOMIC: tl.constexpr,
    PREFETCHERS: tl.constexpr,
    PITCH: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The last PREFETCHERS programs have no row. They prefetch `following`, since the memory bus is idle."""
    let_next_start(PDL)
    # Each thread holds four adjacent channels in every dtype, because converting between layouts would take shared
    # memory that the GEMMs need. For prompts, cache hints on these loads and stores gain 1% at best.
    row, at = tl.program_id(0), tl.max_contiguous(tl.arange(0, BLOCK), 4)
    inside = at < WIDTH
    rows = tl.load(count)
    wanted = row < rows
    if PREFETCHERS > 0:
        nth = tl.num_programs(0) - 1 - row
        if (nth < PREFETCHERS) & (rows > 0):
            prefetch_lines(following.to(tl.pointer_type(tl.uint8)) + nth * NORM_PREFETCH, NORM_PREFETCH)
    if branch_norm is not None:
        branch_weight = tl.load(branch_norm + at, inside & wanted, 0.0)
    if rates is not None:
        rate = tl.load(rates + at, inside & wanted, 0.0)
    if sum_norm is not None:
        sum_weight = tl.load(sum_norm + at, inside & wanted, 0.0)
    if norm is not None:
        weight = tl.load(norm + at, inside & wanted, 0.0)
    wait_for_previous(PDL)
    if wanted:
        x = tl.load(residual + row * WIDTH + at, inside, 0.0)
        if AS_ATOMIC:
            x = _flushed(x)
        if PARTIALS > 0:  # or else the GEMM has added them
            added = tl.load(branch + row * WIDTH + at, inside, 0.0)
            for split in tl.static_range(1, PARTIALS):
                added += tl.load(branch + split * split_stride + row * WIDTH + at, inside, 0.0)
            if bias is not None:
                added += tl.load(bias + at, inside, 0.0).to(tl.float32)
            if branch_norm is not None:
                added = _rms(added, branch_weight, branch_eps, WIDTH)
            if AS_ATOMIC:
                x = _flushed(x + _flushed(added))
            elif rates is None:
                x = tl.fma(added, scale, x)
            else:
                x = tl.fma(added - x, tl.abs(rate.to(tl.float32) * scale), x)
        if sum_norm is not None:
            x = _rms(x, sum_weight, eps, WIDTH)
        if PARTIALS > 0 or sum_norm is not None:
            tl.store(residual + row * WIDTH + at, x, inside)
        if norm is not None:
            x = _rms(x, weight, eps, WIDTH)
        target = row if hidden_row is None else tl.load(hidden_row + row)
        tl.store(out + target * PITCH + at, x, inside)


def add_norm(
    state: DeviceState,
    rule: Residual,
    norm: Tensor | None,
    eps: float,
    to_hidden: bool,
    following: Matrix | None = None,
) -> None:
    out, hidden_row = (state.hidden, state.rows.hidden_row) if to_hidden else (state.normed, None)
    gpu, weights = gpu_info(out.device), None if following is None else stored_data(following)
    prefetchers = 0 if weights is None else tiles.norm_prefetchers(state.bucket.rows, weights.nbytes, gpu)
    launch(
        _add_norm,
        (state.bucket.rows + prefetchers,),
        state.counts.computed,
        state.residual,
        state.branch,
        rule.bias,
        rule.branch_norm,
        rule.rates,
        rule.sum_norm,
        norm,
        out,
        hidden_row,
        weights if prefetchers else None,
        state.branch.stride(0),
        float(rule.branch_scale),
        eps,
        rule.branch_eps or eps,
        PARTIALS=len(partials(state)),
        AS_ATOMIC=adds_atomically(state),
        PREFETCHERS=prefetchers,
        PITCH=out.stride(0),
        PDL=gpu.hopper,
        **row_shape(state),
    )


@triton.jit
def _exit_signals(
    count: Pointer,
    hidden_row: Pointer,
    hidden: Pointer,
    weight: Pointer,
    bias: Pointer,
    gate: Pointer,
    loop_input: Pointer,
    changes: Pointer,
    PITCH: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    if row < tl.load(count):
        x = tl.load(hidden + tl.load(hidden_row + row) * PITCH + at, at < WIDTH, 0.0)
        if loop_input is not None:
            change = x - tl.load(loop_input + tl.load(hidden_row + row) * WIDTH + at, at < WIDTH, 0.0)
            tl.store(changes + row, tl.sqrt(tl.sum(change * change) / tl.sum(x * x)))
        if weight is not None:
            logit = tl.sum(x * tl.load(weight + at, at < WIDTH, 0.0).to(tl.float32))
            tl.store(gate + row, logit + tl.load(bias).to(tl.float32))


def exit_signals(state: DeviceState, weight: Tensor | None, bias: Tensor | None) -> None:
    launch(
        _exit_signals,
        (state.bucket.rows,),
        state.counts.computed,
        state.rows.hidden_row,
        state.hidden,
        weight,
        bias,
        state.gate,
        loop_input_of(state),
        state.change,
        PITCH=state.hidden.shape[1],
        **row_shape(state),
    )


@triton.jit
def _gather_logit_rows(
    report: TickReport,
    hidden_row: Pointer,
    hidden: Pointer,
    norm: Pointer,
    normed: Pointer,
    eps: Value,
    scale: Value,
    PITCH: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    logit_row, at = tl.program_id(0), tl.arange(0, BLOCK)
    if logit_row < tl.load(report.logit_rows):
        x = tl.load(
            hidden + tl.load(hidden_row + tl.load(report.row + logit_row * RESULT_WORDS)) * PITCH + at, at < WIDTH, 0.0
        )
        tl.store(normed + logit_row * WIDTH + at, with_norm(x, norm, eps, WIDTH) * scale, at < WIDTH)


def gather_logit_rows(state: DeviceState, norm: Tensor | None, eps: float, scale: float) -> None:
    # This kernel does not call `let_next_start`, because starting the head's GEMM beside it gains nothing.
    operands = state.report, state.rows.hidden_row, state.hidden, norm, state.normed, eps, float(scale)
    launch(_gather_logit_rows, (state.bucket.rows,), *operands, PITCH=state.hidden.shape[1], **row_shape(state))
