"""The GEMM of experts, which multiplies each tile of sorted rows by its own expert's matrix.

`state.routing` has the work list, which a PDL kernel writes. Each output is summed over K in order, so a row's bits
depend neither on the other rows of its tile nor on the tile's shape.

The Triton kernel is for what the CUDA GEMM does not take.
"""

import triton
import triton.language as tl
from torch import Tensor

from loopserve.ops import Matrix, SoftCaps
from loopserve.ops.cuda import gemm as cuda_gemm
from loopserve.ops.packed import PackedMatrix
from loopserve.ops.state import DeviceState, Routing
from loopserve.ops.tiles import Tile
from loopserve.ops.triton.launch import Pointer, Value, gpu_info, launch, let_next_start, wait_for_previous
from loopserve.ops.triton.packed import PANEL, load_packed, packed_constants
from loopserve.ops.triton.soft_caps import soft_cap

_TIMES_MEAN = 2  # an expert's rows. Taller tiles load fewer experts twice, but at 32 rows are 1 to 4% slower.


def tile_height(state: DeviceState) -> int:
    """The most sorted rows in a tile of the work list."""
    mean = triton.cdiv(state.bucket.rows * state.experts.scores.shape[1], len(state.experts.counts))
    return int(max(8, triton.next_power_of_2(min(_TIMES_MEAN * mean, state.bucket.rows, 64))))


def most_tiles(state: DeviceState) -> int:
    """The longest work list of this bucket."""
    sorted_rows = state.bucket.rows * state.experts.scores.shape[1]
    experts = min(sorted_rows, len(state.experts.counts))
    return experts + (sorted_rows - experts) // tile_height(state)


def _tile(state: DeviceState, weight: Matrix) -> Tile:
    height, is_short = tile_height(state), most_tiles(state) <= 16
    if state.normed.element_size() == 4:  # float32 runs without tensor cores
        return Tile(max(height, 16), 64, 32, 3, 4)
    rows = max(height, 64 if isinstance(weight, PackedMatrix) else 16)  # see `tiles.for_packed_gemm`
    if height == 64:
        return Tile(rows, 128, 64, 3, 4)
    if is_short and isinstance(weight, Tensor):
        return Tile(rows, 32, 256, 4, 4)
    return Tile(rows, 32 if is_short else 64, 128, 4 if rows == 16 else 3, 4)


@triton.jit
def _swiglu(gate: Value, up: Value, GATE_CAP: tl.constexpr, UP_CAP: tl.constexpr) -> Value:
    linear = gate * up if GATE_CAP is None else soft_cap(gate, GATE_CAP) * soft_cap(up, UP_CAP)
    return linear * tl.sigmoid(gate)


@triton.jit
def _sums(
    x: Pointer,
    is_row: Value,
    weight: Pointer,
    base: Value,
    first: Value,
    N: tl.constexpr,
    K: tl.constexpr,
    PITCH: tl.constexpr,
    FORMAT: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> tuple[Value, Value]:
    """The sums of the even and of the odd outputs are each [row, pair of outputs]."""
    n = first + tl.arange(0, BN)[None, :]
    is_column, acc = (n < N) | (N % BN == 0), tl.zeros((x.shape[0], BN), tl.float32)
    matrix = weight + (base if FORMAT is None else base // PANEL).to(tl.int64) * PITCH
    for step in range(0, K, BK):
        k = step + tl.arange(0, BK)
        whole = (k < K) | (K % BK == 0)
        a = tl.load(x[:, None] + k[None, :], is_row[:, None] & whole[None, :], 0.0)
        if FORMAT is None:
            b = tl.load(matrix + n * K + k[:, None], is_column & whole[:, None], 0.0)
        else:
            b = load_packed(matrix, base % PANEL + n, k[:, None], is_column & whole[:, None], a.dtype, K, FORMAT)
        acc = tl.dot(a, b, acc, input_precision="ieee")
    even, odd = tl.split(tl.reshape(acc, (x.shape[0], BN // 2, 2)))
    return even, odd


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
    """The first GEMM lets the second start only once the work list is there. So that one reads it before its wait."""
    if SWIGLU:
        wait_for_previous(PDL)
    let_next_start(PDL)
    COLUMNS: tl.constexpr = (N + BN - 1) // BN
    tile, first = tl.program_id(0) // COLUMNS, tl.program_id(0) % COLUMNS * BN
    tiles, base = tl.load(work.tiles), tl.load(work.tile_expert + tile) * N  # the expert's first output
    start, rows = tl.load(work.tile_start + tile), tl.load(work.tile_rows + tile)
    if not SWIGLU:
        wait_for_previous(PDL)
    if tile < tiles:
        m, is_row = start + tl.arange(0, BM), tl.arange(0, BM) < rows
        inputs = x + (m if sources is None else tl.load(sources + m, is_row, 0)) * K
        even, odd = _sums(inputs, is_row, weight, base, first, N, K, PITCH, FORMAT, BN, BK)
        pair, m = first // 2 + tl.arange(0, BN // 2)[None, :], m[:, None].to(tl.int64)
        if scales is not None:  # as an fma, so that no tile shape fuses it with what follows
            even = tl.fma(even, tl.load(scales + base + 2 * pair, 2 * pair < N, 0.0), 0.0)
            odd = tl.fma(odd, tl.load(scales + base + 2 * pair + 1, 2 * pair + 1 < N, 0.0), 0.0)
        if SWIGLU:
            tl.store(out + m * (N // 2) + pair, _swiglu(even, odd, GATE_CAP, UP_CAP), is_row[:, None] & (pair < N // 2))
        else:
            n = first + tl.arange(0, BN)[None, :]
            tl.store(out + m * N + n, tl.interleave(even, odd), is_row[:, None] & (n < N))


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
    if gpu.runs_cuda and cuda_gemm.supports_groups(x, outputs):
        groups = cuda_gemm.Groups(state.routing, sources, outputs, tile_height(state), most_tiles(state))
        cuda_gemm.run_grouped(x, weight, out, groups, gpu, swiglu, caps)
        return
    values, scales = (weight.panels, weight.scales) if isinstance(weight, PackedMatrix) else (weight, None)
    tile, (gate_cap, up_cap) = _tile(state, weight), caps or (None, None)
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
