"""Tile shapes, chosen from timings on an H100. No choice that depends on the number of rows changes a result."""

from functools import cache
from typing import NamedTuple

from loopserve.ops.limits import MAX_SPLITS

PARTS_PER_ROW = 4  # decode attention's grid has this many programs for each row and KV head
MOST_PARALLEL_ROWS = 256  # up to which the spans of split-K have tiles of their own
NORM_PREFETCH = 32 * 1024  # bytes, for each program of a norm that prefetches

_NORM_PREFETCHERS = 1.25  # for each multiprocessor
_SPAN_STEP = 128
_EPILOGUE_BYTES = 20 * 1024  # shared memory that a GEMM needs besides its pipeline
_PREFETCH_BYTES = 64 * 1024  # per program; more than this delays the kernel before it


class GpuInfo(NamedTuple):
    multiprocessors: int
    shared_bytes: int
    hopper: bool
    """Whether it has programmatic dependent launch (PDL) and the tensor memory accelerator (TMA)."""
    architecture: str = ""
    """What NVRTC builds the kernels in `ops.cuda` for, such as "89". Empty if it cannot."""

    @property
    def runs_cuda(self) -> bool:
        return bool(self.architecture)

    @property
    def has_wgmma(self) -> bool:
        """Only Hopper has this instruction. Cards before and after it get the portable kernels."""
        return self.architecture == "90a"

    @property
    def kernels(self) -> str:
        """Their name in a report."""
        portable = "portable with PDL" if self.hopper else "portable"
        return "Hopper's" if self.has_wgmma else portable if self.runs_cuda else "Triton's"


class SplitK(NamedTuple):
    """K is cut into `parallel` spans with programs of their own, or `serial` spans that one program sums in turn."""

    parallel: int
    serial: int

    def span(self, k: int) -> int:
        count = self.parallel * self.serial
        return k if count == 1 else -(-k // (count * _SPAN_STEP)) * _SPAN_STEP


NO_SPLIT = SplitK(1, 1)


def for_branch(rows: int, width: int, gpu: GpuInfo) -> SplitK:
    """Enough spans to fill the card with wide tiles. Many rows fill it anyway, so they sum the same spans serially."""
    count = max(1, min(MAX_SPLITS, gpu.multiprocessors // -(-width // 128))) if width >= 512 else 1
    return SplitK(count, 1) if rows <= MOST_PARALLEL_ROWS else SplitK(1, count)


class Tile(NamedTuple):
    m: int
    n: int
    k: int
    stages: int
    warps: int
    tma: bool = False
    persistent: bool = False
    prefetch: int = 0
    """Columns of K whose weights a program prefetches into L2 while the previous kernel ends."""


@cache
def for_gemm(rows: int, n: int, k: int, itemsize: int, gpu: GpuInfo, split: SplitK) -> Tile:
    """The shape that moves the fewest bytes through one multiprocessor, with a pipeline that fills shared memory.

    Filling it matters even for a small tile: with PDL, programs start wherever there is room, and small ones would
    crowd onto the few multiprocessors that the previous kernel left idle.
    """
    if itemsize == 4:  # float32 runs without tensor cores
        return Tile(16 if rows <= 64 else 64, 64, 32, 3, 4)

    def waves(m: int, width: int) -> int:
        programs = -(-rows // m) * -(-n // width) * split.parallel
        return -(-programs // gpu.multiprocessors)

    heights = (64, 128) if gpu.hopper and rows > 16 else (16, 32, 64, 128)  # Hopper's WGMMA takes 64 rows
    shapes = [(m, width) for m in heights for width in (16, 32, 64, 128)]
    if gpu.hopper and split.serial == 1:  # a second accumulator of this size would not fit the registers
        shapes.append((128, 256))
    m, width = min(shapes, key=lambda shape: waves(*shape) * max(sum(shape), shape[0] * shape[1] / 80))
    room = (gpu.shared_bytes - _EPILOGUE_BYTES) // ((m + width) * itemsize)  # in columns of K
    # A span of a single step would let the compiler fold the sum of two spans into one `tl.dot`.
    longest = min(room // 4, 2 * k - 1 if split == NO_SPLIT else min(_SPAN_STEP, split.span(k) // 2))
    step = next((step for step in (256, 128, 64, 32) if step <= longest), 16)
    tma = gpu.hopper and k % 8 == 0 and (m > 16 or split == NO_SPLIT)
    persistent = tma and m == 128 and waves(m, width) > 1 and split.serial == 1
    stages = 3 if persistent and width == 256 else min(8 if m == 16 else 6, room // step)
    prefetch = min(_PREFETCH_BYTES // (width * itemsize), k) if tma and rows <= 64 and split == NO_SPLIT else 0
    return Tile(m, width, step, stages, 8 if m * width >= 128 * 128 else 4, tma, persistent, prefetch)


def for_packed_gemm(rows: int, n: int, k: int, itemsize: int, gpu: GpuInfo, split: SplitK) -> Tile:
    """Triton sums widened weights in another order with WGMMA than without, so a card that has it always uses it."""
    tile = for_gemm(max(rows, 64) if gpu.hopper else rows, n, k, itemsize, gpu, split)
    return tile._replace(tma=False, persistent=False, prefetch=0)


def norm_prefetchers(rows: int, matrix_bytes: int, gpu: GpuInfo) -> int:
    """The programs of a norm that prefetch the next matrix. With PDL, the next GEMM is already loading it."""
    if gpu.hopper or not gpu.runs_cuda or rows > MOST_PARALLEL_ROWS:
        return 0
    return min(int(_NORM_PREFETCHERS * gpu.multiprocessors), matrix_bytes // NORM_PREFETCH)


def decode_queries(group: int) -> int:
    """The query heads in a tile of decode attention. A row has `group`, and rows that share KV fill the rest."""
    return max(16, 1 << (group - 1).bit_length(), min(32, 4 << (group - 1).bit_length()))


class AttentionTile(NamedTuple):
    width: int
    stages: int
    warps: int


def for_attention(rows: int, head_bytes: int, prompt: bool, gpu: GpuInfo) -> AttentionTile:
    """The width and the warps fix the order of the sums, so only the pipeline's depth may depend on the batch.

    A few decode rows leave the shared memory for a deep pipeline.
    """
    if prompt and 144 * head_bytes > gpu.shared_bytes:  # 64 queries, and a pipeline of K and V
        return AttentionTile(16, 1, 4)
    deep = not prompt and rows <= 4 and gpu.hopper and head_bytes <= 512
    return AttentionTile(64 if head_bytes <= 256 else 32, 5 if deep else 3, 4)
