"""RMS norms, each fused with the cast and the residual addition beside it."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd import Function

from loopserve.ops.triton.launch import Pointer, Value, gpu_info, launch
from loopserve.ops.triton.rowwise import with_norm

_PROGRAMS = 8  # for each multiprocessor, in the backward pass


@triton.jit
def _norm_forward(
    x: Pointer,
    weight: Pointer,
    addend: Pointer,
    out: Pointer,
    eps: Value,
    scale: Value,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    column = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH
    result = with_norm(tl.load(x + at, inside, 0.0).to(tl.float32), weight, eps, WIDTH) * scale
    if addend is not None:
        result += tl.load(addend + at, inside, 0.0)
    tl.store(out + at, result, inside)


@triton.jit(do_not_specialize=["rows"])
def _norm_backward(
    x: Pointer,
    weight: Pointer,
    d_out: Pointer,
    addend: Pointer,
    d_x: Pointer,
    d_weights: Pointer,
    rows: Value,
    eps: Value,
    scale: Value,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each program strides over the rows, and writes its share of the weight's gradient as a row of `d_weights`."""
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    gain, d_weight = tl.load(weight + column, inside, 0.0).to(tl.float32), tl.zeros((BLOCK,), tl.float32)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        at = tl.cast(row, tl.int64) * WIDTH + column
        values = tl.load(x + at, inside, 0.0).to(tl.float32)
        given = tl.load(d_out + at, inside, 0.0).to(tl.float32) * scale
        result = tl.zeros_like(values) if addend is None else tl.load(addend + at, inside, 0.0)
        inverse = tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
        unit, d_unit = values * inverse, given * gain
        result += (d_unit - unit * (tl.sum(d_unit * unit) / WIDTH)) * inverse
        tl.store(d_x + at, result, inside)
        d_weight += given * unit
    tl.store(d_weights + tl.program_id(0) * WIDTH + column, d_weight, inside)


def _row_shape(weight: Tensor) -> dict[str, int]:
    block = triton.next_power_of_2(len(weight))
    return {"WIDTH": len(weight), "BLOCK": block, "num_warps": max(1, min(block // 256, 16))}


def _forward(ctx: Any, x: Tensor, weight: Tensor, addend: Tensor | None, eps: float, scale: float) -> Tensor:
    ctx.save_for_backward(x, weight)
    ctx.scalars = float(eps), float(scale)
    out = torch.empty_like(x, dtype=weight.dtype if addend is None else addend.dtype)
    launch(_norm_forward, (len(x),), x, weight, addend, out, *ctx.scalars, **_row_shape(weight))
    return out


def _backward(ctx: Any, d_out: Tensor, addend: Tensor | None) -> tuple[Tensor, Tensor]:
    """The gradient of the input plus `addend`, and that of the weight."""
    x, weight = ctx.saved_tensors
    programs = min(len(x), _PROGRAMS * gpu_info(x.device).multiprocessors)
    d_x, d_weights = torch.empty_like(x), x.new_empty(programs, len(weight), dtype=torch.float32)
    operands = x, weight, d_out.contiguous(), addend, d_x, d_weights
    launch(_norm_backward, (programs,), *operands, len(x), *ctx.scalars, **_row_shape(weight))
    return d_x, d_weights.sum(0).to(weight.dtype)


class _PreNorm(Function):
    @staticmethod
    def forward(ctx: Any, stream: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        return stream, _forward(ctx, stream, weight, None, eps, 1)

    @staticmethod
    def backward(ctx: Any, d_stream: Tensor, d_normed: Tensor) -> tuple[Tensor | None, ...]:
        return *_backward(ctx, d_normed, d_stream.contiguous()), None


class _AddNormed(Function):
    @staticmethod
    def forward(ctx: Any, stream: Tensor, branch: Tensor, weight: Tensor, eps: float, scale: float) -> Tensor:
        return _forward(ctx, branch, weight, stream, eps, scale)

    @staticmethod
    def backward(ctx: Any, d_sum: Tensor) -> tuple[Tensor | None, ...]:
        return d_sum, *_backward(ctx, d_sum, None), None, None


def pre_norm(stream: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    stream, normed = _PreNorm.apply(stream.contiguous(), weight, eps)  # type: ignore[no-untyped-call]
    return stream, normed


def add_normed(stream: Tensor, branch: Tensor, weight: Tensor, eps: float, scale: float) -> Tensor:
    out: Tensor = _AddNormed.apply(stream.contiguous(), branch.contiguous(), weight, eps, scale)  # type: ignore[no-untyped-call]
    return out
