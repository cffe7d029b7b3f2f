"""Kernels with one program per row: norms, RoPE angles and the gate. Their shape depends on the model alone."""

import triton
import triton.language as tl
from torch import Tensor

from loopserve.ops.kernels import tiles
from loopserve.ops.kernels.launch import Pointer, Value, card, launch, let_next_start, wait_for_previous
from loopserve.ops.kernels.slots import PICK_WORDS
from loopserve.ops.state import Batch, Report, Rows
from loopserve.ops.weights import Junction


def row_shape(batch: Batch) -> dict[str, int]:
    width = batch.residual.shape[1]
    block = triton.next_power_of_2(width)
    return {"WIDTH": width, "BLOCK": block, "num_warps": max(1, min(block // 256, 16))}


@triton.jit
def _rms(x: Value, weight: Value, eps: Value, WIDTH: tl.constexpr) -> Value:
    return x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * weight.to(tl.float32)


@triton.jit
def _normed(x: Value, norm: Pointer, eps: Value, WIDTH: tl.constexpr) -> Value:
    if norm is not None:
        at = tl.arange(0, x.shape[0])
        x = _rms(x, tl.load(norm + at, at < WIDTH, 0.0), eps, WIDTH)
    return x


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
    state_norm: Pointer,
    norm: Pointer,
    residual: Pointer,
    normed: Pointer,
    scale: Value,
    eps: Value,
    PITCH: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    LEADS: tl.constexpr,
) -> None:
    let_next_start(LEADS)
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    if row < tl.load(count):
        inside, fresh = at < WIDTH, tl.load(rows.depth + row) == 0
        embedded = tl.load(embedding + tl.load(rows.token + row).to(tl.int64) * WIDTH + at, inside & fresh, 0.0)
        carried = tl.load(hidden + tl.load(rows.home + row) * PITCH + at, inside & ~fresh, 0.0)
        state = _normed(tl.where(fresh, embedded.to(tl.float32) * scale, carried), state_norm, eps, WIDTH)
        tl.store(residual + row * WIDTH + at, state, inside)
        tl.store(normed + row * WIDTH + at, _normed(state, norm, eps, WIDTH), inside)


def enter(
    batch: Batch, embedding: Tensor, scale: float, norm: Tensor, eps: float, state_norm: Tensor | None = None
) -> None:
    launch(
        _enter,
        (batch.bucket.rows,),
        batch.counts.computed,
        batch.rows,
        embedding,
        batch.hidden,
        state_norm,
        norm,
        batch.residual,
        batch.normed,
        float(scale),
        eps,
        PITCH=batch.hidden.shape[1],
        LEADS=card(norm.device).hopper and batch.bucket.rows > 16,  # as timed: gains 1% at 32 rows, and loses 2% at 16
        **row_shape(batch),
    )


@triton.jit
def _add_norm(
    count: Pointer,
    residual: Pointer,
    branch: Pointer,
    branch_norm: Pointer,
    sum_norm: Pointer,
    norm: Pointer,
    out: Pointer,
    home: Pointer,
    split_stride: Value,
    scale: Value,
    eps: Value,
    PARTIALS: tl.constexpr,
    PITCH: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    let_next_start(CHAINED)
    # Four neighbours for each thread in every type. Changing layouts would take shared memory that the products need.
    row, at = tl.program_id(0), tl.max_contiguous(tl.arange(0, BLOCK), 4)
    inside = at < WIDTH
    wanted = row < tl.load(count)
    if branch_norm is not None:
        branch_weight = tl.load(branch_norm + at, inside & wanted, 0.0)
    if sum_norm is not None:
        sum_weight = tl.load(sum_norm + at, inside & wanted, 0.0)
    if norm is not None:
        weight = tl.load(norm + at, inside & wanted, 0.0)
    wait_for_previous(CHAINED)
    if wanted:
        state = tl.load(residual + row * WIDTH + at, inside, 0.0)
        added = tl.load(branch + row * WIDTH + at, inside, 0.0)
        for split in tl.static_range(1, PARTIALS):
            added += tl.load(branch + split * split_stride + row * WIDTH + at, inside, 0.0)
        if branch_norm is not None:
            added = _rms(added, branch_weight, eps, WIDTH)
        state = tl.fma(added, scale, state)
        if sum_norm is not None:
            state = _rms(state, sum_weight, eps, WIDTH)
        tl.store(residual + row * WIDTH + at, state, inside)
        if norm is not None:
            state = _rms(state, weight, eps, WIDTH)
        target = row if home is None else tl.load(home + row)
        tl.store(out + target * PITCH + at, state, inside)


def add_norm(batch: Batch, junction: Junction, norm: Tensor | None, eps: float, closing: bool) -> None:
    out, home = (batch.hidden, batch.rows.home) if closing else (batch.normed, None)
    gpu = card(out.device)
    launch(
        _add_norm,
        (batch.bucket.rows,),
        batch.counts.computed,
        batch.residual,
        batch.branch,
        junction.branch_norm,
        junction.sum_norm,
        norm,
        out,
        home,
        batch.branch.stride(0),
        float(junction.branch_scale),
        eps,
        PARTIALS=tiles.for_branch(batch.bucket.rows, batch.branch.shape[2], gpu).apart,
        PITCH=out.shape[1],
        CHAINED=gpu.hopper,
        **row_shape(batch),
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
        **row_shape(batch),
    )


@triton.jit
def _gather_picks(
    report: Report,
    home: Pointer,
    hidden: Pointer,
    norm: Pointer,
    normed: Pointer,
    eps: Value,
    scale: Value,
    PITCH: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    pick, at = tl.program_id(0), tl.arange(0, BLOCK)
    if pick < tl.load(report.picks):
        state = tl.load(hidden + tl.load(home + tl.load(report.row + pick * PICK_WORDS)) * PITCH + at, at < WIDTH, 0.0)
        tl.store(normed + pick * WIDTH + at, _normed(state, norm, eps, WIDTH) * scale, at < WIDTH)


def gather_picks(batch: Batch, norm: Tensor | None, eps: float, scale: float) -> None:
    operands = batch.report, batch.rows.home, batch.hidden, norm, batch.normed, eps, float(scale)
    launch(_gather_picks, (batch.bucket.rows,), *operands, PITCH=batch.hidden.shape[1], **row_shape(batch))


@triton.jit
def _norm_heads(
    count: Pointer,
    query: Pointer,
    record: Pointer,
    layer: Pointer,
    turns: Pointer,
    norms: Pointer,
    eps: Value,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    RECORD: tl.constexpr,
    BH: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    let_next_start(CHAINED)
    row, head = tl.program_id(0), tl.program_id(1) * BH + tl.arange(0, BH)[:, None]
    channel, pair = tl.arange(0, BLOCK)[None, :], tl.arange(0, BLOCK // 2)[None, :]
    inside, wanted = (head < HEADS + KV_HEADS) & (channel < HEAD), row < tl.load(count)
    wait_for_previous(CHAINED)
    if wanted:
        keys = layer + tl.load(record + row).to(tl.int64) * RECORD - HEADS * HEAD
        at = tl.where(head < HEADS, query + row * HEADS * HEAD + head * HEAD, keys + head * HEAD) + channel
        x = tl.load(at, inside, 0.0).to(tl.float32)
        weight = tl.load(norms + tl.where(head < HEADS, 0, HEAD) + channel, inside, 0.0).to(tl.float32)
        x = x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / HEAD + eps) * weight
        turn = turns + row * HEAD + pair
        cos, sin = tl.load(turn, pair < HEAD // 2, 0.0), tl.load(turn + HEAD // 2, pair < HEAD // 2, 0.0)
        even, odd = tl.split(tl.reshape(x, (BH, BLOCK // 2, 2)))
        tl.debug_barrier()
        tl.store(at, tl.reshape(tl.join(even * cos - odd * sin, odd * cos + even * sin), (BH, BLOCK)), inside)


def norm_heads(batch: Batch, norms: Tensor, eps: float, layer: int) -> None:
    """Norm and rotate Q and K where the product has left them."""
    kv_heads, head_dim = batch.pool.shape[3:]
    heads = batch.query.shape[1] // head_dim
    launch(
        _norm_heads,
        (batch.bucket.rows, triton.cdiv(heads + kv_heads, 8)),
        batch.counts.computed,
        batch.query,
        batch.rows.record,
        batch.pool[0, layer],
        batch.turns,
        norms,
        eps,
        HEADS=heads,
        KV_HEADS=kv_heads,
        HEAD=head_dim,
        RECORD=batch.pool.stride(0),
        BH=8,
        BLOCK=triton.next_power_of_2(head_dim),
        CHAINED=card(norms.device).hopper,
    )
