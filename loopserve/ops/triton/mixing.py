"""Mixed residuals. One kernel convolves a branch's output, adds it to the open sum and mixes the next branch's inputs.

A program has one row and one input or message. Its softmax takes the sums one at a time, so those in `hidden`, which
only the end of a stage writes, are mixed while the previous kernel still runs. Each input's program computes the open
sum, and the first stores it. That is why the old sum and the new one are in two buffers.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from loopserve.ops import Join, Mix, limits
from loopserve.ops.state import ConvHistory, DeviceState, GateBuffers, Rows
from loopserve.ops.triton.branch_sums import partials
from loopserve.ops.triton.convolution import keep_input, load_input, stored_input
from loopserve.ops.triton.launch import Pointer, Value, gpu_info, launch, let_next_start, wait_for_previous
from loopserve.ops.triton.message_gates import apply_gates, input_row, unit_rms
from loopserve.ops.triton.rowwise import row_shape

SUM_EPS = tl.constexpr(limits.SUM_EPS)
# A thread's registers. With few rows a program must fit beside a GEMM's block, and with many beside another program.
_REGISTERS, _REGISTERS_OF_MANY, _MANY_ROWS = 80, 64, 64


class JoinOperands(NamedTuple):
    branch: Tensor
    taps: Tensor
    history: Tensor
    old_sum: Tensor


@triton.jit
def _past(
    conv: ConvHistory,
    join: JoinOperands,
    row: Value,
    at: Value,
    stride: Value,
    PARTIALS: tl.constexpr,
    SIZE: tl.constexpr,
    REACH: tl.constexpr,
    WIDTH: tl.constexpr,
) -> Value:
    """What the earlier positions add to the convolution. Without `PARTIALS`, those that have a row count as zero."""
    total, inside = tl.zeros(at.shape, tl.float32), at < WIDTH
    # Unrolled with all the partial sums, this would take the registers of a whole multiprocessor.
    for tap in tl.range(REACH, num_stages=1, loop_unroll_factor=1 if PARTIALS > 1 else REACH):
        x = stored_input(conv, join.history, row, tap, at, inside, SIZE, REACH)
        if PARTIALS > 0:
            other = tl.load(conv.earlier_rows + row * REACH + tap)
            fresh = load_input(join.branch + other * WIDTH + at, inside & (other >= 0), join.history, stride, PARTIALS)
            x = tl.where(other >= 0, fresh, x)
        total = tl.fma(x, tl.load(join.taps + tap * WIDTH + at, inside, 0.0), total)
    return total


@triton.jit
def _joined(
    conv: ConvHistory,
    join: JoinOperands,
    row: Value,
    at: Value,
    stride: Value,
    scale: Value,
    OPENS: tl.constexpr,
    PARTIALS: tl.constexpr,
    SIZE: tl.constexpr,
    REACH: tl.constexpr,
    WIDTH: tl.constexpr,
    PDL: tl.constexpr,
) -> Value:
    """The new open sum. This waits for the previous kernel."""
    inside, latest_row = at < WIDTH, tl.load(conv.earlier_rows + row * REACH)
    for tap in tl.static_range(1, REACH):
        latest_row = tl.maximum(latest_row, tl.load(conv.earlier_rows + row * REACH + tap))
    past = _past(conv, join, row, at, stride, 0, SIZE, REACH, WIDTH)
    own_tap = tl.load(join.taps + REACH * WIDTH + at, inside, 0.0) + 1
    wait_for_previous(PDL)
    if latest_row >= 0:
        past = _past(conv, join, row, at, stride, PARTIALS, SIZE, REACH, WIDTH)
    x = load_input(join.branch + row * WIDTH + at, inside, join.history, stride, PARTIALS)
    old_sum = tl.zeros(at.shape, tl.float32) if OPENS else tl.load(join.old_sum + row * WIDTH + at, inside, 0.0)
    keep_input(conv, join.history, row, x, at, inside & (tl.program_id(1) == 0), SIZE)
    return tl.fma(tl.fma(x, own_tap, past), scale, old_sum)


@triton.jit
def _take(mixed: Value, mass: Value, highest: Value, query: Value, x: Value, WIDTH: tl.constexpr) -> Value:
    """One more sum for a running softmax."""
    score = tl.sum(query * x) * (1.4426950408889634 * WIDTH**-0.5)
    new_highest = tl.maximum(highest, score)
    decay, share = tl.exp2(highest - new_highest), tl.exp2(score - new_highest)
    return tl.fma(x, share, mixed * decay), tl.fma(mass, decay, share), new_highest


@triton.jit
def _mix_carried(sums: Pointer, query: Value, at: Value, COUNT: tl.constexpr, WIDTH: tl.constexpr) -> Value:
    mixed, mass, highest = tl.zeros(at.shape, tl.float32), tl.zeros((), tl.float32), tl.full((), -1e30, tl.float32)
    for index in tl.static_range(COUNT):
        x = tl.load(sums + index * WIDTH + at, at < WIDTH, 0.0)
        mixed, mass, highest = _take(mixed, mass, highest, query, x, WIDTH)
    return mixed, mass, highest


@triton.jit
def _mix_sums(
    count: Pointer,
    rows: Rows,
    conv: ConvHistory,
    join: JoinOperands,
    embedded: Pointer,
    hidden: Pointer,
    closed_sums: Pointer,
    new_sum: Pointer,
    queries: Pointer,
    norms: Pointer,
    message_queries: Pointer,
    gates: GateBuffers,
    first_input: Pointer,
    other_inputs: Pointer,
    output_row: Pointer,
    stride: Value,
    scale: Value,
    eps: Value,
    OPENS: tl.constexpr,
    CLOSES: tl.constexpr,
    FIRST: tl.constexpr,
    CARRIED: tl.constexpr,
    CLOSED: tl.constexpr,
    INPUTS: tl.constexpr,
    MESSAGES: tl.constexpr,
    QUERY_PITCH: tl.constexpr,
    NORM_PITCH: tl.constexpr,
    PARTIALS: tl.constexpr,
    SIZE: tl.constexpr,
    REACH: tl.constexpr,
    PITCH: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    STARTS_NEXT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`stride` is the size of a buffer of rows. Programs past the inputs mix their messages, for `apply_gates`."""
    let_next_start(STARTS_NEXT)
    row, index, at = tl.program_id(0), tl.program_id(1), tl.max_contiguous(tl.arange(0, BLOCK), 4)
    inside, own = at < WIDTH, row * WIDTH + at
    exists = row < tl.load(count)
    carried = hidden + tl.load(rows.hidden_row + row, exists, 0).to(tl.int64) * PITCH
    is_gated = (tl.load(rows.depth + row, exists, 0) > 1) & (MESSAGES > 0)
    pair = 2 * ((index % INPUTS).to(tl.int64) * stride + row * WIDTH) + at
    if exists & (index < INPUTS):
        if queries is not None:
            query = tl.load(queries + index * QUERY_PITCH + at, inside, 0.0)
            mixed, mass, highest = _mix_carried(carried + FIRST * WIDTH, query, at, CARRIED, WIDTH)
        weight = tl.load(norms + index * NORM_PITCH + at, inside, 0.0)

        if join is not None:
            x = _joined(conv, join, row, at, stride, scale, OPENS, PARTIALS, SIZE, REACH, WIDTH, PDL)
        elif embedded is not None:
            x = tl.load(embedded + own, inside, 0.0)
        if queries is not None:
            for nth in tl.static_range(CLOSED):
                closed = tl.load(closed_sums + nth * stride + own, inside, 0.0)
                mixed, mass, highest = _take(mixed, mass, highest, query, closed, WIDTH)
        if new_sum is not None:
            normed = unit_rms(x, SUM_EPS, WIDTH)
            tl.store(new_sum + own, normed if CLOSES else x, inside & (index == 0))
            if queries is not None:
                mixed, mass, highest = _take(mixed, mass, highest, query, normed, WIDTH)
        if queries is not None:
            x = mixed / mass

        unit = unit_rms(x, eps, WIDTH)
        if is_gated:
            tl.store(gates.pairs + pair, x, inside)
            tl.store(gates.normed_pairs + pair, unit, inside)
        elif output_row is None:
            target = input_row(first_input, other_inputs, index, row, stride, WIDTH)
            tl.store(target + at, unit * weight.to(tl.float32), inside)
        else:
            tl.store(first_input + tl.load(output_row + row) * WIDTH + at, unit * weight.to(tl.float32), inside)
    elif is_gated:
        if MESSAGES > 0:
            asked = tl.load(message_queries + (index - INPUTS) * WIDTH + at, inside, 0.0)
            weighted, total, _ = _mix_carried(carried, asked, at, MESSAGES, WIDTH)
            message = weighted / total
            normed_message = unit_rms(message, eps, WIDTH)
            wait_for_previous(PDL)
            tl.store(gates.pairs + pair + WIDTH, message, inside)
            tl.store(gates.normed_pairs + pair + WIDTH, normed_message, inside)
    elif row == 0:
        wait_for_previous(PDL)


def _join_operands(state: DeviceState, join: Join | None) -> tuple[JoinOperands | None, float]:
    if join is None or (convolution := join.convolution) is None:
        return None, 1.0
    old_sum = state.mixing.open_sums[1 - join.side]
    return JoinOperands(state.branch, convolution.taps, convolution.history(state), old_sum), convolution.scale


def _options(state: DeviceState) -> dict[str, int | None]:
    history = {"SIZE": state.conv.entries.shape[3], "REACH": state.conv.earlier_rows.shape[1]}
    rows = {"PARTIALS": len(partials(state)), "PITCH": state.hidden.shape[1], **row_shape(state)}
    registers = _REGISTERS if state.bucket.rows < _MANY_ROWS else _REGISTERS_OF_MANY
    return {**history, **rows, "maxnreg": registers if gpu_info(state.hidden.device).hopper else None}


def mix_sums(state: DeviceState, join: Join | None, mix: Mix, eps: float, to_output: bool) -> None:
    (operands, scale), buffers, gates = _join_operands(state, join), state.mixing, mix.gates
    hopper, width, new_sum = gpu_info(state.hidden.device).hopper, state.residual.shape[1], None
    if join is not None:
        new_sum = buffers.closed_sums[mix.closed] if join.closes else buffers.open_sums[join.side]
    launch(
        _mix_sums,
        (state.bucket.rows, mix.inputs * (1 if gates is None else 2)),
        state.counts.computed,
        state.rows,
        state.conv,
        operands,
        state.residual if join is not None and operands is None else None,
        state.hidden,
        buffers.closed_sums,
        new_sum,
        mix.queries,
        mix.norms,
        None if gates is None else gates.queries,
        state.gates,
        state.coda_output if to_output else state.normed,
        buffers.inputs,
        state.rows.tick_row if to_output else None,
        state.branch.stride(0),
        scale,
        eps,
        OPENS=join is not None and join.opens,
        CLOSES=join is not None and join.closes,
        FIRST=mix.carried[0],
        CARRIED=mix.carried[1],
        CLOSED=mix.closed,
        INPUTS=mix.inputs,
        MESSAGES=0 if gates is None else gates.sums,
        QUERY_PITCH=width * (mix.queries is not None and len(mix.queries) > 1),
        NORM_PITCH=width * (len(mix.norms) > 1),
        STARTS_NEXT=hopper and not to_output,
        PDL=hopper and operands is not None,  # otherwise a stage's bookkeeping comes just before
        **_options(state),
    )
    if gates is not None:
        apply_gates(state, gates, mix.norms, eps)


@triton.jit
def _carry_sums(
    count: Pointer,
    hidden_row: Pointer,
    conv: ConvHistory,
    join: JoinOperands,
    closed_sums: Pointer,
    hidden: Pointer,
    stride: Value,
    scale: Value,
    OPENS: tl.constexpr,
    FIRST: tl.constexpr,
    CLOSED: tl.constexpr,
    PARTIALS: tl.constexpr,
    SIZE: tl.constexpr,
    REACH: tl.constexpr,
    PITCH: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, at = tl.program_id(0), tl.max_contiguous(tl.arange(0, BLOCK), 4)
    if row < tl.load(count):
        target, inside = hidden + tl.load(hidden_row + row).to(tl.int64) * PITCH + FIRST * WIDTH + at, at < WIDTH
        x = _joined(conv, join, row, at, stride, scale, OPENS, PARTIALS, SIZE, REACH, WIDTH, PDL)
        tl.store(target, unit_rms(x, SUM_EPS, WIDTH), inside)
        for nth in tl.static_range(CLOSED):
            tl.store(target + (nth + 1) * WIDTH, tl.load(closed_sums + nth * stride + row * WIDTH + at, inside), inside)
    elif row == 0:
        wait_for_previous(PDL)


def carry_sums(state: DeviceState, join: Join, closed: int, first: int) -> None:
    operands, scale = _join_operands(state, join)
    launch(
        _carry_sums,
        (state.bucket.rows,),
        state.counts.computed,
        state.rows.hidden_row,
        state.conv,
        operands,
        state.mixing.closed_sums,
        state.hidden,
        state.branch.stride(0),
        scale,
        OPENS=join.opens,
        FIRST=first,
        CLOSED=closed,
        PDL=gpu_info(state.hidden.device).hopper,
        **_options(state),
    )
