"""What the choice of a GEMM's tiles starts from, and what it gives."""

from typing import NamedTuple

import torch

from loopserve.ops.cuda import build
from loopserve.ops.limits import ATOM, PANEL
from loopserve.ops.packed import Format
from loopserve.ops.tiles import SplitK


def cdiv(a: int, b: int) -> int:
    """Triton's function of this name is slow enough to delay the start."""
    return -(-a // b)


class Problem(NamedTuple):
    rows: int
    n: int
    k: int
    dtype: torch.dtype
    packed: Format | None
    split: SplitK
    groups: int = 0
    """In the GEMM of experts, the most tiles of `rows` rows. Each has a matrix of its own."""
    waits: build.Waits = build.Waits.BEFORE_READS

    @property
    def atom_bytes(self) -> int:
        """Of one panel's weights, for ATOM inputs."""
        return self.packed.atom_bytes(self.dtype) if self.packed else 2 * PANEL * ATOM

    def span(self, step: int) -> int:
        """The columns of K in one span, in whole steps."""
        return cdiv(self.split.span(self.k), step) * step


class Plan(NamedTuple):
    files: tuple[str, ...]
    constants: build.Constants
    blocks: int
    threads: int
    shared_bytes: int
    cluster: int = 1
    boxes: tuple[int, ...] = ()
    """With TMA, the rows of x and of the stored weights that one load brings."""
