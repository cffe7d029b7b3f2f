"""The MLPs of the chosen experts, and the weighted sum of each row's outputs in the order of its choice."""

import triton
import triton.language as tl

from loopserve.ops import Matrix, SoftCaps, limits
from loopserve.ops.state import DeviceState, ExpertBuffers
from loopserve.ops.triton.branch_sums import partials
from loopserve.ops.triton.grouped_gemm import grouped_gemm
from loopserve.ops.triton.launch import Pointer, Value, gpu_info, launch, let_next_start, wait_for_previous

LEAST_SCORE_SUM = tl.constexpr(limits.LEAST_SCORE_SUM)
_BLOCK = 512


@triton.jit
def _weighted_sum(
    count: Pointer,
    experts: ExpertBuffers,
    out: Pointer,
    split_stride: Value,
    scale: Value,
    PARTIALS: tl.constexpr,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The first of the branch's partial sums gets the result, and the others zero. If it has none, this adds."""
    let_next_start(PDL)
    row, column = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    wanted, inside = row < tl.load(count), column < WIDTH
    scores: Value = ()
    places: Value = ()
    for index in tl.static_range(TOP_K):  # the first GEMM has waited for these before it let the second start
        scores += (tl.load(experts.scores + row * TOP_K + index, wanted, cache_modifier=".cg"),)
        places += (tl.load(experts.places + row * TOP_K + index, wanted, cache_modifier=".cg"),)
    wait_for_previous(PDL)
    if wanted:
        total, score_sum = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
        for index in tl.static_range(TOP_K):
            score, place = scores[index], places[index]
            output = tl.load(experts.outputs + place.to(tl.int64) * WIDTH + column, inside, 0.0)
            total, score_sum = tl.fma(output.to(tl.float32), score, total), score_sum + score
        total, target = total * (scale / (score_sum + LEAST_SCORE_SUM)), out + row * WIDTH + column
        if PARTIALS == 0:
            tl.atomic_add(target, total, inside, sem="relaxed")
        else:
            tl.store(target, total, inside)
            for split in tl.static_range(1, PARTIALS):
                tl.store(target + split * split_stride, tl.zeros((BLOCK,), tl.float32), inside)


def expert_swiglu(state: DeviceState, weight: Matrix, caps: SoftCaps | None) -> None:
    grouped_gemm(state, state.normed, state.experts.sources, weight, state.experts.inner, swiglu=True, caps=caps)


def project_experts(state: DeviceState, weight: Matrix, scale: float) -> None:
    experts, sums, width = state.experts, len(partials(state)), state.branch.shape[2]
    grouped_gemm(state, experts.inner, None, weight, experts.outputs)
    launch(
        _weighted_sum,
        (state.bucket.rows, triton.cdiv(width, _BLOCK)),
        state.counts.computed,
        experts,
        state.branch if sums else state.residual,
        state.branch.stride(0),
        float(scale),
        PARTIALS=sums,
        TOP_K=experts.scores.shape[1],
        WIDTH=width,
        BLOCK=_BLOCK,
        PDL=gpu_info(state.branch.device).hopper,
    )
