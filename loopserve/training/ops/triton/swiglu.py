"""SwiGLU on alternating gate and up columns. One program takes a block of one row."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from torch.autograd import Function

from loopserve.ops.triton.launch import Pointer, launch
from loopserve.training.ops.triton.pairs import load_pairs

_BLOCK = 512


@triton.jit
def _swiglu_forward(both: Pointer, out: Pointer, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    at, paired = first + tl.arange(0, BLOCK), 2 * first + tl.arange(0, 2 * BLOCK)
    gate, up = load_pairs(both + row * (2 * WIDTH) + paired, paired < 2 * WIDTH)
    tl.store(out + row * WIDTH + at, gate * tl.sigmoid(gate) * up, at < WIDTH)


@triton.jit
def _swiglu_backward(both: Pointer, d_out: Pointer, d_both: Pointer, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    at, paired = first + tl.arange(0, BLOCK), 2 * first + tl.arange(0, 2 * BLOCK)
    gate, up = load_pairs(both + row * (2 * WIDTH) + paired, paired < 2 * WIDTH)
    sigmoid = tl.sigmoid(gate)
    scaled = tl.load(d_out + row * WIDTH + at, at < WIDTH, 0.0).to(tl.float32) * sigmoid
    d_gate, d_up = scaled * up * (1 + gate * (1 - sigmoid)), scaled * gate
    tl.store(d_both + row * (2 * WIDTH) + paired, tl.interleave(d_gate, d_up), paired < 2 * WIDTH)


def _launch(kernel: Any, both: Tensor, *others: Tensor) -> None:
    width = both.shape[1] // 2
    launch(kernel, (len(both), triton.cdiv(width, _BLOCK)), both, *others, WIDTH=width, BLOCK=_BLOCK, num_warps=2)


class _Swiglu(Function):
    @staticmethod
    def forward(ctx: Any, both: Tensor) -> Tensor:
        ctx.save_for_backward(both)
        _launch(_swiglu_forward, both, out := both.new_empty(len(both), both.shape[1] // 2))
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Tensor:
        (both,) = ctx.saved_tensors
        _launch(_swiglu_backward, both, d_out.contiguous(), d_both := d_out.new_empty(both.shape))
        return d_both


def swiglu(both: Tensor) -> Tensor:
    out: Tensor = _Swiglu.apply(both.contiguous())  # type: ignore[no-untyped-call]
    return out
