"""Kernels with one program per row: norms, RoPE angles and the gate. Their shape depends on the model alone."""

import triton
import triton.language as tl
from torch import Tensor

from loopserve.ops.kernels.launch import Pointer, Value, card, launch, let_next_start, wait_for_previous
from loopserve.ops.kernels.slots import PICK_WORDS
from loopserve.ops.state import Batch, Report, Rows


def _shape(batch: Batch) -> dict[str, int]:
    width = batch.hidden.shape[1]
    block = triton.next_power_of_2(width)
    return {"WIDTH": width, "BLOCK": block, "num_warps": max(1, min(block // 256, 16))}


@triton.jit
def _rms(x: Value, weight: Value, eps: Value, WIDTH: tl.constexpr) -> Value:
    return x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * weight.to(tl.float32)


@triton.jit
def _rotary(
    count: Pointer, position: Pointer, frequencies: Pointer, turns: Pointer, PAIRS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row, pair = tl.program_id(0), tl.arange(0, BLOCK)
    if row < tl.load(count):
        angle = tl.load(position + row).to(tl.float32) * tl.load(frequencies + pair, pair < PAIRS, 0.0)
        tl.store(turns + row * 2 * PAIRS + pair, tl.cos(angle), pair < PAIRS)
        tl.store(turns + row * 2 * PAIRS + PAIRS + pair, tl.sin(angle), pair < PAIRS)


def rotary(batch: Batch) -> None:
    pairs = len(batch.frequencies)
    launch(
        _rotary,
        (batch.bucket.rows,),
        batch.counts.computed,
        batch.rows.position,
        batch.frequencies,
        batch.turns,
        PAIRS=pairs,
        BLOCK=triton.next_power_of_2(pairs),
        num_warps=2,
    )


@triton.jit
def _enter(
    count: Pointer,
    rows: Rows,
    embedding: Pointer,
    hidden: Pointer,
    norm: Pointer,
    residual: Pointer,
    normed: Pointer,
    eps: Value,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    if row < tl.load(count):
        inside, fresh = at < WIDTH, tl.load(rows.depth + row) == 0
        embedded = tl.load(embedding + tl.load(rows.token + row).to(tl.int64) * WIDTH + at, inside & fresh, 0.0)
        carried = tl.load(hidden + tl.load(rows.source + row) * WIDTH + at, inside & ~fresh, 0.0)
        state = tl.where(fresh, embedded.to(tl.float32), carried)
        tl.store(residual + row * WIDTH + at, state, inside)
        tl.store(normed + row * WIDTH + at, _rms(state, tl.load(norm + at, inside, 0.0), eps, WIDTH), inside)


def enter(batch: Batch, embedding: Tensor, norm: Tensor, eps: float) -> None:
    launch(
        _enter,
        (batch.bucket.rows,),
        batch.counts.computed,
        batch.rows,
        embedding,
        batch.hidden,
        norm,
        batch.residual,
        batch.normed,
        eps,
        **_shape(batch),
    )


@triton.jit
def _add_norm(
    count: Pointer,
    residual: Pointer,
    branch: Pointer,
    branch_norm: Pointer,
    norm: Pointer,
    out: Pointer,
    home: Pointer,
    eps: Value,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    let_next_start(CHAINED)
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    inside = at < WIDTH
    wanted = row < tl.load(count)
    weight = tl.load(norm + at, inside, 0.0)
    if branch_norm is not None:
        branch_weight = tl.load(branch_norm + at, inside, 0.0)
    wait_for_previous(CHAINED)
    if wanted:
        state = tl.load(residual + row * WIDTH + at, inside, 0.0)
        added = tl.load(branch + row * WIDTH + at, inside, 0.0).to(tl.float32)
        if branch_norm is not None:
            added = _rms(added, branch_weight, eps, WIDTH)
        state += added
        tl.store(residual + row * WIDTH + at, state, inside)
        target = row if home is None else tl.load(home + row)
        tl.store(out + target * WIDTH + at, _rms(state, weight, eps, WIDTH), inside)


def add_norm(batch: Batch, branch_norm: Tensor | None, norm: Tensor, eps: float, closing: bool) -> None:
    out, home = (batch.hidden, batch.rows.home) if closing else (batch.normed, None)
    launch(
        _add_norm,
        (batch.bucket.rows,),
        batch.counts.computed,
        batch.residual,
        batch.branch,
        branch_norm,
        norm,
        out,
        home,
        eps,
        CHAINED=card(norm.device).hopper,
        **_shape(batch),
    )


@triton.jit
def _exit_gate(
    count: Pointer,
    home: Pointer,
    hidden: Pointer,
    weight: Pointer,
    bias: Pointer,
    gate: Pointer,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    if row < tl.load(count):
        state = tl.load(hidden + tl.load(home + row) * WIDTH + at, at < WIDTH, 0.0)
        logit = tl.sum(state * tl.load(weight + at, at < WIDTH, 0.0).to(tl.float32))
        tl.store(gate + row, logit + tl.load(bias).to(tl.float32))


def exit_gate(batch: Batch, weight: Tensor, bias: Tensor) -> None:
    launch(
        _exit_gate,
        (batch.bucket.rows,),
        batch.counts.computed,
        batch.rows.home,
        batch.hidden,
        weight,
        bias,
        batch.gate,
        **_shape(batch),
    )


@triton.jit
def _gather_picks(
    report: Report, home: Pointer, hidden: Pointer, normed: Pointer, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    pick, at = tl.program_id(0), tl.arange(0, BLOCK)
    if pick < tl.load(report.picks):
        source = tl.load(home + tl.load(report.row + pick * PICK_WORDS))
        tl.store(normed + pick * WIDTH + at, tl.load(hidden + source * WIDTH + at, at < WIDTH), at < WIDTH)


def gather_picks(batch: Batch) -> None:
    launch(
        _gather_picks, (batch.bucket.rows,), batch.report, batch.rows.home, batch.hidden, batch.normed, **_shape(batch)
    )
