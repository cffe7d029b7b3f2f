"""Chooses the tiles of Hopper's GEMM, from timings on an H100. They change no result."""

from collections.abc import Iterator
from itertools import product
from math import ceil, hypot
from typing import NamedTuple

from loopserve.ops.cuda import build
from loopserve.ops.cuda.gemm_plan import Plan, Problem, cdiv
from loopserve.ops.cuda.launch import FEW_ROWS, FULL_SMEM, HALF_SMEM, OVER_HALF_SMEM
from loopserve.ops.limits import ATOM, PANEL
from loopserve.ops.tiles import NO_SPLIT, GpuInfo, SplitK

_BARRIER_BYTES = 1024
_MAX_STAGES = 24
_EARLY_BYTES = 28 * 1024  # of weights in flight for each block, until the ring is full


class CudaTile(NamedTuple):
    rows: int
    columns: int
    groups: int
    """Warpgroups, each of which multiplies 64 rows, or with packed weights 64 columns."""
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


def _packed_shapes(rows: int, split: SplitK) -> Iterator[CudaTile]:
    heights = [rows + -rows % 8] if rows <= 128 else range(64, 161 if split.serial > 1 else 257, 8)
    for height, columns in product(heights, range(PANEL, 129, PANEL)):
        yield CudaTile(height, columns, cdiv(columns, 64))


def _tile(problem: Problem, gpu: GpuInfo) -> CudaTile:
    rows, n, split, packed = problem.rows, problem.n, problem.split, problem.packed

    def microseconds(tile: CudaTile) -> float:
        """The estimated time for 2,048 columns of K, from the traffic in L2 and the work of the tensor cores."""
        clusters = cdiv(rows, tile.rows * tile.w_sharers) * cdiv(n, tile.columns * tile.x_sharers) * split.parallel
        waves: float = clusters / (gpu.multiprocessors // tile.cluster)
        traffic = tile.x_rows(rows) / tile.x_sharers + tile.columns * problem.atom_bytes / 2048 / tile.w_sharers
        if packed or rows <= 128:
            return ceil(waves) * max(traffic / 15, tile.groups * (tile.rows if packed else tile.columns) / 25 + 4)
        # These reach the card's power limit, so idle multiprocessors make the others faster. One warpgroup alone
        # leaves gaps between its WGMMAs.
        work = max(tile.groups, 1.5) * tile.columns
        return (waves + ceil(waves)) / 2 * (hypot(traffic / 35, work / 20) + 1 + 0.1 * tile.cluster)

    return min((_packed_shapes if packed else _shapes)(rows, split), key=microseconds)


def _registers(tile: CudaTile, packed: bool, split: SplitK) -> tuple[int, int]:
    """The registers that a consumer takes, or 0 if it has enough, and how many sums must go to shared memory."""
    needed = (tile.rows if packed else tile.columns) // 2 * min(split.serial, 2) + (
        32 if packed else 0
    )  # widened weights
    if tile.groups == 2 and needed > (100 if packed else 64):
        taken, others = (240 if needed > 200 and not packed else 232), 16
    elif tile.groups == 3 and needed > 64:
        taken, others = 160, 20
    else:
        return 0, 0
    return taken, max(0, needed + others - taken)


def _pipeline(problem: Problem, tile: CudaTile, shared: int) -> dict[str, int]:
    """Few rows wait on memory, so the weights get most stages. With many rows, the WGMMAs of two steps overlap."""
    rows, packed = problem.rows, problem.packed
    x_atom, w_atom = 2 * ATOM * tile.x_rows(rows), cdiv(tile.columns * problem.atom_bytes, 128 * PANEL) * 128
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
    return depths | {"PACE": min(pace, 2) if packed and rows <= 16 else pace, "OVERLAP": int(cramped)}


def plan(problem: Problem, gpu: GpuInfo) -> Plan:
    rows, packed = problem.rows, problem.packed is not None
    shared = HALF_SMEM if rows <= FEW_ROWS else FULL_SMEM
    # Widening keeps a multiprocessor busy. A second block there costs more than an early start gains.
    is_busy = problem.packed is not None and (problem.split != NO_SPLIT or (problem.packed.group > 0 and rows > 4))
    is_alone = is_busy or problem.waits == build.Waits.BEFORE_NEXT_STARTS
    asked = max(shared, OVER_HALF_SMEM) if is_alone else shared
    tile = _tile(problem, gpu)
    registers, stashed = _registers(tile, packed, problem.split)
    pipeline = _pipeline(problem, tile, shared - 4 * stashed * 128 * tile.groups)
    constants: build.Constants = {
        "MULTIPLY(sums, a, b, keeps)": build.wgmma(tile.rows if packed else tile.columns, from_registers=packed),
        "SPAN": problem.span(ATOM * (2 if packed else pipeline["ATOMS"])),
        # This bounds the registers, so that a norm fits beside two GEMMs.
        "BLOCKS": 1 if shared == FULL_SMEM else 3 if tile.groups == 1 else 2,
        "REGISTERS": registers,
        "STASHED": stashed,
        "GROUPS": tile.groups,
        "BM": tile.rows,
        "BN": tile.columns,
        "SLICES": (tile.rows if packed else tile.columns) // 8,
        "X_ROWS": tile.x_rows(rows),
        "X_SHARERS": tile.x_sharers,
        "W_SHARERS": tile.w_sharers,
        "READ_ONCE": int(rows <= tile.rows),
        **pipeline,
    }
    files = "gemm_hopper.cuh", *(("formats.cuh", "gemm_panel.cuh", "gemm_packed.cu") if packed else ("gemm.cu",))
    blocks = gpu.multiprocessors // tile.cluster * tile.cluster
    threads = 128 * tile.groups + (128 if registers else 64)  # only a whole warpgroup can give up registers
    boxes = tile.x_rows(rows) // tile.x_sharers, tile.columns // (PANEL if packed else tile.w_sharers)
    return Plan(files, constants, blocks, threads, asked, tile.cluster, boxes)
