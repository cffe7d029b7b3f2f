"""Mamba-2 in its chunked form, with chunks at fixed positions, so the way a prompt is cut changes no result.

A slot has the state at the start of its current chunk, and the inputs since then. So a decode row reads the state,
and only a chunk's last position writes it.

A program takes a run, which is the consecutive rows of one slot. A slot that is being rebuilt may have a run of prompt
rows and a run of later, rebuilt rows in one tick, so prompt runs are launched first.
"""

from typing import Any

import triton
import triton.language as tl

from loopserve.ops import MambaWeights
from loopserve.ops.cuda import scan as cuda_scan
from loopserve.ops.state import Counts, DeviceState, Rows
from loopserve.ops.triton.launch import Pointer, Value, gpu_info, launch, let_next_start, wait_for_previous
from loopserve.ops.triton.slots import BLOCK as ROWS
from loopserve.planning.shapes import MAMBA_CHUNK

CHUNK = tl.constexpr(MAMBA_CHUNK)

_PROMPT_PROGRAMS = 16
_SCAN_TILE = 4096  # elements of a state in one program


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
def _softplus(x: Value) -> Value:
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (0.5 - small * (1 / 3 - small * 0.25)))  # log1p, for when 1 + small would round
    return tl.maximum(x, 0.0) + tl.where(small < 0.03125, series, tl.log(1 + small))


@triton.jit
def _convolve(
    counts: Counts,
    rows: Rows,
    runs: Pointer,
    raw: Pointer,
    inputs: Pointer,
    conv_states: Pointer,
    taps: Pointer,
    bias: Pointer,
    step_bias: Pointer,
    shortest: Value,
    longest: Value,
    PITCH: tl.constexpr,
    LINE: tl.constexpr,
    CHANNELS: tl.constexpr,
    SLOT: tl.constexpr,
    TAPS: tl.constexpr,
    BM: tl.constexpr,
    BLOCK: tl.constexpr,
    PROMPTS: tl.constexpr,
    FOLLOWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Fill `inputs`: the convolved channels, then each head's time step.

    With FOLLOWS, a kernel just before this one may be writing the slot's state. Otherwise that is read early.
    """
    let_next_start(PDL)
    channel = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside, is_step = channel < CHANNELS, (channel >= CHANNELS) & (channel < LINE)
    first_run, end = _runs_of(counts, PROMPTS)
    wait_for_previous(PDL and FOLLOWS)
    for run in range(first_run, end, tl.num_programs(1)):
        first = tl.load(runs + run)
        length, start = tl.load(runs + run + 1) - first, tl.load(rows.position + first)
        if start >= 0:
            slot = tl.load(rows.slot + first).to(tl.int64)
            kept, run_inputs = conv_states + slot * SLOT + channel, raw + first.to(tl.int64) * PITCH + channel
            for top in range(0, length, BM):
                nth = top + tl.arange(0, BM)[:, None]
                total = tl.zeros((BM, BLOCK), tl.float32) + tl.load(step_bias + channel - CHANNELS, is_step, 0.0)
                if bias is not None:
                    total += tl.load(bias + channel, inside, 0.0).to(tl.float32)
                for tap in tl.static_range(TAPS):
                    source = nth + tap + 1 - TAPS
                    weight = tl.load(taps + channel * TAPS + tap, inside, 1.0).to(tl.float32)
                    is_kept = inside & (source < 0) & (start + source >= 0)
                    x = tl.load(kept + (start + source + TAPS) % TAPS * CHANNELS, is_kept, 0.0)
                    if (top > 0) | (tap == TAPS - 1 or BM > 1):  # a decode row needs only its own input
                        wait_for_previous(PDL)
                        wanted = (channel < (LINE if tap == TAPS - 1 else CHANNELS)) & (nth < length) & (source >= 0)
                        x += tl.load(run_inputs + source * PITCH, wanted, 0.0)
                    total = tl.fma(x, weight, total)
                result = tl.where(inside, total * tl.sigmoid(total), tl.clamp(_softplus(total), shortest, longest))
                tl.store(inputs + (first + nth) * LINE + channel, result, (channel < LINE) & (nth < length))
            tl.debug_barrier()
            for back in tl.static_range(1, TAPS + 1):
                is_new, last = inside & (back <= length), length - back
                latest = tl.load(run_inputs + last * PITCH, is_new, 0.0)
                tl.store(kept + (start + last + TAPS) % TAPS * CHANNELS, latest, is_new | inside & (start == 0))
    wait_for_previous(PDL)


@triton.jit
def _load_chunk(old: Pointer, new: Pointer, is_old: Value, is_new: Value, column: Value, inside: Value) -> Value:
    """[position, column] of a chunk's inputs, which earlier ticks or this one gave. Later positions are 0."""
    values = tl.load(old[:, None] + column[None, :], is_old[:, None] & inside[None, :], 0.0)
    return tl.load(new[:, None] + column[None, :], is_new[:, None] & inside[None, :], values)


@triton.jit
def _scan(
    counts: Counts,
    rows: Rows,
    runs: Pointer,
    out: Pointer,
    inputs: Pointer,
    recent: Pointer,
    ssm_states: Pointer,
    log_rate: Pointer,
    skip: Pointer,
    PITCH: tl.constexpr,
    LINE: tl.constexpr,
    RECENT_SLOT: tl.constexpr,
    SLOT: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    GROUPS: tl.constexpr,
    STATE: tl.constexpr,
    BD: tl.constexpr,
    BN: tl.constexpr,
    PRECISION: tl.constexpr,
    PROMPTS: tl.constexpr,
    FOLLOWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program takes BD channels of one head, a chunk at a time."""
    let_next_start(PDL)
    head, within = tl.program_id(0) % HEADS, tl.program_id(0) // HEADS * BD + tl.arange(0, BD)
    channel, n, place = head * HEAD + within, tl.arange(0, BN), tl.arange(0, CHUNK)
    in_head, in_state = (within < HEAD) | (HEAD % BD == 0), (n < STATE) | (STATE == BN)
    b_at, c_at = HEADS * HEAD + head // (HEADS // GROUPS) * STATE + n, GROUPS * STATE
    rate, direct = tl.exp(tl.load(log_rate + head)), tl.load(skip + head)
    first_run, end_run = _runs_of(counts, PROMPTS)
    wait_for_previous(PDL and FOLLOWS)
    for run in range(first_run, end_run, tl.num_programs(1)):
        first = tl.load(runs + run)
        start, slot = tl.load(rows.position + first), tl.load(rows.slot + first).to(tl.int64)
        stop = tl.where(start < 0, start, start + tl.load(runs + run + 1) - first)
        kept = ssm_states + slot * SLOT + channel[:, None] * STATE + n[None, :]
        is_kept, old = in_head[:, None] & in_state[None, :], recent + slot * RECENT_SLOT + place * LINE
        for at in range(tl.where(start < 0, start, start // CHUNK * CHUNK), stop, CHUNK):
            ssm = tl.load(kept, is_kept & (at >= CHUNK), 0.0, eviction_policy="evict_first")
            wait_for_previous(PDL)
            position, end = place + at, tl.minimum(stop, at + CHUNK)
            row, is_old = (first + position - start).to(tl.int64), position < start
            new, is_new = inputs + row * LINE, (position >= start) & (position < end)
            step = tl.load(new + LINE - HEADS + head, is_new, tl.load(old + LINE - HEADS + head, is_old, 0.0))
            x = _load_chunk(old, new, is_old, is_new, channel, in_head)
            b = _load_chunk(old, new, is_old, is_new, b_at, in_state)
            c = tl.load(new[:, None] + (b_at + c_at)[None, :], is_new[:, None] & in_state[None, :], 0.0)
            elapsed = tl.cumsum(step * rate, 0)
            mix = tl.dot(c, tl.trans(b), input_precision=PRECISION) * step[None, :]
            mix = tl.where(place[:, None] >= place[None, :], mix * tl.exp(elapsed[None, :] - elapsed[:, None]), 0.0)
            y = tl.dot(c, tl.trans(ssm), input_precision=PRECISION) * tl.exp(-elapsed)[:, None] + direct * x
            y = tl.dot(mix, x, y, input_precision=PRECISION)
            tl.store(out + row[:, None] * PITCH + channel[None, :], y, is_new[:, None] & in_head[None, :])
            if end % CHUNK == 0:
                total = tl.max(elapsed)
                share = tl.exp(elapsed - total) * step  # of each position in the state at the chunk's end
                added = tl.dot(tl.trans(x * share[:, None]), b, input_precision=PRECISION)
                tl.store(kept, tl.fma(ssm, tl.exp(-total), added), is_kept)
                tl.debug_barrier()
    wait_for_previous(PDL)


@triton.jit
def _finish(
    counts: Counts,
    rows: Rows,
    projected: Pointer,
    inputs: Pointer,
    recent: Pointer,
    norm: Pointer,
    gated: Pointer,
    eps: Value,
    PITCH: tl.constexpr,
    LINE: tl.constexpr,
    RECENT_SLOT: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    PROMPTS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program gates and norms one group of a row. The programs after the groups keep the row's inputs."""
    let_next_start(PDL)
    row, part, within = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK)
    end = tl.minimum(tl.load(counts.prompt_start), tl.load(counts.computed))
    if PROMPTS:
        row, end = row + end, tl.load(counts.computed)
    position, slot = tl.load(rows.position + row, row < end, -1), tl.load(rows.slot + row, row < end, 0)
    is_recent = tl.load(rows.slot + row + CHUNK, row + CHUNK < end, -1) != slot
    at, inside = part * SIZE + within, (within < SIZE) & (part < GROUPS)
    weight = tl.load(norm + at, inside & (position >= 0), 0.0)
    wait_for_previous(PDL)
    if (position >= 0) & (part < GROUPS):
        row_start = projected + row.to(tl.int64) * PITCH + at
        gate = tl.load(row_start, inside, 0.0)
        y = tl.load(row_start + GROUPS * SIZE, inside, 0.0) * gate * tl.sigmoid(gate)
        tl.store(
            gated + row * GROUPS * SIZE + at, y * tl.rsqrt(tl.sum(y * y) / SIZE + eps) * weight.to(tl.float32), inside
        )
    elif (position >= 0) & is_recent:
        column = (part - GROUPS) * BLOCK + within
        values = tl.load(inputs + row.to(tl.int64) * LINE + column, column < LINE)
        tl.store(recent + slot.to(tl.int64) * RECENT_SLOT + position % CHUNK * LINE + column, values, column < LINE)


def run_mamba(state: DeviceState, plan: Any, weights: MambaWeights, layer: int) -> None:
    if state.bucket.prompts:
        _run_rows(state, weights, layer, prompts=True)
    _run_rows(state, weights, layer, prompts=False)


def _run_rows(state: DeviceState, weights: MambaWeights, layer: int, prompts: bool) -> None:
    mamba, padded, gpu = state.mamba, triton.next_power_of_2, gpu_info(state.pool.device)
    (taps, channels), (heads, head_dim, state_size) = mamba.conv_states.shape[2:], mamba.ssm_states.shape[2:]
    inner, line, lists = heads * head_dim, mamba.inputs.shape[1], (state.counts, state.rows, mamba.runs)
    groups, rows, recent = (channels - inner) // (2 * state_size), state.bucket.rows, mamba.recent[0, layer]
    runs = _PROMPT_PROGRAMS if prompts else min(rows, len(mamba.ssm_states))
    common = {"PITCH": mamba.projected.shape[1], "LINE": line, "PROMPTS": prompts, "PDL": gpu.hopper}
    follows, blocks = state.bucket.prompts and not prompts, triton.cdiv(line, 128)
    launch(
        _convolve,
        (blocks, runs),
        *lists,
        mamba.projected[:, inner:],
        mamba.inputs,
        mamba.conv_states[0, layer],
        weights.taps,
        weights.bias,
        weights.step_bias,
        *map(float, weights.step_limits),
        CHANNELS=channels,
        SLOT=mamba.conv_states.stride(0),
        TAPS=taps,
        BM=32 if prompts else 1,
        BLOCK=128,
        FOLLOWS=follows,
        num_warps=8 if prompts else 1,
        **common,
    )
    # `y` takes the place of `x`.
    operands = (
        mamba.projected[:, inner:],
        mamba.inputs,
        recent,
        mamba.ssm_states[0, layer],
        weights.log_rate,
        weights.skip,
    )
    sizes = {
        "PITCH": mamba.projected.shape[1],
        "LINE": line,
        "RECENT_SLOT": mamba.recent.stride(0),
        "SLOT": mamba.ssm_states.stride(0),
    }
    sizes |= {"HEADS": heads, "HEAD": head_dim, "GROUPS": groups, "STATE": state_size, "FOLLOWS": int(follows)}
    if gpu.runs_cuda and cuda_scan.supports(state) and not prompts:
        cuda_scan.run(state, operands, gpu, runs, **sizes)
    else:
        width = max(16, padded(state_size))
        tile = max(16, min(padded(head_dim), _SCAN_TILE // width))
        precision = "tf32x3" if mamba.gated.element_size() == 4 else "tf32"
        grid = heads * triton.cdiv(head_dim, tile), runs
        launch(
            _scan,
            grid,
            *lists,
            *operands,
            BD=tile,
            BN=width,
            PRECISION=precision,
            num_warps=4,
            num_stages=1,
            **common | sizes,
        )
    size = inner // groups
    launch(
        _finish,
        (rows, groups + triton.cdiv(line, padded(size))),
        state.counts,
        state.rows,
        mamba.projected,
        mamba.inputs,
        recent,
        weights.norm,
        mamba.gated,
        weights.eps,
        RECENT_SLOT=mamba.recent.stride(0),
        GROUPS=groups,
        SIZE=size,
        BLOCK=padded(size),
        num_warps=8,
        **common,
    )
