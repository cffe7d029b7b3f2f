"""Tile shapes for the matrix product. They change its speed and never its result."""

from functools import cache
from typing import NamedTuple

from loopserve.ops.kernels.launch import Card


class Tile(NamedTuple):
    m: int
    n: int
    k: int
    stages: int
    warps: int
    tma: bool = False
    persistent: bool = False


@cache
def for_product(rows: int, n: int, k: int, itemsize: int, card: Card) -> Tile:
    if itemsize == 4:  # float32 runs without tensor cores
        return Tile(16 if rows <= 64 else 64, 64, 32, 3, 4)

    def cost(shape: tuple[int, int]) -> float:
        programs = -(-rows // shape[0]) * -(-n // shape[1])
        waves = -(-programs // card.multiprocessors)
        return waves * max(shape[0] + shape[1], shape[0] * shape[1] / 80)

    shapes = [(m, w) for m in (16, 32, 64, 128) for w in (16, 32, 64, 128)] + [(128, 256)] * card.hopper
    m, width = min(shapes, key=cost)
    step = 512 if m + width <= 32 else 256 if m + width <= 80 else 128 if m + width <= 192 else 64
    while step > 16 and (step >= 2 * k or 3 * (m + width) * step * itemsize > card.shared_bytes - 16384):
        step //= 2
    stages = min(
        3 if width == 256 else 4 if step > 64 else 5, (card.shared_bytes - 16384) // ((m + width) * step * itemsize)
    )
    large = card.hopper and m * width >= 128 * 128 and k % 8 == 0
    return Tile(m, width, step, stages, 8 if m * width >= 128 * 128 else 4, large, large)


PARTS_PER_ROW = 4


class AttentionTile(NamedTuple):
    width: int
    stages: int
    warps: int


def for_attention(row_bytes: int, prompt: bool, card: Card) -> AttentionTile:
    width = 64 if row_bytes <= 256 else 32
    return AttentionTile(width, 3, 4)
