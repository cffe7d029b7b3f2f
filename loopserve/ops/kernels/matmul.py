"""The matrix product, with SwiGLU or with RoPE and the KV write folded into its end.

Each output is summed over K in order, with no split, so every tile shape gives the same bits.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from loopserve.ops.kernels import tiles
from loopserve.ops.kernels.launch import Pointer, Value, card, launch, let_next_start, wait_for_previous
from loopserve.ops.state import Batch


class Cache(NamedTuple):
    """Where the QKV product finds its angles and leaves K and V."""

    turns: Tensor
    record: Tensor
    layer: Tensor  # pool[0, layer]


@triton.jit
def _store_qkv(
    acc: Value,
    out: Pointer,
    cache: Cache,
    m: Value,
    first: Value,
    rows: Value,
    N: tl.constexpr,
    OUT: tl.constexpr,
    HEAD: tl.constexpr,
    RECORD: tl.constexpr,
) -> None:
    BM: tl.constexpr = acc.shape[0]
    BN: tl.constexpr = acc.shape[1]
    inside = m[:, None] < rows
    pair = first // 2 + tl.arange(0, BN // 2)
    turn = cache.turns + m[:, None] * HEAD + (pair % (HEAD // 2))[None, :]
    rotated = inside & (pair < (N + OUT) // 4)[None, :]  # Q and K, not V
    cos, sin = tl.load(turn, rotated, 1.0), tl.load(turn + HEAD // 2, rotated, 0.0)
    record = tl.load(cache.record + m, m < rows, 0).to(tl.int64)[:, None]
    even, odd = tl.split(tl.reshape(acc, (BM, BN // 2, 2)))
    # Spelled as fma so that no tile shape fuses these products another way.
    both = tl.join(tl.fma(even, cos, -(odd * sin)), tl.fma(odd, cos, even * sin))
    value = tl.reshape(both, (BM, BN)).to(out.dtype.element_ty)
    n = first + tl.arange(0, BN)[None, :]
    target = tl.where(n < OUT, out + m[:, None] * OUT + n, cache.layer + record * RECORD + (n - OUT))
    tl.store(target, value, inside & (n < N))


@triton.jit
def _store(
    acc: Value,
    out: Pointer,
    cache: Cache,
    m: Value,
    first: Value,
    rows: Value,
    N: tl.constexpr,
    OUT: tl.constexpr,
    SWIGLU: tl.constexpr,
    HEAD: tl.constexpr,
    RECORD: tl.constexpr,
) -> None:
    BM: tl.constexpr = acc.shape[0]
    BN: tl.constexpr = acc.shape[1]
    inside = m[:, None] < rows
    if BM * BN > 8192:  # by halves, to stay within the registers
        left, right = tl.split(tl.permute(tl.reshape(acc, (BM, 2, BN // 2)), (0, 2, 1)))
        _store(left, out, cache, m, first, rows, N, OUT, SWIGLU, HEAD, RECORD)
        _store(right, out, cache, m, first + BN // 2, rows, N, OUT, SWIGLU, HEAD, RECORD)
    elif cache is not None:
        _store_qkv(acc, out, cache, m, first, rows, N, OUT, HEAD, RECORD)
    elif SWIGLU:
        gate, up = tl.split(tl.reshape(acc, (BM, BN // 2, 2)))
        n = first // 2 + tl.arange(0, BN // 2)[None, :]
        tl.store(out + m[:, None] * OUT + n, gate * tl.sigmoid(gate) * up, inside & (n < OUT))
    else:
        n = first + tl.arange(0, BN)[None, :]
        tl.store(out + m[:, None].to(tl.int64) * OUT + n, acc, inside & (n < OUT))


@triton.jit
def _matmul(
    x: Pointer,
    weight: Pointer,
    out: Pointer,
    count: Pointer,
    cache: Cache,
    N: tl.constexpr,
    K: tl.constexpr,
    OUT: tl.constexpr,
    SWIGLU: tl.constexpr,
    HEAD: tl.constexpr,
    RECORD: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    TMA: tl.constexpr,
    FLATTEN: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    let_next_start(CHAINED)
    rows = tl.load(count)
    tiles_m = tl.cdiv(rows, BM)
    wait_for_previous(CHAINED)
    for tile in tl.range(tl.program_id(0), tiles_m * tl.cdiv(N, BN), tl.num_programs(0), flatten=FLATTEN):
        top, first = tile % tiles_m * BM, tile // tiles_m * BN
        acc = tl.zeros((BM, BN), tl.float32)
        for start in range(0, K, BK):
            if TMA:
                a, b = x.load([top, start]), weight.load([first, start]).T
            else:
                m, n = top + tl.arange(0, BM)[:, None], first + tl.arange(0, BN)[None, :]
                k = start + tl.arange(0, BK)
                whole = (k < K) | (K % BK == 0)
                a = tl.load(x + m * K + k[None, :], (m < rows) & whole[None, :], 0.0)
                b = tl.load(weight + n * K + k[:, None], ((n < N) | (N % BN == 0)) & whole[:, None], 0.0)
            acc = tl.dot(a, b, acc, input_precision="ieee")
        _store(acc, out, cache, top + tl.arange(0, BM), first, rows, N, OUT, SWIGLU, HEAD, RECORD)


def _product(
    batch: Batch,
    x: Tensor,
    weight: Tensor,
    out: Tensor,
    count: Tensor,
    *,
    swiglu: bool = False,
    cache: Cache | None = None,
) -> None:
    (n, k), gpu = weight.shape, card(x.device)
    tile = tiles.for_product(batch.bucket.rows, n, k, x.element_size(), gpu)
    operands = [x, weight]
    if tile.tma:
        operands = [
            TensorDescriptor.from_tensor(x, [tile.m, tile.k]),
            TensorDescriptor.from_tensor(weight, [tile.n, tile.k]),
        ]
    programs = triton.cdiv(batch.bucket.rows, tile.m) * triton.cdiv(n, tile.n)
    head, record = (0, 0) if cache is None else (batch.pool.shape[-1], batch.pool.stride(0))
    launch(
        _matmul,
        (min(programs, gpu.multiprocessors) if tile.persistent else programs,),
        *operands,
        out,
        count,
        cache,
        N=n,
        K=k,
        OUT=out.shape[1],
        SWIGLU=swiglu,
        HEAD=head,
        RECORD=record,
        BM=tile.m,
        BN=tile.n,
        BK=tile.k,
        TMA=tile.tma,
        FLATTEN=tile.persistent,
        CHAINED=gpu.hopper,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


def linear(batch: Batch, x: Tensor, weight: Tensor, out: Tensor, count: Tensor) -> None:
    _product(batch, x, weight, out, count)


def swiglu(batch: Batch, weight: Tensor) -> None:
    _product(batch, batch.normed, weight, batch.inner, batch.counts.computed, swiglu=True)


def project_qkv(batch: Batch, weight: Tensor, layer: int) -> None:
    cache = Cache(batch.turns, batch.rows.record, batch.pool[0, layer])
    _product(batch, batch.normed, weight, batch.query, batch.counts.computed, cache=cache)
