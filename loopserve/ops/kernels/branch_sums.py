"""A branch on its way between ranks. These kernels are not chained, so a collective may stand on either side."""

import triton
import triton.language as tl
from torch import Tensor

from loopserve.ops.kernels import tiles
from loopserve.ops.kernels.launch import Pointer, Value, card, launch
from loopserve.ops.state import Batch

_BLOCK = 1024


@triton.jit
def _add_up(
    count: Pointer,
    terms: Pointer,
    out: Pointer,
    term_stride: Value,
    out_stride: Value,
    TERMS: tl.constexpr,
    OUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The first of the outs gets the sum of the terms, in order, and the others get zero."""
    row, column = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    if row < tl.load(count):
        inside, total = column < WIDTH, tl.zeros((BLOCK,), tl.float32)
        source, target = terms + row * WIDTH + column, out + row * WIDTH + column
        for _ in tl.static_range(TERMS):
            total += tl.load(source, inside, 0.0)
            source += term_stride
        tl.store(target, total, inside)
        for _ in tl.static_range(1, OUTS):
            target += out_stride
            tl.store(target, tl.zeros((BLOCK,), tl.float32), inside)


def _launch(batch: Batch, terms: Tensor, outs: Tensor) -> None:
    width = batch.branch.shape[2]
    launch(
        _add_up,
        (batch.bucket.rows, triton.cdiv(width, _BLOCK)),
        batch.counts.computed,
        terms if len(terms) else outs,  # an empty tensor has no address
        outs,
        terms.stride(0),
        outs.stride(0),
        TERMS=len(terms),
        OUTS=len(outs),
        WIDTH=width,
        BLOCK=_BLOCK,
    )


def _partials(batch: Batch) -> Tensor:
    """Their number depends on the bucket, and their sum in order does not."""
    return batch.branch[: tiles.for_branch(batch.bucket.rows, batch.branch.shape[2], card(batch.branch.device)).apart]


def fold_branch(batch: Batch, out: Tensor) -> None:
    _launch(batch, _partials(batch), out[None])


def join_branch(batch: Batch, terms: Tensor) -> None:
    _launch(batch, terms, _partials(batch))
