"""Tile shapes. Those of the matrix product change its speed and never its result."""

from functools import cache
from typing import NamedTuple

from loopserve.ops.kernels.launch import Card

_SPAN_STEP = 128
_EPILOGUE_BYTES = 20 * 1024  # shared memory that a product needs besides its pipeline


class Tile(NamedTuple):
    m: int
    n: int
    k: int
    stages: int
    warps: int
    tma: bool = False
    persistent: bool = False
    prefetch_kib: int = 0


class Split(NamedTuple):
    """K is cut into `apart * together` spans. Either each has its own programs, or one program takes them in turn."""

    apart: int
    together: int

    def span(self, k: int) -> int:
        count = self.apart * self.together
        return k if count == 1 else -(-k // (count * _SPAN_STEP)) * _SPAN_STEP


WHOLE = Split(1, 1)


def for_branch(rows: int, width: int, card: Card) -> Split:
    count = 4 if width >= 512 else 1
    return Split(count, 1) if rows <= 256 else Split(1, count)


@cache
def for_product(rows: int, n: int, k: int, itemsize: int, card: Card, split: Split) -> Tile:
    """The shape that moves the fewest bytes through one multiprocessor, with a pipeline that fills its memory.

    Filling it matters even for a small tile: chained programs start wherever there is room, and small ones would
    crowd onto the few multiprocessors that the previous kernel left idle.
    """
    if itemsize == 4:  # float32 runs without tensor cores
        return Tile(16 if rows <= 64 else 64, 64, 32, 3, 4)

    def waves(m: int, width: int) -> int:
        programs = -(-rows // m) * -(-n // width) * split.apart
        return -(-programs // card.multiprocessors)

    heights = (64, 128) if card.hopper else (16, 32, 64, 128)  # Hopper's fast instruction takes 64 rows
    shapes = [(m, width) for m in heights for width in (16, 32, 64, 128)] + [(128, 256)] * (
        card.hopper and split.together == 1
    )
    m, width = min(shapes, key=lambda shape: waves(*shape) * max(sum(shape), shape[0] * shape[1] / 80))
    room = (card.shared_bytes - _EPILOGUE_BYTES) // ((m + width) * itemsize)  # in columns of K
    step = next(
        (
            step
            for step in (256, 128, 64, 32)
            if 4 * step <= room
            and step < 2 * k
            and (split == WHOLE or (step <= _SPAN_STEP and 2 * step <= split.span(k)))
        ),
        16,
    )
    tma = card.hopper and k % 8 == 0
    persistent = tma and m == 128 and waves(m, width) > 1 and split.together == 1
    stages = 3 if persistent and width == 256 else min(6, room // step)
    return Tile(m, width, step, stages, 8 if m * width >= 128 * 128 else 4, tma, persistent)


PARTS_PER_ROW = 4


class AttentionTile(NamedTuple):
    width: int
    stages: int
    warps: int
    prefetch: int = 0
    registers: int = 0
    form: int = 0


def for_attention(row_bytes: int, prompt: bool, card: Card) -> AttentionTile:
    width = 64 if row_bytes <= 256 else 32
    return AttentionTile(width, 3, 4)
