"""Chooses the tiles of gemm_portable.cu, from the card's shared memory and multiprocessors. They change no result."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from loopserve.ops.cuda.build import Waits
from loopserve.ops.cuda.gemm_plan import Plan, Problem, cdiv
from loopserve.ops.limits import ATOM, PANEL
from loopserve.ops.tiles import GpuInfo

_MAX_WARPS, _MAX_SMALL_WARPS = 8, 12  # that multiply. A small warp has one slice and one panel.
_MIN_STAGES, _MAX_STAGES = 3, 12
_BARRIER_BYTES = 16 * _MAX_STAGES
_SHARING_REGISTERS = 64  # of a thread, with which two blocks fit a multiprocessor

# Costs in clocks of one multiprocessor, fitted to timings on an H100.
_LOADED_BYTE, _MMA = 1 / 24, 7
_INT8_ATOM, _GROUPED_ATOM = 70, 130  # to widen one, without group scales and with them
_LONE_WARP = 1.2  # how much longer a scheduler takes that has no second warp to fill the gaps
_NOT_HIDDEN = 0.5  # the share of each unit's time that adds to the busiest one's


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

    @property
    def most_registers(self) -> int:
        """That a thread can have, beside four loading warps."""
        return 255 if self.warps <= 4 else 168 if self.warps <= _MAX_WARPS else 128

    def registers(self, problem: Problem) -> int:
        """An estimate for a thread: its sums, any total beside them, two sets of operands, and addresses."""
        sums = 4 * self.slices * self.panels * min(problem.split.serial, 2)
        for_panel = 12 + problem.packed.bits if problem.packed else 10
        return sums + 4 * self.slices + self.panels * for_panel + 32

    def count(self, problem: Problem) -> int:
        return (
            (problem.groups or cdiv(problem.rows, self.rows)) * cdiv(problem.n, self.columns) * problem.split.parallel
        )

    def atom_bytes(self, problem: Problem) -> int:
        """Of x and weights, in shared memory."""
        return 2 * ATOM * self.rows + self.columns // PANEL * problem.atom_bytes

    def stage_bytes(self, problem: Problem, atoms: int) -> int:
        return cdiv(atoms * self.atom_bytes(problem), 128) * 128

    def stages(self, problem: Problem, atoms: int, gpu: GpuInfo) -> int:
        return min((gpu.shared_bytes - _BARRIER_BYTES) // self.stage_bytes(problem, atoms), _MAX_STAGES)


def _tiles(problem: Problem, gpu: GpuInfo) -> Iterator[Tile]:
    for slices, panels, row_warps in product((1, 2, 3, 4, 6, 8), (1, 2) if problem.groups else (1, 2, 3, 4), (1, 2, 4)):
        most_warps = _MAX_SMALL_WARPS if problem.groups and slices == panels == 1 else _MAX_WARPS
        for column_warps in range(1, most_warps // row_warps + 1):
            tile = Tile(slices, panels, row_warps, column_warps)
            has_registers = tile.registers(problem) <= tile.most_registers
            has_height = tile.rows == problem.rows if problem.groups else tile.rows < 2 * problem.rows + 8
            if has_registers and has_height and tile.stages(problem, 1, gpu) >= _MIN_STAGES:
                yield tile


def _clocks(tile: Tile, problem: Problem, gpu: GpuInfo) -> float:
    """The estimated time for one atom of K: that of L2, of shared memory and of the busiest of four schedulers."""
    loaded, packed = tile.atom_bytes(problem), problem.packed
    shared = (loaded + tile.warps * (16 * ATOM * tile.slices + tile.panels * problem.atom_bytes)) / 128
    widening = 0 if packed is None else _GROUPED_ATOM if packed.group else _INT8_ATOM
    work = max(cdiv(tile.warps, 4), _LONE_WARP) * tile.panels * (4 * tile.slices * _MMA + widening)
    times = loaded * _LOADED_BYTE, shared, work
    return cdiv(tile.count(problem), gpu.multiprocessors) * (max(times) + _NOT_HIDDEN * sum(times))


def _atoms(tile: Tile, problem: Problem, gpu: GpuInfo) -> int:
    """In a stage. Longer stages need fewer barriers, but none may reach into the next span."""
    is_split = problem.split.parallel * problem.split.serial > 1
    divides = [atoms for atoms in (4, 2) if not is_split or problem.span(1) % (atoms * ATOM) == 0]
    if problem.groups:  # a step past K would be wasted in each of many tiles
        divides = [atoms for atoms in divides if cdiv(problem.k, ATOM) % atoms == 0]
    return next((atoms for atoms in divides if tile.stages(problem, atoms, gpu) > _MIN_STAGES), 1)


def plan(problem: Problem, gpu: GpuInfo, shares_registers: bool = False) -> Plan:
    tile = min(_tiles(problem, gpu), key=lambda tile: _clocks(tile, problem, gpu))
    atoms = _atoms(tile, problem, gpu)
    constants = {
        "SPAN": problem.span(atoms * ATOM),
        "BM": tile.rows,
        "BN": tile.columns,
        "SLICES": tile.slices,
        "WARP_PANELS": tile.panels,
        "ATOMS": atoms,
        "STAGES": tile.stages(problem, atoms, gpu),
        "REGISTERS": _SHARING_REGISTERS
        if shares_registers and tile.slices == tile.panels == 1
        else tile.most_registers,
        "X_SHARERS": 1,
        "W_SHARERS": 1,
    }
    files = "formats.cuh", "gemm_panel.cuh", "gemm_portable.cu"
    fills_card = gpu.hopper and problem.waits != Waits.BEFORE_EXIT
    blocks = gpu.multiprocessors if fills_card else min(tile.count(problem), gpu.multiprocessors)
    return Plan(files, constants, blocks, 32 * (tile.warps + 4), gpu.shared_bytes)
