"""Launches gemm.cu, with tile shapes chosen from timings on an H100. The tile shape changes no result."""

from collections.abc import Mapping, Sequence
from functools import cache
from itertools import product
from typing import NamedTuple, Self

import torch
from torch import Tensor
from triton import cdiv

from loopserve.ops.cuda import build
from loopserve.ops.cuda.launch import ATOM, FEW_ROWS, FULL_SMEM, HALF_SMEM, Kernel, launch
from loopserve.ops.tiles import GpuInfo, SplitK

_BARRIER_BYTES = 1024
_MAX_STAGES = 24
_EARLY_BYTES = 28 * 1024  # of weights in flight for each block, until the ring is full
_WEIGHT_PIECE = 8192
# The bytes that each block prefetches into L2 for a later kernel. About a quarter of the listed records are gaps.
# Prefetching more than about 8 MB after a GEMM is no faster, and can be slower.
_L2_WEIGHTS, _L2_KV = 48 * 1024, 80 * 1024


class Upcoming(NamedTuple):
    """What a GEMM prefetches into L2 after its last read: the rows of `pieces` at `indices`, or else the first ones.

    The QKV GEMM prefetches some of attention's KV, and a branch's last GEMM some of the next branch's weights.
    """

    pieces: Tensor
    indices: Tensor | None = None

    @classmethod
    def weights(cls, matrix: Tensor) -> Self:
        size = _WEIGHT_PIECE // matrix.element_size()
        return cls(matrix.view(-1)[: matrix.numel() // size * size].view(-1, size))

    def constants(self, blocks: int) -> dict[str, int]:
        size, stride = (count * self.pieces.element_size() for count in (self.pieces.shape[1], self.pieces.stride(0)))
        room, listed = (_L2_WEIGHTS, len(self.pieces)) if self.indices is None else (_L2_KV, len(self.indices))
        return {"PREFETCHES": min(32, room // size, listed // blocks), "PIECE_BYTES": size, "PIECE_STRIDE": stride}

    def operands(self) -> tuple[Tensor | int, ...]:
        return self.pieces, 0 if self.indices is None else self.indices, len(self.pieces)


class CudaTile(NamedTuple):
    groups: int
    """Warpgroups, each of which multiplies 64 rows."""
    columns: int
    cluster: int

    def x_rows(self, rows: int) -> int:
        return min(64 * self.groups, rows + -rows % (8 * self.cluster))


def _tile(rows: int, n: int, split: SplitK, gpu: GpuInfo) -> CudaTile:
    def microseconds(tile: CudaTile) -> float:
        """The estimated time for 2,048 columns of K. A wave of blocks is bound by L2 traffic or by the tensor cores."""
        count = cdiv(rows, 64 * tile.groups) * split.parallel * cdiv(n, tile.columns * tile.cluster)
        traffic, work = tile.x_rows(rows) / tile.cluster + tile.columns, tile.groups * tile.columns
        waves: int = cdiv(count, gpu.multiprocessors // tile.cluster)
        return waves * max(traffic / 15, work / 25 + 4) * (1.05 if tile.cluster > 1 else 1)

    def widest(groups: int) -> int:
        """The most columns that fit the registers. Serial split-K needs two accumulators."""
        if split.serial > 1:
            return 88 if groups == 3 else 176
        return 128 if groups == 3 or rows <= 128 else 256

    # Sharing x within a cluster is 3 to 10% slower up to 128 rows. For prompts, other tiles gain 1% at best.
    heights = [cdiv(rows, 64)] if rows <= 192 and split.serial == 1 else [1, 2, 3]
    shapes = product(heights, range(8, 257, 8), (1, 2) if rows > 512 else (1,))
    return min((CudaTile(*shape) for shape in shapes if shape[1] <= widest(shape[0])), key=microseconds)


def _pipeline(rows: int, tile: CudaTile, shared: int) -> dict[str, int]:
    """Few rows wait on memory, so the weights get most stages. With many rows, the WGMMAs of two steps overlap."""
    x_atom, w_atom, room = 2 * ATOM * tile.x_rows(rows), 2 * ATOM * tile.columns, shared - _BARRIER_BYTES
    if rows > 128:
        stages = min(8, room // (x_atom + w_atom))
        return {"ATOMS": 1, "X_STAGES": stages, "W_STAGES": stages, "PACE": stages, "OVERLAP": 1}
    cramped = shared == HALF_SMEM and rows > 32 and tile.columns >= 64  # small steps then keep more weights in flight
    x_atoms = 8 if shared == FULL_SMEM else 5 if cramped else 6 if rows > 8 else 12
    w_atoms = (room - x_atoms * x_atom) // w_atom
    atoms = 1 if cramped or w_atoms < 4 else 2
    depths = {"X_STAGES": x_atoms // atoms, "W_STAGES": min(w_atoms // atoms, _MAX_STAGES), "ATOMS": atoms}
    return depths | {"PACE": max(1, round(_EARLY_BYTES / (atoms * w_atom))), "OVERLAP": int(cramped)}


def _wgmma(columns: int) -> str:
    """The inline PTX is generated, because it must name every register of the accumulator."""
    count = columns // 2
    sums = ", ".join(f"%{index}" for index in range(count))
    outputs = ", ".join(f'"+f"(sums[{index}])' for index in range(count))
    return (
        f'asm volatile("{{ .reg .pred adds; setp.ne.b32 adds, %{count + 2}, 0; '
        f'wgmma.mma_async.sync.aligned.m64n{columns}k16.f32." FLOAT "." FLOAT '
        f'" {{{sums}}}, %{count}, %{count + 1}, adds, 1, 1, 0, 0; }}" : {outputs} : "l"(a), "l"(b), "r"(int(keeps)))'
    )


@cache
def _kernel(
    rows: int, n: int, k: int, dtype: torch.dtype, split: SplitK, gpu: GpuInfo, **epilogue: int
) -> tuple[Kernel, CudaTile]:
    tile, shared = _tile(rows, n, split, gpu), HALF_SMEM if rows <= FEW_ROWS else FULL_SMEM
    pipeline, sums = _pipeline(rows, tile, shared), tile.columns // 2 * min(split.serial, 2)
    threads = 384 if tile.groups == 2 and sums > 100 else 128 * tile.groups + 64
    step = ATOM * pipeline["ATOMS"]
    constants: build.Constants = {
        "FLOAT": build.FLOATS[dtype],
        "MULTIPLY(sums, a, b, keeps)": _wgmma(tile.columns),
        "EPILOGUE": "SWIGLU" if epilogue.pop("SWIGLU") else "QKV" if epilogue["RECORD"] else "PLAIN",
        "N": n,
        "SPAN": cdiv(split.span(k), step) * step,
        "PARALLEL": split.parallel,
        "SERIAL": split.serial,
        "THREADS": threads,
        "BLOCKS": 1 if shared == FULL_SMEM else 3,  # bounds the registers, so that a norm fits beside two GEMMs
        "GROUPS": tile.groups,
        "BN": tile.columns,
        "X_ROWS": tile.x_rows(rows),
        "CLUSTER": tile.cluster,
        "READ_ONCE": int(rows <= 64 * tile.groups),
        **pipeline,
        **epilogue,
    }
    blocks = gpu.multiprocessors // tile.cluster * tile.cluster
    return Kernel("gemm", build.source("gemm", constants), blocks, threads, shared, tile.cluster), tile


def supports(weight: Tensor, out: Tensor, epilogue: Mapping[str, int]) -> bool:
    """Rows are read, and 16-bit results are written, in whole slices of eight columns."""
    n, k = weight.shape
    sliced = n % 8 == 0 and (epilogue["SWIGLU"] or epilogue["OUT"] % 8 == 0)
    return weight.dtype in build.FLOATS and k % 8 == 0 and bool(out.dtype == torch.float32 or sliced)


def run(
    x: Tensor,
    weight: Tensor,
    operands: Sequence[Tensor | int],
    split: SplitK,
    gpu: GpuInfo,
    epilogue: Mapping[str, int],
    upcoming: Upcoming | None,
) -> None:
    upcoming = upcoming or Upcoming(weight[:0])
    prefetch = upcoming.constants(gpu.multiprocessors)
    kernel, tile = _kernel(len(x), *weight.shape, weight.dtype, split, gpu, **epilogue, **prefetch)
    tiled = (x, tile.x_rows(len(x)) // tile.cluster), (weight, tile.columns)
    launch(kernel, [*operands, *upcoming.operands()], tiled)
