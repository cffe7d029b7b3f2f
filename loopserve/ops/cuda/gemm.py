"""Launches gemm.cuh, with tile shapes chosen from timings on an H100. The tile shape changes no result."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import product
from math import ceil, hypot
from typing import NamedTuple, Self

import torch
from torch import Tensor

from loopserve.ops import Matrix
from loopserve.ops.cuda import build
from loopserve.ops.cuda.launch import ATOM, FEW_ROWS, FULL_SMEM, HALF_SMEM, Kernel, Tiled, launch
from loopserve.ops.limits import PANEL
from loopserve.ops.packed import PackedMatrix
from loopserve.ops.state import DeviceState
from loopserve.ops.tiles import GpuInfo, SplitK

_BARRIER_BYTES = 1024
_MAX_STAGES = 24
_EARLY_BYTES = 28 * 1024  # of weights in flight for each block, until the ring is full
_WEIGHT_PIECE = 8192
# The bytes that each block prefetches into L2 for a later kernel. About a quarter of the listed records are gaps.
# Prefetching more than about 8 MB after a GEMM is no faster, and can be slower.
_L2_WEIGHTS, _L2_KV = 48 * 1024, 80 * 1024
_L2_NARROW_WEIGHTS = 24 * 1024  # for fewer than 2,048 inputs, where the next GEMM's own early loads are most of it


def cdiv(a: int, b: int) -> int:
    """Triton's function of this name is slow enough to delay the start."""
    return -(-a // b)


def _stored(matrix: Matrix) -> Tensor:
    return matrix.panels if isinstance(matrix, PackedMatrix) else matrix


class Upcoming(NamedTuple):
    """What a GEMM prefetches into L2 after its last read: the rows of `pieces` at `indices`, or else the first ones.

    The QKV GEMM prefetches some of attention's KV, and a branch's last GEMM some of the next branch's weights.
    """

    pieces: Tensor
    room: int
    """The bytes that each block prefetches."""
    indices: Tensor | None = None

    @classmethod
    def weights(cls, matrix: Matrix) -> Self:
        room = _L2_WEIGHTS if matrix.shape[1] >= 2048 else _L2_NARROW_WEIGHTS
        data = _stored(matrix).view(-1).view(torch.uint8)
        return cls(data[: len(data) // _WEIGHT_PIECE * _WEIGHT_PIECE].view(-1, _WEIGHT_PIECE), room)

    @classmethod
    def records(cls, state: DeviceState, layer: int) -> Self:
        layer_kv = state.pool[:, layer]
        return cls(
            layer_kv.as_strided((len(layer_kv), state.pool.stride(1)), (layer_kv.stride(0), 1)),
            _L2_KV,
            state.parts.upcoming,
        )

    def constants(self, blocks: int) -> dict[str, int]:
        size, stride = (count * self.pieces.element_size() for count in (self.pieces.shape[1], self.pieces.stride(0)))
        listed = len(self.pieces if self.indices is None else self.indices)
        return {"PREFETCHES": min(32, self.room // size, listed // blocks), "PIECE_BYTES": size, "PIECE_STRIDE": stride}

    def operands(self) -> tuple[Tensor | int, ...]:
        return self.pieces, 0 if self.indices is None else self.indices, len(self.pieces)


class CudaTile(NamedTuple):
    rows: int
    columns: int
    groups: int
    """Warpgroups, each of which multiplies 64 rows, or with int8 weights 64 columns."""
    x_sharers: int = 1
    """The blocks of a cluster that load a tile of x together, as `w_sharers` do a tile of the weights."""
    w_sharers: int = 1

    @property
    def cluster(self) -> int:
        return self.x_sharers * self.w_sharers

    def x_rows(self, rows: int) -> int:
        return min(self.rows, rows + -rows % (8 * self.x_sharers))


def _shapes(rows: int, split: SplitK) -> Iterator[CudaTile]:
    # Clusters are slower up to 512 rows. Warpgroups that take turns, to hide their epilogues, are no faster.
    clusters = [(1, 1), (2, 1), (1, 2)] if rows > 512 else [(1, 1)]
    for groups, (x_sharers, w_sharers) in product(
        [cdiv(rows, 64)] if rows <= 192 and split.serial == 1 else [1, 2, 3], clusters
    ):
        widest = 128 if rows <= 128 else 256 if groups == 2 else 192  # that fits the registers
        for columns in range(8 * w_sharers, widest + 1, 8 * w_sharers):
            yield CudaTile(64 * groups, columns, groups, x_sharers, w_sharers)


def _int8_shapes(rows: int, split: SplitK) -> Iterator[CudaTile]:
    heights = [rows + -rows % 8] if rows <= 128 else range(64, 161 if split.serial > 1 else 257, 8)
    for height, columns in product(heights, range(PANEL, 129, PANEL)):
        yield CudaTile(height, columns, cdiv(columns, 64))


def _tile(rows: int, n: int, int8: bool, split: SplitK, gpu: GpuInfo) -> CudaTile:
    def microseconds(tile: CudaTile) -> float:
        """The estimated time for 2,048 columns of K, from the traffic in L2 and the work of the tensor cores."""
        clusters = cdiv(rows, tile.rows * tile.w_sharers) * cdiv(n, tile.columns * tile.x_sharers) * split.parallel
        waves: float = clusters / (gpu.multiprocessors // tile.cluster)
        traffic = tile.x_rows(rows) / tile.x_sharers + tile.columns / (2 if int8 else tile.w_sharers)
        if int8 or rows <= 128:
            return ceil(waves) * max(traffic / 15, tile.groups * (tile.rows if int8 else tile.columns) / 25 + 4)
        # These reach the card's power limit, so idle multiprocessors make the others faster. One warpgroup alone
        # leaves gaps between its WGMMAs.
        work = max(tile.groups, 1.5) * tile.columns
        return (waves + ceil(waves)) / 2 * (hypot(traffic / 35, work / 20) + 1 + 0.1 * tile.cluster)

    return min((_int8_shapes if int8 else _shapes)(rows, split), key=microseconds)


def _registers(tile: CudaTile, int8: bool, split: SplitK) -> tuple[int, int]:
    """The registers that a consumer takes, or 0 if it has enough, and how many sums must go to shared memory."""
    needed = (tile.rows if int8 else tile.columns) // 2 * min(split.serial, 2) + (32 if int8 else 0)  # widened weights
    if tile.groups == 2 and needed > (100 if int8 else 64):
        taken, others = (240 if needed > 200 and not int8 else 232), 16
    elif tile.groups == 3 and needed > 64:
        taken, others = 160, 20
    else:
        return 0, 0
    return taken, max(0, needed + others - taken)


def _pipeline(rows: int, tile: CudaTile, int8: bool, shared: int) -> dict[str, int]:
    """Few rows wait on memory, so the weights get most stages. With many rows, the WGMMAs of two steps overlap."""
    x_atom, w_atom = 2 * ATOM * tile.x_rows(rows), (1 if int8 else 2) * ATOM * tile.columns
    room = shared - _BARRIER_BYTES
    if rows > 128:
        stages = min(8, room // (x_atom + w_atom))
        return {"ATOMS": 1, "X_STAGES": stages, "W_STAGES": stages, "PACE": stages, "OVERLAP": 1}
    cramped = shared == HALF_SMEM and rows > 32 and tile.columns >= 64  # small steps then keep more weights in flight
    x_atoms = 8 if shared == FULL_SMEM else 5 if cramped else 6 if rows > 8 else 12
    w_atoms = (room - x_atoms * x_atom) // w_atom
    atoms = 1 if cramped or w_atoms < 4 else 2
    depths = {"X_STAGES": x_atoms // atoms, "W_STAGES": min(w_atoms // atoms, _MAX_STAGES), "ATOMS": atoms}
    pace = max(1, round(_EARLY_BYTES / (atoms * w_atom)))
    return depths | {"PACE": min(pace, 2) if int8 and rows <= 16 else pace, "OVERLAP": int(cramped)}


@cache
def _kernel(
    rows: int, n: int, k: int, dtype: torch.dtype, int8: bool, split: SplitK, gpu: GpuInfo, **epilogue: int
) -> tuple[Kernel, CudaTile]:
    tile, shared = _tile(rows, n, int8, split, gpu), HALF_SMEM if rows <= FEW_ROWS else FULL_SMEM
    (registers, stashed), width = _registers(tile, int8, split), tile.rows if int8 else tile.columns
    pipeline = _pipeline(rows, tile, int8, shared - 4 * stashed * 128 * tile.groups)
    threads = 128 * tile.groups + (128 if registers else 64)  # only a whole warpgroup can give up registers
    step = ATOM * (2 if int8 else pipeline["ATOMS"])
    constants: build.Constants = {
        "FLOAT": build.FLOATS[dtype],
        "INT8": int(int8),
        "MULTIPLY(sums, a, b, keeps)": build.wgmma(width, from_registers=int8),
        "EPILOGUE": "SWIGLU" if epilogue.pop("SWIGLU") else "QKV" if epilogue["RECORD"] else "PLAIN",
        "N": n,
        "SPAN": cdiv(split.span(k), step) * step,
        "PARALLEL": split.parallel,
        "SERIAL": split.serial,
        "THREADS": threads,
        # This bounds the registers, so that a norm fits beside two GEMMs.
        "BLOCKS": 1 if shared == FULL_SMEM else 3 if tile.groups == 1 else 2,
        "REGISTERS": registers,
        "STASHED": stashed,
        "GROUPS": tile.groups,
        "BM": tile.rows,
        "BN": tile.columns,
        "X_ROWS": tile.x_rows(rows),
        "X_SHARERS": tile.x_sharers,
        "W_SHARERS": tile.w_sharers,
        "READ_ONCE": int(rows <= tile.rows),
        **pipeline,
        **epilogue,
    }
    source = build.source(constants, "gemm.cuh", "gemm_int8.cu" if int8 else "gemm.cu")
    blocks = gpu.multiprocessors // tile.cluster * tile.cluster
    return Kernel("gemm", source, blocks, threads, shared, tile.cluster), tile


def supports(x: Tensor, n: int, out: Tensor, epilogue: Mapping[str, int]) -> bool:
    """Rows are read, and 16-bit results are written, in whole slices of eight columns."""
    sliced = n % 8 == 0 and (epilogue["SWIGLU"] or epilogue["OUT"] % 8 == epilogue["HEAD"] % 8 == 0)
    return x.dtype in build.FLOATS and x.shape[1] % 8 == 0 and bool(out.dtype == torch.float32 or sliced)


def run(
    x: Tensor,
    weight: Matrix,
    operands: Sequence[Tensor | int | None],
    split: SplitK,
    gpu: GpuInfo,
    epilogue: Mapping[str, int],
    upcoming: Upcoming | None,
) -> None:
    upcoming, (n, k), int8 = upcoming or Upcoming(x[:0], 0), weight.shape, isinstance(weight, PackedMatrix)
    prefetch = upcoming.constants(gpu.multiprocessors)
    kernel, tile = _kernel(len(x), n, k, x.dtype, int8, split, gpu, **epilogue, **prefetch)
    weights = Tiled(_stored(weight), tile.columns // (PANEL if int8 else tile.w_sharers))
    launch(kernel, [*operands, *upcoming.operands()], (Tiled(x, tile.x_rows(len(x)) // tile.x_sharers), weights))
