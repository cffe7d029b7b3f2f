"""Launches the CUDA GEMM: Hopper's, or the portable one."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple, Self

import torch
from torch import Tensor

from loopserve.ops import Matrix, SoftCaps
from loopserve.ops.cuda import build, gemm_hopper, gemm_portable
from loopserve.ops.cuda.build import Waits
from loopserve.ops.cuda.gemm_plan import Plan, Problem
from loopserve.ops.cuda.launch import HALF_SMEM, OVER_HALF_SMEM, QUARTER_SMEM, Kernel, Tiled, launch
from loopserve.ops.limits import PANEL
from loopserve.ops.packed import PackedMatrix, stored_data
from loopserve.ops.state import DeviceState, Routing
from loopserve.ops.tiles import NO_SPLIT, GpuInfo, SplitK

_WEIGHT_PIECE = 8192
# The bytes that each block prefetches into L2 for a later kernel. About a quarter of the listed records are gaps.
# Prefetching more than about 8 MB after a GEMM is no faster, and can be slower.
_L2_WEIGHTS, _L2_KV = 48 * 1024, 80 * 1024
_L2_NARROW_WEIGHTS = 24 * 1024  # for fewer than 2,048 inputs, where the next GEMM's own early loads are most of it
_FEW_GROUPS = 16
_MOST_ROWS_BESIDE = 32  # of a GEMM that runs beside another in QUARTER_SMEM
_FEATURES = "ADDS", "HEAD", "RECORD", "GATE", "OUT", "BIASED", "GAINS", "GATE_CAP", "UP_CAP", "GATHERS"  # 0 is off


class _Pieces(NamedTuple):
    """What a kernel must know of `Upcoming` to be compiled."""

    size: int
    stride: int
    listed: int
    room: int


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
        data = stored_data(matrix).view(-1).view(torch.uint8)
        return cls(data[: len(data) // _WEIGHT_PIECE * _WEIGHT_PIECE].view(-1, _WEIGHT_PIECE), room)

    @classmethod
    def records(cls, state: DeviceState, layer: int) -> Self:
        layer_kv = state.pool[:, layer]
        return cls(
            layer_kv.as_strided((len(layer_kv), state.pool.stride(1)), (layer_kv.stride(0), 1)),
            _L2_KV,
            state.parts.upcoming,
        )

    def sizes(self) -> _Pieces:
        size, stride = (count * self.pieces.element_size() for count in (self.pieces.shape[1], self.pieces.stride(0)))
        return _Pieces(size, stride, len(self.pieces if self.indices is None else self.indices), self.room)

    def operands(self) -> tuple[Tensor | int, ...]:
        return self.pieces, 0 if self.indices is None else self.indices, len(self.pieces)


class Groups(NamedTuple):
    """Tiles of rows, each of which is multiplied by one of the matrices that a weight stacks."""

    work: Routing
    sources: Tensor | None
    """The row of x for each row of the output, if not the same."""
    outputs: int
    """Of one matrix."""
    height: int
    most_tiles: int


def _plan(problem: Problem, gpu: GpuInfo, swiglu: bool) -> Plan:
    """Both GEMMs give the same bits. Hopper uses the portable one for experts, and for a small GEMM beside another."""
    if not gpu.has_wgmma or problem.groups > _FEW_GROUPS:
        return gemm_portable.plan(problem, gpu)
    if problem.groups:  # both GEMMs of a few experts fit a multiprocessor
        plan = gemm_portable.plan(problem, gpu._replace(shared_bytes=HALF_SMEM), shares_registers=True)
        return plan._replace(shared_bytes=OVER_HALF_SMEM) if swiglu else plan
    if problem.waits == Waits.BEFORE_EXIT and problem.rows <= _MOST_ROWS_BESIDE:  # Hopper's is slower there
        return gemm_portable.plan(problem, gpu._replace(shared_bytes=QUARTER_SMEM))
    return gemm_hopper.plan(problem, gpu)


@cache
def _kernel(problem: Problem, gpu: GpuInfo, upcoming: _Pieces, **epilogue: float) -> tuple[Kernel, Plan]:
    plan, packed, features = (
        _plan(problem, gpu, bool(epilogue["SWIGLU"])),
        problem.packed,
        dict.fromkeys(_FEATURES, 0) | epilogue,
    )
    plain = "QKV" if features["RECORD"] else "ROUNDED" if problem.groups else "PLAIN"
    constants: build.Constants = {
        "FLOAT": build.FLOATS[problem.dtype],
        "CODES": int(packed.codes) if packed else 0,
        "GROUP": packed.group if packed else 0,
        "ZERO_POINTS": int(packed.has_zero_points) if packed else 0,
        "ATOM_BYTES": problem.atom_bytes,
        "EPILOGUE": "SWIGLU" if features.pop("SWIGLU") else plain,
        "GROUPED": int(problem.groups > 0),
        "N": problem.n,
        "K": problem.k,
        "PARALLEL": problem.split.parallel,
        "SERIAL": problem.split.serial,
        "THREADS": plan.threads,
        "PREFETCHES": min(32, upcoming.room // upcoming.size, upcoming.listed // plan.blocks),
        "PIECE_BYTES": upcoming.size,
        "PIECE_STRIDE": upcoming.stride,
        **plan.constants,
        **features,
    }
    source = build.source(gpu, constants, "gemm.cuh", *plan.files, waits=problem.waits)
    return Kernel("gemm", gpu, source, plan.blocks, plan.threads, plan.shared_bytes, plan.cluster), plan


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
    waits: Waits,
) -> None:
    (n, k), packed = weight.shape, weight.format if isinstance(weight, PackedMatrix) else None
    upcoming, matrices = upcoming or Upcoming(x[:0], 0), (x, stored_data(weight))
    kernel, plan = _kernel(
        Problem(len(x), n, k, x.dtype, packed, split, waits=waits), gpu, upcoming.sizes(), **epilogue
    )
    if plan.boxes:
        launch(kernel, [*operands, *upcoming.operands()], list(map(Tiled, matrices, plan.boxes)))
    else:
        launch(kernel, [*matrices, *[None] * 4, *operands, *upcoming.operands()])  # without a work list


def supports_groups(x: Tensor, outputs: int) -> bool:
    """Each matrix must start on a panel."""
    return x.dtype in build.FLOATS and x.shape[1] % 8 == outputs % PANEL == 0


def run_grouped(
    x: Tensor,
    weight: Matrix,
    out: Tensor,
    groups: Groups,
    gpu: GpuInfo,
    swiglu: bool,
    caps: SoftCaps | None,
) -> None:
    """The GEMM with `swiglu` must come straight after the kernel that writes the work list, and the other next."""
    packed, scales = (weight.format, weight.scales) if isinstance(weight, PackedMatrix) else (None, None)
    problem = Problem(groups.height, groups.outputs, weight.shape[1], x.dtype, packed, NO_SPLIT, groups.most_tiles)
    upcoming = Upcoming(x[:0], 0)
    (gate_cap, up_cap), gathers, work = caps or (0, 0), int(groups.sources is not None), groups.work
    kernel, _ = _kernel(
        problem, gpu, upcoming.sizes(), SWIGLU=swiglu, GATE_CAP=gate_cap, UP_CAP=up_cap, GATHERS=gathers
    )
    listed, unused = (work.tile_expert, work.tile_start, work.tile_rows, groups.sources), [None] * 5
    launch(kernel, [x, stored_data(weight), *listed, work.tiles, out, 0, scales, *unused, *upcoming.operands()])
