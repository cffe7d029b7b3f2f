"""Chooses the tiles of gemm_portable.cu, from the card's shared memory and multiprocessors. They change no result."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from loopserve.ops.cuda.gemm_plan import Plan, Problem, cdiv
from loopserve.ops.limits import ATOM, PANEL
from loopserve.ops.tiles import GpuInfo

_MAX_WARPS, _MAX_SUMS = 8, 128  # the latter in a thread's registers
_MIN_STAGES, _MAX_STAGES = 3, 12
_PREFETCH_LINE = 64


class Tile(NamedTuple):
    """Each warp multiplies `slices` of eight rows by `panels`."""

    slices: int
    panels: int
    row_warps: int
    column_warps: int

    @property
    def rows(self) -> int:
        return 8 * self.slices * self.row_warps

    @property
    def columns(self) -> int:
        return PANEL * self.panels * self.column_warps

    @property
    def warps(self) -> int:
        return self.row_warps * self.column_warps

    def sums(self, problem: Problem) -> int:
        """In each thread. Serial split-K needs a total beside each span's sum."""
        return 4 * self.slices * self.panels * min(problem.split.serial, 2)

    def count(self, problem: Problem) -> int:
        return cdiv(problem.rows, self.rows) * cdiv(problem.n, self.columns) * problem.split.parallel

    def atom_bytes(self, problem: Problem) -> int:
        """Of x and weights, in shared memory."""
        return 2 * ATOM * self.rows + self.columns // PANEL * problem.atom_bytes


def _tiles(problem: Problem, gpu: GpuInfo) -> Iterator[Tile]:
    for slices, panels, row_warps in product((1, 2, 3, 4, 6, 8, 12, 16), (1, 2, 3, 4), (1, 2, 4, 8)):
        for column_warps in range(1, _MAX_WARPS // row_warps + 1):
            tile = Tile(slices, panels, row_warps, column_warps)
            fits = _MIN_STAGES * _stage_bytes(tile, problem, 1) <= gpu.shared_bytes
            if fits and tile.sums(problem) <= _MAX_SUMS and tile.rows < 2 * problem.rows + 8:
                yield tile


def _clocks(tile: Tile, problem: Problem, gpu: GpuInfo) -> float:
    """The estimated time for one atom of K: that of L2, of shared memory and of the busiest of four schedulers."""
    loaded = tile.atom_bytes(problem)
    shared = (loaded + tile.warps * (16 * ATOM * tile.slices + tile.panels * problem.atom_bytes)) / 128
    work = cdiv(tile.warps, 4) * tile.panels * (32 * tile.slices + (150 if problem.packed else 30))
    times = loaded / 24, shared, work
    return cdiv(tile.count(problem), gpu.multiprocessors) * (max(times) + sum(times) / 2)


def _stage_bytes(tile: Tile, problem: Problem, atoms: int) -> int:
    return cdiv(atoms * tile.atom_bytes(problem), 128) * 128


def _atoms(tile: Tile, problem: Problem, shared: int) -> int:
    """In a stage. Longer stages need fewer barriers, but none may reach into the next span."""
    is_split = problem.split.parallel * problem.split.serial > 1
    divides = [atoms for atoms in (4, 2) if not is_split or problem.span(1) % (atoms * ATOM) == 0]
    return next((atoms for atoms in divides if 4 * _stage_bytes(tile, problem, atoms) <= shared), 1)


def plan(problem: Problem, gpu: GpuInfo) -> Plan:
    tile = min(_tiles(problem, gpu), key=lambda tile: _clocks(tile, problem, gpu))
    return plan_for(tile, problem, gpu, _atoms(tile, problem, gpu.shared_bytes), 128 * (tile.sums(problem) <= 64))


def plan_for(tile: Tile, problem: Problem, gpu: GpuInfo, atoms: int, own_loaders: int = 128) -> Plan:
    threads = 32 * tile.warps + own_loaders if own_loaders else 256
    stage = _stage_bytes(tile, problem, atoms)
    stages = min(gpu.shared_bytes // stage, _MAX_STAGES)
    constants = {
        "SPAN": problem.span(atoms * ATOM),
        "BM": tile.rows,
        "BN": tile.columns,
        "SLICES": tile.slices,
        "WARP_PANELS": tile.panels,
        "ATOMS": atoms,
        "STAGES": stages,
        "LOADERS": own_loaders or threads,
        "BLOCKS": 1,
        "X_SHARERS": 1,
        "W_SHARERS": 1,
        "PREFETCH_LINE": _PREFETCH_LINE,
    }
    files = "formats.cuh", "gemm_panel.cuh", "gemm_portable.cu"
    return Plan(files, constants, min(tile.count(problem), gpu.multiprocessors), threads, stages * stage)
