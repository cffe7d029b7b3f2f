"""Mamba-2, one position after another with the state in float32, so the chunking of a prompt changes no result.

A program takes a run, which is the consecutive rows of one slot. A slot that is being rebuilt may have a run of prompt
rows and a run of later, rebuilt rows in one tick, so prompt runs are launched first.
"""

from typing import Any

import triton
import triton.language as tl

from loopserve.ops import MambaWeights
from loopserve.ops.state import Counts, DeviceState, Rows
from loopserve.ops.triton.launch import Pointer, Value, gpu_info, launch, let_next_start, wait_for_previous
from loopserve.ops.triton.slots import BLOCK as ROWS

_PROMPT_PROGRAMS = 16


@triton.jit
def _list_runs(counts: Counts, slot: Pointer, runs: Pointer) -> None:
    count, prompt_start = tl.load(counts.computed), tl.load(counts.prompt_start)
    total, total_prompt_start = 0, 0
    for start in range(0, count, ROWS):
        row = start + tl.arange(0, ROWS)
        previous = tl.load(slot + row - 1, (row < count) & (row > 0) & (row != prompt_start), -1)
        opens = (row < count) & (tl.load(slot + row, row < count, 0) != previous)
        tl.store(runs + total + tl.cumsum(opens.to(tl.int32), 0) - 1, row, opens)
        total += tl.sum(opens.to(tl.int32))
        total_prompt_start += tl.sum((opens & (row < prompt_start)).to(tl.int32))
    tl.store(runs + total, count)
    tl.store(counts.runs, total)
    tl.store(counts.prompt_run_start, total_prompt_start)


def plan_mamba(state: DeviceState) -> Any:
    launch(_list_runs, (1,), state.counts, state.rows.slot, state.mamba.runs, num_warps=8, num_stages=1)


@triton.jit
def _runs_of(counts: Counts, PROMPTS: tl.constexpr) -> Value:
    """This program's first run, and the end of the runs of its kind."""
    if PROMPTS:
        first, end = tl.load(counts.prompt_run_start) + tl.program_id(1), tl.load(counts.runs)
    else:
        first, end = tl.program_id(1), tl.load(counts.prompt_run_start)
    return first, end


@triton.jit
def _convolve(
    counts: Counts,
    rows: Rows,
    runs: Pointer,
    inputs: Pointer,
    conv_states: Pointer,
    taps: Pointer,
    bias: Pointer,
    PITCH: tl.constexpr,
    SLOT: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
    PROMPTS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    let_next_start(PDL)
    channel, place = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, PADDED)[:, None]
    inside = (place < TAPS) & (channel < CHANNELS)[None, :]
    first_run, end = _runs_of(counts, PROMPTS)
    wait_for_previous(PDL)
    for run in range(first_run, end, tl.num_programs(1)):
        first, last = tl.load(runs + run), tl.load(runs + run + 1)
        start = tl.load(rows.position + first)
        if start >= 0:
            kept = conv_states + tl.load(rows.slot + first).to(tl.int64) * SLOT + place * CHANNELS + channel[None, :]
            window = tl.load(kept, inside & (start > 0), 0.0)
            for row in range(first, last):
                at, newest = inputs + tl.cast(row, tl.int64) * PITCH + channel, (start + row - first) % TAPS
                window = tl.where(place == newest, tl.load(at, channel < CHANNELS, 0.0)[None, :], window)
                weight = tl.load(taps + channel[None, :] * TAPS + (place + TAPS - 1 - newest) % TAPS, inside, 0.0)
                total = tl.sum(window * weight.to(tl.float32), 0)
                if bias is not None:
                    total += tl.load(bias + channel, channel < CHANNELS, 0.0).to(tl.float32)
                tl.debug_barrier()  # several threads may have to read what one of them now overwrites
                tl.store(at, total * tl.sigmoid(total), channel < CHANNELS)
            tl.store(kept, window, inside)


@triton.jit
def _scan(
    counts: Counts,
    rows: Rows,
    runs: Pointer,
    projected: Pointer,
    ssm_states: Pointer,
    step_bias: Pointer,
    log_rate: Pointer,
    skip: Pointer,
    shortest: Value,
    longest: Value,
    PITCH: tl.constexpr,
    SLOT: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    GROUPS: tl.constexpr,
    STATE: tl.constexpr,
    BD: tl.constexpr,
    BN: tl.constexpr,
    PROMPTS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program takes BD channels of one head, and leaves `y * silu(gate)` in the place of their gate."""
    let_next_start(PDL)
    INNER: tl.constexpr = HEADS * HEAD
    head, within = tl.program_id(0) % HEADS, tl.program_id(0) // HEADS * BD + tl.arange(0, BD)
    channel, n = head * HEAD + within, tl.arange(0, BN)
    inside = (within < HEAD)[:, None] & (n < STATE)[None, :]
    b_at = 2 * INNER + head // (HEADS // GROUPS) * STATE + n
    shift, rate, direct = tl.load(step_bias + head), tl.exp(tl.load(log_rate + head)), tl.load(skip + head)
    first_run, end = _runs_of(counts, PROMPTS)
    wait_for_previous(PDL)
    for run in range(first_run, end, tl.num_programs(1)):
        first, last = tl.load(runs + run), tl.load(runs + run + 1)
        start = tl.load(rows.position + first)
        if start >= 0:
            kept = ssm_states + tl.load(rows.slot + first).to(tl.int64) * SLOT + channel[:, None] * STATE + n[None, :]
            ssm = tl.load(kept, inside & (start > 0), 0.0)
            for row in range(first, last):
                own = projected + tl.cast(row, tl.int64) * PITCH
                gate, x = tl.load(own + channel, within < HEAD, 0.0), tl.load(own + INNER + channel, within < HEAD, 0.0)
                b, c = tl.load(own + b_at, n < STATE, 0.0), tl.load(own + b_at + GROUPS * STATE, n < STATE, 0.0)
                step = tl.clamp(_softplus(tl.load(own + PITCH - HEADS + head) + shift), shortest, longest)
                ssm = tl.fma(ssm, tl.exp(-step * rate), (x * step)[:, None] * b[None, :])
                y = tl.fma(x, direct, tl.sum(ssm * c[None, :], 1)) * gate * tl.sigmoid(gate)
                tl.debug_barrier()
                tl.store(own + channel, y, within < HEAD)
            tl.store(kept, ssm, inside)


@triton.jit
def _softplus(x: Value) -> Value:
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (0.5 - small * (1 / 3 - small * 0.25)))  # log1p, for when 1 + small would round
    return tl.maximum(x, 0.0) + tl.where(small < 0.03125, series, tl.log(1 + small))


@triton.jit
def _norm_groups(
    count: Pointer,
    position: Pointer,
    projected: Pointer,
    norm: Pointer,
    gated: Pointer,
    eps: Value,
    PITCH: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    let_next_start(PDL)
    row, inside = tl.program_id(0), tl.arange(0, BLOCK) < SIZE
    at = tl.program_id(1) * SIZE + tl.arange(0, BLOCK)
    wanted = tl.load(position + row, row < tl.load(count), -1) >= 0
    wait_for_previous(PDL)
    if wanted:
        y = tl.load(projected + row.to(tl.int64) * PITCH + at, inside, 0.0)
        normed = y * tl.rsqrt(tl.sum(y * y) / SIZE + eps) * tl.load(norm + at, inside, 0.0).to(tl.float32)
        tl.store(gated + row * tl.num_programs(1) * SIZE + at, normed, inside)


def run_mamba(state: DeviceState, plan: Any, weights: MambaWeights, layer: int) -> None:
    mamba, rows, padded = state.mamba, state.bucket.rows, triton.next_power_of_2
    (taps, channels), (heads, head_dim, state_size) = mamba.conv_states.shape[2:], mamba.ssm_states.shape[2:]
    inner, lists = heads * head_dim, (state.counts, state.rows, mamba.runs)
    groups, tile = (channels - inner) // (2 * state_size), min(padded(head_dim), 2048 // padded(state_size))
    common = {"PITCH": mamba.projected.shape[1], "PDL": gpu_info(mamba.runs.device).hopper}
    passes = [(True, _PROMPT_PROGRAMS)] * state.bucket.prompts + [(False, min(rows, len(mamba.ssm_states)))]
    for prompts, programs in passes:
        launch(
            _convolve,
            (triton.cdiv(channels, 128), programs),
            *lists,
            mamba.projected[:, inner:],
            mamba.conv_states[0, layer],
            weights.taps,
            weights.bias,
            SLOT=mamba.conv_states.stride(0),
            CHANNELS=channels,
            TAPS=taps,
            PADDED=padded(taps),
            BLOCK=128,
            PROMPTS=prompts,
            num_warps=1,
            **common,
        )
        launch(
            _scan,
            (heads * triton.cdiv(head_dim, tile), programs),
            *lists,
            mamba.projected,
            mamba.ssm_states[0, layer],
            weights.step_bias,
            weights.log_rate,
            weights.skip,
            *map(float, weights.step_limits),
            SLOT=mamba.ssm_states.stride(0),
            HEADS=heads,
            HEAD=head_dim,
            GROUPS=groups,
            STATE=state_size,
            BD=tile,
            BN=padded(state_size),
            PROMPTS=prompts,
            num_warps=2,
            **common,
        )
    size = inner // groups
    operands = state.counts.computed, state.rows.position, mamba.projected, weights.norm, mamba.gated, weights.eps
    launch(_norm_groups, (rows, groups), *operands, SIZE=size, BLOCK=padded(size), num_warps=8, **common)
