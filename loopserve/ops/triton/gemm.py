"""The GEMM, with an optional epilogue: SwiGLU, or RoPE and the KV write.

Each output is summed over K in order, so every tile shape gives the same bits. The GEMM that ends a branch has too few
columns to keep a card busy, so it uses split-K. Its spans of K never depend on the batch, and are added in order.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from loopserve.ops import Matrix, QkvWeights, tiles
from loopserve.ops.cuda import gemm as cuda_gemm
from loopserve.ops.cuda.build import Waits
from loopserve.ops.packed import PackedMatrix
from loopserve.ops.state import DeviceState
from loopserve.ops.triton.branch_sums import partials
from loopserve.ops.triton.heads import NewKV, norm_heads, quantize_kv
from loopserve.ops.triton.launch import Pointer, Value, gpu_info, launch, let_next_start, prefetch, wait_for_previous
from loopserve.ops.triton.packed import load_packed, packed_constants

_PLAIN = {"SWIGLU": False, "ADDS": 0, "HEAD": 0, "RECORD": 0, "GATE": 0}


class QkvOperands(NamedTuple):
    """What the QKV epilogue needs: cos and sin, and where K and V go."""

    cos_sin: Tensor
    record: Tensor
    layer: Tensor  # of record 0


@triton.jit
def _store_qkv(
    acc: Value,
    out: Pointer,
    qkv: QkvOperands,
    m: Value,
    first: Value,
    rows: Value,
    N: tl.constexpr,
    OUT: tl.constexpr,
    HEAD: tl.constexpr,
    RECORD: tl.constexpr,
    GATE: tl.constexpr,
) -> None:
    BM: tl.constexpr = acc.shape[0]
    BN: tl.constexpr = acc.shape[1]
    inside = m[:, None] < rows
    n = first + tl.arange(0, BN)[None, :]
    record = tl.load(qkv.record + m, m < rows, 0).to(tl.int64)[:, None]
    if HEAD > 0:
        pair = first // 2 + tl.arange(0, BN // 2)
        rope = qkv.cos_sin + m[:, None] * HEAD + (pair % (HEAD // 2))[None, :]
        rotated = inside & (pair < (N + OUT) // 4)[None, :]  # Q and K, not V
        if GATE > 0:
            rotated &= ((pair < (OUT - GATE) // 2) | (pair >= OUT // 2))[None, :]
        cos, sin = tl.load(rope, rotated, 1.0), tl.load(rope + HEAD // 2, rotated, 0.0)
        even, odd = tl.split(tl.reshape(acc, (BM, BN // 2, 2)))
        # The fma is explicit, so that no tile shape fuses these multiplies and adds in another way.
        acc = tl.reshape(tl.join(tl.fma(even, cos, -(odd * sin)), tl.fma(odd, cos, even * sin)), (BM, BN))
    target = tl.where(n < OUT, out + m[:, None] * OUT + n, qkv.layer + record * RECORD + (n - OUT))
    tl.store(target, acc.to(out.dtype.element_ty), inside & (n < N))


@triton.jit
def _epilogue(
    acc: Value,
    out: Pointer,
    qkv: QkvOperands,
    m: Value,
    first: Value,
    rows: Value,
    N: tl.constexpr,
    OUT: tl.constexpr,
    SWIGLU: tl.constexpr,
    ADDS: tl.constexpr,
    HEAD: tl.constexpr,
    RECORD: tl.constexpr,
    GATE: tl.constexpr,
) -> None:
    BM: tl.constexpr = acc.shape[0]
    BN: tl.constexpr = acc.shape[1]
    inside = m[:, None] < rows
    if BM * BN > 8192:  # a large tile is stored in two halves, to stay within the registers
        left, right = tl.split(tl.permute(tl.reshape(acc, (BM, 2, BN // 2)), (0, 2, 1)))
        _epilogue(left, out, qkv, m, first, rows, N, OUT, SWIGLU, ADDS, HEAD, RECORD, GATE)
        _epilogue(right, out, qkv, m, first + BN // 2, rows, N, OUT, SWIGLU, ADDS, HEAD, RECORD, GATE)
    elif qkv is not None:
        _store_qkv(acc, out, qkv, m, first, rows, N, OUT, HEAD, RECORD, GATE)
    elif SWIGLU:
        gate, up = tl.split(tl.reshape(acc, (BM, BN // 2, 2)))
        n = first // 2 + tl.arange(0, BN // 2)[None, :]
        tl.store(out + m[:, None] * OUT + n, gate * tl.sigmoid(gate) * up, inside & (n < OUT))
    else:
        n = first + tl.arange(0, BN)[None, :]
        target = out + m[:, None].to(tl.int64) * OUT + n
        if ADDS:
            tl.atomic_add(target, acc, inside & (n < OUT), sem="relaxed")
        else:
            tl.store(target, acc, inside & (n < OUT))


@triton.jit
def _span_sum(
    x: Pointer,
    weight: Pointer,
    scales: Pointer,
    top: Value,
    first: Value,
    rows: Value,
    begin: Value,
    N: tl.constexpr,
    K: tl.constexpr,
    FORMAT: tl.constexpr,
    SPAN: tl.constexpr,
    EVEN: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    TMA: tl.constexpr,
) -> Value:
    acc = tl.zeros((BM, BN), tl.float32)
    for step in range(0, SPAN, BK):
        if TMA:
            a, b = x.load([top, begin + step]), weight.load([first, begin + step]).T
        else:
            m, n = top + tl.arange(0, BM)[:, None], first + tl.arange(0, BN)[None, :]
            k = begin + step + tl.arange(0, BK)
            whole = (k < K) | EVEN
            a = tl.load(x + m * K + k[None, :], (m < rows) & whole[None, :], 0.0)
            if scales is None:
                b = tl.load(weight + n * K + k[:, None], ((n < N) | (N % BN == 0)) & whole[:, None], 0.0)
            else:
                b = load_packed(weight, n, k[:, None], (n < N) & whole[:, None], a.dtype, K, FORMAT)
        acc = tl.dot(a, b, acc, input_precision="ieee")
    if scales is not None:
        column = first + tl.arange(0, BN)[None, :]
        # A plain multiply could be fused with the addition of the next span, which parallel spans cannot do.
        acc = tl.fma(acc, tl.load(scales + column, column < N, 0.0), 0.0)
    return acc


@triton.jit
def _gemm_kernel(
    x: Pointer,
    weight: Pointer,
    plain_weight: Pointer,
    scales: Pointer,
    gains: Pointer,
    bias: Pointer,
    out: Pointer,
    count: Pointer,
    qkv: QkvOperands,
    split_stride: Value,
    N: tl.constexpr,
    K: tl.constexpr,
    FORMAT: tl.constexpr,
    SPAN: tl.constexpr,
    PARALLEL: tl.constexpr,
    SERIAL: tl.constexpr,
    OUT: tl.constexpr,
    SWIGLU: tl.constexpr,
    ADDS: tl.constexpr,
    HEAD: tl.constexpr,
    RECORD: tl.constexpr,
    GATE: tl.constexpr,
    BIASED: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    TMA: tl.constexpr,
    FLATTEN: tl.constexpr,
    PREFETCH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    let_next_start(PDL)
    EVEN: tl.constexpr = PARALLEL * SERIAL * SPAN == K and SPAN % BK == 0  # no step reaches past K
    rows = tl.load(count)
    tiles_m = tl.cdiv(rows, BM)
    if PREFETCH > 0:  # noqa: SIM102  (settled at compile time)
        if tl.program_id(0) < tiles_m * tl.cdiv(N, BN):
            column = tl.minimum(tl.program_id(0) // tiles_m * BN + tl.arange(0, BN), N - 1)
            prefetch(plain_weight + column.to(tl.int64) * K, 2 * PREFETCH)
    wait_for_previous(PDL)
    for tile in tl.range(tl.program_id(0), tiles_m * tl.cdiv(N, BN) * PARALLEL, tl.num_programs(0), flatten=FLATTEN):
        top, split, first = tile % tiles_m * BM, tile // tiles_m % PARALLEL, tile // tiles_m // PARALLEL * BN
        if SERIAL == 1:
            acc = _span_sum(
                x, weight, scales, top, first, rows, split * SPAN, N, K, FORMAT, SPAN, EVEN, BM, BN, BK, TMA
            )
        else:
            acc = tl.zeros((BM, BN), tl.float32)
            for begin in range(0, SERIAL * SPAN, SPAN):
                acc += _span_sum(x, weight, scales, top, first, rows, begin, N, K, FORMAT, SPAN, EVEN, BM, BN, BK, TMA)
        m = top + tl.arange(0, BM)
        n = first + tl.arange(0, BN)[None, :]
        if gains is not None:  # as an fma, so that no tile shape fuses it with what follows
            acc = tl.fma(acc, tl.load(gains + n, n < N, 0.0).to(tl.float32), 0.0)
        if bias is not None:
            acc += tl.load(bias + n, n < BIASED, 0.0).to(tl.float32)
        _epilogue(acc, out + split * split_stride, qkv, m, first, rows, N, OUT, SWIGLU, ADDS, HEAD, RECORD, GATE)


def _gemm(
    state: DeviceState,
    x: Tensor,
    weight: Matrix,
    out: Tensor,
    count: Tensor,
    *,
    gains: Tensor | None = None,
    bias: Tensor | None = None,
    qkv: QkvOperands | None = None,
    split: tiles.SplitK = tiles.NO_SPLIT,
    upcoming: cuda_gemm.Upcoming | None = None,
    waits: Waits = Waits.BEFORE_READS,
    **epilogue: Any,
) -> None:
    """With `ADDS`, the result is added to `out`. `bias` may be for only the first columns.

    The last `GATE` columns of `out` get no RoPE.
    """
    (n, k), gpu, biased = weight.shape, gpu_info(x.device), 0 if bias is None else len(bias)
    epilogue = _PLAIN | {"BIASED": biased, "OUT": out.shape[1]} | epilogue
    values, scales = (weight.panels, weight.scales) if isinstance(weight, PackedMatrix) else (weight, None)
    if gpu.runs_cuda and cuda_gemm.supports(x, n, out, epilogue):
        extras = scales, gains, bias, *(qkv or (None,) * len(QkvOperands._fields))
        x = x[: state.bucket.rows]
        cuda_gemm.run(
            x,
            weight,
            (count, out, state.branch.stride(0), *extras),
            split,
            gpu,
            epilogue | {"GAINS": int(gains is not None)},
            upcoming,
            waits,
        )
        return
    choose = tiles.for_gemm if scales is None else tiles.for_packed_gemm
    tile = choose(state.bucket.rows, n, k, x.element_size(), gpu, split)
    operands = [x, values]
    if tile.tma:
        operands = [
            TensorDescriptor.from_tensor(x[: state.bucket.rows], [tile.m, tile.k]),
            TensorDescriptor.from_tensor(values, [tile.n, tile.k]),
        ]
    programs = triton.cdiv(state.bucket.rows, tile.m) * triton.cdiv(n, tile.n) * split.parallel
    launch(
        _gemm_kernel,
        (min(programs, gpu.multiprocessors) if tile.persistent else programs,),
        *operands,
        values,
        scales,
        gains,
        bias,
        out,
        count,
        qkv,
        state.branch.stride(0),
        N=n,
        K=k,
        FORMAT=packed_constants(weight),
        SPAN=split.span(k),
        PARALLEL=split.parallel,
        SERIAL=split.serial,
        **epilogue,
        BM=tile.m,
        BN=tile.n,
        BK=tile.k,
        TMA=tile.tma,
        FLATTEN=tile.persistent,
        PREFETCH=tile.prefetch,
        PDL=gpu.hopper,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


def linear(
    state: DeviceState, x: Tensor, weight: Matrix, out: Tensor, count: Tensor, gains: Tensor | None = None
) -> None:
    _gemm(state, x, weight, out, count, gains=gains)


def linears(state: DeviceState, products: Sequence[tuple[Tensor, Matrix, Tensor]]) -> None:
    for index, product in enumerate(products):
        _gemm(state, *product, state.counts.computed, waits=Waits.BEFORE_EXIT if index else Waits.BEFORE_NEXT_STARTS)


def swiglu(state: DeviceState, weight: Matrix, bias: Tensor | None = None, gains: Tensor | None = None) -> None:
    _gemm(state, state.normed, weight, state.inner, state.counts.computed, gains=gains, bias=bias, SWIGLU=True)


def project_branch(state: DeviceState, x: Tensor, weight: Matrix, following: Matrix | None = None) -> None:
    # The output stays in float32. For prompts, bfloat16 saves only about 1% of a layer, and changes the bits.
    split = tiles.for_branch(state.bucket.rows, weight.shape[0], gpu_info(x.device))
    upcoming = None if following is None else cuda_gemm.Upcoming.weights(following)
    out, adds = (state.branch[0], 0) if len(partials(state)) else (state.residual, 1)
    _gemm(state, x, weight, out, state.counts.computed, split=split, upcoming=upcoming, ADDS=adds)


def _after_qkv(state: DeviceState, projection: QkvWeights, layer: int) -> cuda_gemm.Upcoming | None:
    """The list of upcoming records does not name pages, so a model with a sliding window prefetches weights."""
    if not state.sliding_window:
        return cuda_gemm.Upcoming.records(state, layer)
    return None if projection.following is None else cuda_gemm.Upcoming.weights(projection.following)


def project_qkv(state: DeviceState, projection: QkvWeights, layer: int) -> None:
    (weight, bias, head_norms, *_), kv = projection, state.layer_kv(layer)
    # In int8 another kernel finds the scales, because a tile seldom holds a whole head.
    new = NewKV(kv.row_pages, kv.pool.flatten(1)) if kv.scales is None else NewKV(state.row_index, state.new_kv)
    _gemm(
        state,
        state.normed,
        weight,
        state.query,
        state.counts.computed,
        bias=bias,
        qkv=QkvOperands(state.cos_sin, *new),
        upcoming=_after_qkv(state, projection, layer),
        HEAD=state.pool.shape[-1] if head_norms is None else 0,  # 0 leaves RoPE to `norm_heads`
        RECORD=new.records.stride(0),
        GATE=state.query.shape[1] - state.attended.shape[1],
    )
    if head_norms is not None:
        norm_heads(state, new, projection)
    if kv.scales is not None:
        quantize_kv(state, kv)
