"""The GEMM of experts, which multiplies each tile of sorted rows by its own expert's matrix.

`state.routing` has the work list, which a PDL kernel writes. Each output is summed over K in order, so a row's bits
depend neither on the other rows of its tile nor on the tile's shape.
"""

import triton
import triton.language as tl
from torch import Tensor

from loopserve.ops import Matrix, SoftCaps, limits
from loopserve.ops.packed import PackedMatrix
from loopserve.ops.state import DeviceState, Routing
from loopserve.ops.tiles import GpuInfo, Tile
from loopserve.ops.triton.launch import Pointer, Value, gpu_info, launch, let_next_start, wait_for_previous
from loopserve.ops.triton.packed import ATOM, PANEL, load_packed, packed_constants
from loopserve.ops.triton.widening import add_atom, selectors, widening


def tile_height(state: DeviceState) -> int:
    """The most sorted rows in a tile of the work list. It is twice an expert's mean, so that few are read twice."""
    mean = triton.cdiv(state.bucket.rows * state.experts.scores.shape[1], len(state.experts.counts))
    return int(min(max(8, triton.next_power_of_2(2 * mean)), 128 if state.normed.element_size() == 2 else 64))


def most_tiles(state: DeviceState) -> int:
    """The longest work list of this bucket."""
    sorted_rows = state.bucket.rows * state.experts.scores.shape[1]
    experts = min(sorted_rows, len(state.experts.counts))
    return experts + (sorted_rows - experts) // tile_height(state)


def _tile(state: DeviceState, weight: Matrix, in_pairs: bool, gpu: GpuInfo) -> Tile:
    height, is_short = tile_height(state), most_tiles(state) <= 16
    if in_pairs:  # a warp takes 32 outputs, and a step must have whole atoms
        if height == 128:
            return Tile(height, 256, limits.ATOM, 4 if gpu.shared_bytes > 128 * 1024 else 3, 8)
        step = limits.ATOM * (2 if height <= 16 and weight.shape[1] % (2 * limits.ATOM) == 0 else 1)
        return Tile(height, 64 if is_short else 128, step, 4 if gpu.hopper else 3, 2 if is_short else 4)
    if state.normed.element_size() == 4:  # float32 runs without tensor cores
        return Tile(max(height, 16), 64, 32, 3, 4)
    rows = max(height, 64 if isinstance(weight, PackedMatrix) else 16)  # see `tiles.for_packed_gemm`
    if height >= 64:
        return Tile(rows, 128, 64, 3, 8 if height == 128 else 4)
    if is_short and isinstance(weight, Tensor):
        return Tile(rows, 32, 256, 4, 4)
    return Tile(rows, 32 if is_short else 64, 128, 4 if rows == 16 else 3, 4)


@triton.jit
def soft_cap(x: Value, CAP: tl.constexpr) -> Value:
    """`CAP * tanh(x / CAP)`. Near zero it is a series, since the other form would lose digits there."""
    t = x * (1.0 / CAP)
    series = tl.fma(tl.fma(t * t, 2.0 / 15, -1.0 / 3), t * t, 1.0)
    return tl.where(tl.abs(t) < 0.125, x * series, tl.fma(tl.sigmoid(2 * t), 2.0 * CAP, -1.0 * CAP))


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
    """For any format. The sums of the even and of the odd outputs are each [row, pair of outputs]."""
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
def _sums_in_pairs(
    x: Pointer,
    is_row: Value,
    weight: Pointer,
    base: Value,
    first: Value,
    N: tl.constexpr,
    K: tl.constexpr,
    PITCH: tl.constexpr,
    SCALES: tl.constexpr,
    CODES: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> tuple[Value, Value]:
    """As `_sums`, for a matrix that is widened in pairs. A tile that passes the last panel reads that one again."""
    ATOMS: tl.constexpr = (K + ATOM - 1) // ATOM
    panel = first // PANEL + tl.arange(0, BN // PANEL)
    panel = panel if N % BN == 0 else tl.minimum(panel, N // PANEL - 1)
    panels = weight + (base // PANEL).to(tl.int64) * PITCH + panel * PITCH
    groups, sides = selectors(weight, CODES)
    even, odd = tl.zeros((BN // 2, x.shape[0]), tl.float32), tl.zeros((BN // 2, x.shape[0]), tl.float32)
    for step in range(0, ATOMS, BK // ATOM):
        for index in tl.static_range(BK // ATOM):
            atom = step + index
            k = atom * ATOM + tl.arange(0, ATOM)[:, None]
            inputs = tl.load(x[None, :] + k, is_row[None, :] & ((k < K) | (ATOMS * ATOM == K)), 0.0)
            even, odd = add_atom(even, odd, panels + atom * (PITCH // ATOMS), inputs, groups, sides, SCALES, CODES)
    return even.T, odd.T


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
    SCALES: tl.constexpr,
    CODES: tl.constexpr,
    FACTOR: tl.constexpr,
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
        if CODES is None:
            even, odd = _sums(inputs, is_row, weight, base, first, N, K, PITCH, FORMAT, BN, BK)
        else:
            even, odd = _sums_in_pairs(inputs, is_row, weight, base, first, N, K, PITCH, SCALES, CODES, BN, BK)
        pair, m = first // 2 + tl.arange(0, BN // 2)[None, :], m[:, None].to(tl.int64)
        if scales is not None:  # as an fma, so that no tile shape fuses it with what follows
            even = tl.fma(even, tl.load(scales + base + 2 * pair, 2 * pair < N, 0.0) * FACTOR, 0.0)
            odd = tl.fma(odd, tl.load(scales + base + 2 * pair + 1, 2 * pair + 1 < N, 0.0) * FACTOR, 0.0)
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
    values, scales = (weight.panels, weight.scales) if isinstance(weight, PackedMatrix) else (weight, None)
    pairs = widening(weight) if outputs % limits.PANEL == 0 else None
    tile, (gate_cap, up_cap) = _tile(state, weight, pairs is not None, gpu), caps or (None, None)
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
        SCALES=pairs and pairs.scales,
        CODES=pairs and pairs.codes,
        FACTOR=pairs.remaining_factor if pairs else 1.0,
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
