"""The soft cap, for other kernels and for logits."""

import triton
import triton.language as tl

from loopserve.ops.state import DeviceState
from loopserve.ops.triton.launch import Pointer, Value, launch

_BLOCK = 2048
_MOST_ROWS = 64  # in the grid, since a bucket of prompt rows has few that need logits


@triton.jit
def soft_cap(x: Value, CAP: tl.constexpr) -> Value:
    """`CAP * tanh(x / CAP)`. Near zero it is a series, since the other form would lose digits there."""
    t = x * (1.0 / CAP)
    series = tl.fma(tl.fma(t * t, 2.0 / 15, -1.0 / 3), t * t, 1.0)
    return tl.where(tl.abs(t) < 0.125, x * series, tl.fma(tl.sigmoid(2 * t), 2.0 * CAP, -1.0 * CAP))


@triton.jit
def _cap_logits(count: Pointer, logits: Pointer, CAP: tl.constexpr, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> None:
    token = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    for row in range(tl.program_id(1), tl.load(count), tl.num_programs(1)):
        at = logits + tl.cast(row, tl.int64) * VOCAB + token
        tl.store(at, soft_cap(tl.load(at, token < VOCAB, 0.0), CAP), token < VOCAB)


def cap_logits(state: DeviceState, cap: float) -> None:
    vocab = state.logits.shape[1]
    grid = triton.cdiv(vocab, _BLOCK), min(state.bucket.rows, _MOST_ROWS)
    launch(_cap_logits, grid, state.report.logit_rows, state.logits, CAP=float(cap), VOCAB=vocab, BLOCK=_BLOCK)
