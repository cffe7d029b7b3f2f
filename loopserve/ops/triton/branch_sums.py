"""Where a branch's output lies, and its sum across ranks.

These kernels do not use PDL, so a collective may come before or after them.
"""

import triton
import triton.language as tl
from torch import Tensor

from loopserve.ops import tiles
from loopserve.ops.state import DeviceState
from loopserve.ops.triton.launch import Pointer, Value, gpu_info, launch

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
    """The first of the `OUTS` outputs gets the sum of the terms, added in order, and the others get zero."""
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


def _launch(state: DeviceState, terms: Tensor, outs: Tensor) -> None:
    width = state.branch.shape[2]
    launch(
        _add_up,
        (state.bucket.rows, triton.cdiv(width, _BLOCK)),
        state.counts.computed,
        terms if len(terms) else outs,  # an empty tensor has no address
        outs,
        terms.stride(0),
        outs.stride(0),
        TERMS=len(terms),
        OUTS=len(outs),
        WIDTH=width,
        BLOCK=_BLOCK,
    )


def adds_atomically(state: DeviceState) -> bool:
    """Whether the GEMMs of large buckets add to `residual` themselves, which saves most of the norm's traffic."""
    return state.has_plain_residual and gpu_info(state.branch.device).runs_cuda


def partials(state: DeviceState) -> Tensor:
    """The split-K partial sums in use. Their number depends on the bucket, but their sum in order does not."""
    if adds_atomically(state) and state.bucket.rows > tiles.MOST_PARALLEL_ROWS:
        return state.branch[:0]
    return state.branch[
        : tiles.for_branch(state.bucket.rows, state.branch.shape[2], gpu_info(state.branch.device)).parallel
    ]


def export_branch(state: DeviceState, out: Tensor) -> None:
    _launch(state, partials(state), out[None])


def import_branch(state: DeviceState, terms: Tensor) -> None:
    # Even if nothing reads its result, this may be the kernel without PDL that must follow the row bookkeeping.
    _launch(state, terms, state.branch[: max(len(partials(state)), 1)])
