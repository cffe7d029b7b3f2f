"""A GEMM with very few outputs, such as a router's. It gives a partial sum for each span of K, which the reader adds.

Each program loads its weights before it waits for the previous kernel, and keeps them for all its tiles of rows. The
tiles have one shape in every bucket, so a row's bits do not depend on the batch.
"""

import triton
import triton.language as tl
from torch import Tensor

from loopserve.ops.state import DeviceState
from loopserve.ops.triton.launch import Pointer, Value, gpu_info, launch, let_next_start, wait_for_previous

TILE = tl.constexpr(16)  # rows, and outputs
_ROW_PROGRAMS = 8


@triton.jit(do_not_specialize=["max_rows"])
def _narrow_gemm(
    count: Pointer,
    x: Pointer,
    weights: Pointer,
    out: Pointer,
    max_rows: Value,
    N: tl.constexpr,
    K: tl.constexpr,
    SPAN: tl.constexpr,
    TERMS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A weight is the sum of TERMS numbers of x's dtype. With three, tensor cores nearly match float32."""
    let_next_start(PDL)
    SPANS: tl.constexpr = (K + SPAN - 1) // SPAN
    span, index, rows = tl.program_id(0) % SPANS, tl.program_id(1), tl.load(count)
    k, n = span * SPAN + tl.arange(0, SPAN), tl.program_id(0) // SPANS * TILE + tl.arange(0, TILE)[None, :]
    rest = tl.load(weights + (index * N + n) * K + k[:, None], (n < N) & (k < K)[:, None] & (rows > 0), 0.0)
    terms: Value = ()
    for _ in tl.static_range(TERMS):
        term = rest.to(x.dtype.element_ty)
        terms, rest = terms + (term,), rest - term  # noqa: RUF005  (Triton cannot unpack a tuple)
    wait_for_previous(PDL)
    for top in range(tl.program_id(2) * TILE, rows, tl.num_programs(2) * TILE):
        row = top + tl.arange(0, TILE)[:, None]
        place = (index * max_rows + row).to(tl.int64)
        inputs = tl.load(x + place * K + k[None, :], (row < rows) & (k < K)[None, :], 0.0)
        sums = tl.zeros((TILE, TILE), tl.float32)
        for nth in tl.static_range(TERMS):
            sums = tl.dot(inputs, terms[TERMS - 1 - nth], sums, input_precision="ieee")
        tl.store(out + (place * SPANS + span) * N + n, sums, (row < rows) & (n < N))


def row_programs(state: DeviceState) -> int:
    return int(min(triton.cdiv(state.bucket.rows, TILE.value), _ROW_PROGRAMS))


def narrow_gemm(state: DeviceState, x: Tensor, weights: Tensor, out: Tensor, span: int) -> None:
    """`weights` is [matrix, output, input], `x` is [matrix, row, input], and `out` is [matrix, row, span, output]."""
    (matrices, outputs, inputs), (_, max_rows, spans, _) = weights.shape, out.shape
    launch(
        _narrow_gemm,
        (spans * triton.cdiv(outputs, TILE.value), matrices, row_programs(state)),
        state.counts.computed,
        x,
        weights,
        out,
        max_rows,
        N=outputs,
        K=inputs,
        SPAN=span,
        TERMS=1 if weights.dtype == x.dtype else 3,
        PDL=gpu_info(x.device).hopper,
        num_stages=1 if state.bucket.rows <= TILE.value * _ROW_PROGRAMS or x.element_size() == 4 else 2,
    )
