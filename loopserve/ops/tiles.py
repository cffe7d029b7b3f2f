"""Tile shapes, chosen from timings on an H100. Whatever depends on the number of rows changes no result."""

from functools import cache
from typing import NamedTuple

from loopserve.ops.limits import MAX_SPLITS
from loopserve.ops.triton.launch import GpuInfo

PARTS_PER_ROW = 4  # programs of decode attention, for each KV head

_SPAN_STEP = 128
_EPILOGUE_BYTES = 20 * 1024  # shared memory that a product needs besides its pipeline
_PREFETCH_BYTES = 64 * 1024  # per program; more than this delays the kernel before it


class Split(NamedTuple):
    """K is cut into `apart * together` spans. Either each has its own programs, or one program takes them in turn."""

    apart: int
    together: int

    def span(self, k: int) -> int:
        count = self.apart * self.together
        return k if count == 1 else -(-k // (count * _SPAN_STEP)) * _SPAN_STEP


WHOLE = Split(1, 1)


def for_branch(rows: int, width: int, gpu: GpuInfo) -> Split:
    """Enough spans to fill the card with wide tiles. Many rows fill it anyway, and save writing the partial sums."""
    count = max(1, min(MAX_SPLITS, gpu.multiprocessors // -(-width // 128))) if width >= 512 else 1
    return Split(count, 1) if rows <= 128 else Split(1, count)


class Tile(NamedTuple):
    m: int
    n: int
    k: int
    stages: int
    warps: int
    tma: bool = False
    persistent: bool = False
    prefetch: int = 0
    """Columns of K whose weights a program asks into L2 while the previous kernel ends."""


@cache
def for_gemm(rows: int, n: int, k: int, itemsize: int, gpu: GpuInfo, split: Split) -> Tile:
    """The shape that moves the fewest bytes through one multiprocessor, with a pipeline that fills its memory.

    Filling it matters even for a small tile: chained programs start wherever there is room, and small ones would
    crowd onto the few multiprocessors that the previous kernel left idle.
    """
    if itemsize == 4:  # float32 runs without tensor cores
        return Tile(16 if rows <= 64 else 64, 64, 32, 3, 4)

    def waves(m: int, width: int) -> int:
        programs = -(-rows // m) * -(-n // width) * split.apart
        return -(-programs // gpu.multiprocessors)

    heights = (64, 128) if gpu.hopper and rows > 16 else (16, 32, 64, 128)  # Hopper's fast instruction takes 64 rows
    shapes = [(m, width) for m in heights for width in (16, 32, 64, 128)]
    if gpu.hopper and split.together == 1:  # a second accumulator of this size would not fit the registers
        shapes.append((128, 256))
    m, width = min(shapes, key=lambda shape: waves(*shape) * max(sum(shape), shape[0] * shape[1] / 80))
    room = (gpu.shared_bytes - _EPILOGUE_BYTES) // ((m + width) * itemsize)  # in columns of K
    # A span of a single step would let the compiler fold the sum of two spans into one product.
    longest = min(room // 4, 2 * k - 1 if split == WHOLE else min(_SPAN_STEP, split.span(k) // 2))
    step = next((step for step in (256, 128, 64, 32) if step <= longest), 16)
    tma = gpu.hopper and k % 8 == 0 and (m > 16 or split == WHOLE)
    persistent = tma and m == 128 and waves(m, width) > 1 and split.together == 1
    stages = 3 if persistent and width == 256 else min(8 if m == 16 else 6, room // step)
    prefetch = min(_PREFETCH_BYTES // (width * itemsize), k) if tma and rows <= 64 and split == WHOLE else 0
    return Tile(m, width, step, stages, 8 if m * width >= 128 * 128 else 4, tma, persistent, prefetch)


class AttentionTile(NamedTuple):
    width: int
    stages: int
    warps: int


def for_attention(rows: int, head_bytes: int, prompt: bool, beside: bool, gpu: GpuInfo) -> AttentionTile:
    """Width and warps fix the order of the sums. A few rows leave the shared memory for a deeper pipeline.

    Prompts need one when they run `beside` decode attention, which keeps the memory bus full.
    """
    deep = beside if prompt else rows <= 4 and gpu.hopper and head_bytes <= 512
    return AttentionTile(64 if head_bytes <= 256 else 32, 5 if deep else 3, 4)
