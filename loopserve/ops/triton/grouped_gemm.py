"""The GEMM of experts, which multiplies each tile of sorted rows by its own expert's matrix.

`state.routing` has the work list, which a PDL kernel writes. Each output is summed over K in order, so a row's bits
depend neither on the other rows of its tile nor on the tile's shape.
"""

import triton
import triton.language as tl
from torch import Tensor

from loopserve.ops import Matrix, SoftCaps
from loopserve.ops.packed import PackedMatrix
from loopserve.ops.state import DeviceState, Routing
from loopserve.ops.tiles import GpuInfo, Tile
from loopserve.ops.triton.launch import Pointer, Value, gpu_info, launch, let_next_start, wait_for_previous
from loopserve.ops.triton.packed import PANEL, load_packed, packed_constants


def tile_height(state: DeviceState) -> int:
    """The most sorted rows in a tile of the work list. It is twice an expert's mean, so that few are read twice."""
    mean = triton.cdiv(state.bucket.rows * state.experts.scores.shape[1], len(state.experts.counts))
    return int(min(max(16, triton.next_power_of_2(2 * mean)), 128 if state.normed.element_size() == 2 else 64))


def most_tiles(state: DeviceState) -> int:
    """The longest work list of this bucket."""
    sorted_rows = state.bucket.rows * state.experts.scores.shape[1]
    experts = min(sorted_rows, len(state.experts.counts))
    return experts + (sorted_rows - experts) // tile_height(state)


def _tile(state: DeviceState, is_packed: bool, gpu: GpuInfo) -> Tile:
    height = tile_height(state)
    if state.normed.element_size() == 4:  # float32 runs without tensor cores
        return Tile(height, 64, 32, 3, 4)
    if is_packed and gpu.hopper:  # see `tiles.for_packed_gemm`
        height = max(height, 64)
    if tile_height(state) >= 64:
        return Tile(height, 128, 64, 3, 8 if height == 128 else 4)
    return Tile(height, 32 if most_tiles(state) <= 16 else 64, 128, 4 if height == 16 else 3, 4)


@triton.jit
def soft_cap(x: Value, CAP: tl.constexpr) -> Value:
    """`CAP * tanh(x / CAP)`. Near zero it is a series, since the other form would lose digits there."""
    t = x * (1.0 / CAP)
    series = tl.fma(tl.fma(t * t, 2.0 / 15, -1.0 / 3), t * t, 1.0)
    return tl.where(tl.abs(t) < 0.125, x * series, tl.fma(tl.sigmoid(2 * t), 2.0 * CAP, -1.0 * CAP))


@triton.jit
def _grouped_gemm(
    x: Pointer,
    sources: Pointer,
    weight: Pointer,
    scales: Pointer,
    out: Pointer,
    work: Routing,
    N: tl.constexpr,
    K: tl.constexpr,
    PITCH: tl.constexpr,
    FORMAT: tl.constexpr,
    SWIGLU: tl.constexpr,
    GATE_CAP: tl.constexpr,
    UP_CAP: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    let_next_start(PDL)
    COLUMNS: tl.constexpr = (N + BN - 1) // BN
    tile, first = tl.program_id(0) // COLUMNS, tl.program_id(0) % COLUMNS * BN
    wait_for_previous(PDL)
    tiles, expert = tl.load(work.tiles), tl.load(work.tile_expert + tile)
    start, rows = tl.load(work.tile_start + tile), tl.load(work.tile_rows + tile)
    if tile < tiles:
        m, n = start + tl.arange(0, BM)[:, None], first + tl.arange(0, BN)[None, :]
        is_row, is_column = tl.arange(0, BM)[:, None] < rows, (n < N) | (N % BN == 0)
        source = m if sources is None else tl.load(sources + m, is_row, 0)
        base = expert * N  # the expert's first output. Offsets from the start of all experts may pass 32 bits.
        matrix = weight + (base if scales is None else base // PANEL).to(tl.int64) * PITCH
        acc = tl.zeros((BM, BN), tl.float32)
        for step in range(0, K, BK):
            k = step + tl.arange(0, BK)
            whole = (k < K) | (K % BK == 0)
            a = tl.load(x + source * K + k[None, :], is_row & whole[None, :], 0.0)
            if scales is None:
                b = tl.load(matrix + n * K + k[:, None], is_column & whole[:, None], 0.0)
            else:
                b = load_packed(matrix, base % PANEL + n, k[:, None], is_column & whole[:, None], a.dtype, K, FORMAT)
            acc = tl.dot(a, b, acc, input_precision="ieee")
        if scales is not None:  # as an fma, so that no tile shape fuses it with what follows
            acc = tl.fma(acc, tl.load(scales + base + n, is_column, 0.0), 0.0)
        if SWIGLU:
            gate, up = tl.split(tl.reshape(acc, (BM, BN // 2, 2)))
            linear = gate * up if GATE_CAP is None else soft_cap(gate, GATE_CAP) * soft_cap(up, UP_CAP)
            channel = first // 2 + tl.arange(0, BN // 2)[None, :]
            tl.store(out + m.to(tl.int64) * (N // 2) + channel, linear * tl.sigmoid(gate), is_row & (channel < N // 2))
        else:
            tl.store(out + m.to(tl.int64) * N + n, acc, is_row & is_column)


def grouped_gemm(
    state: DeviceState,
    x: Tensor,
    sources: Tensor | None,
    weight: Matrix,
    out: Tensor,
    *,
    swiglu: bool = False,
    caps: SoftCaps | None = None,
) -> None:
    """Fill `out` for each sorted row, from the row of `x` that `sources` names, or else from the same row."""
    outputs, gpu = weight.shape[0] // len(state.experts.counts), gpu_info(x.device)
    values, scales = (weight.panels, weight.scales) if isinstance(weight, PackedMatrix) else (weight, None)
    tile, (gate_cap, up_cap) = _tile(state, scales is not None, gpu), caps or (None, None)
    launch(
        _grouped_gemm,
        (most_tiles(state) * triton.cdiv(outputs, tile.n),),
        x,
        sources,
        values,
        scales,
        out,
        state.routing,
        N=outputs,
        K=weight.shape[1],
        PITCH=values.stride(0),
        FORMAT=packed_constants(weight),
        SWIGLU=swiglu,
        GATE_CAP=gate_cap,
        UP_CAP=up_cap,
        BM=tile.m,
        BN=tile.n,
        BK=tile.k,
        PDL=gpu.hopper,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
