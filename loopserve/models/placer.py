"""Allocates weights, and notes where each tensor of a checkpoint goes."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

Allocate: TypeAlias = Callable[[tuple[int, ...], torch.dtype], Tensor]


class Noise(NamedTuple):
    """How `load_format="dummy"` draws a tensor."""

    mean: float
    spread: float


BIAS = Noise(0, 0.1)


class Target(NamedTuple):
    """Where a checkpoint tensor of `shape` is stored. `view` has the same elements in the same order."""

    shape: tuple[int, ...]
    view: Tensor
    noise: Noise | None = None
    """None suits a norm or a matrix: activations stay near unit size."""


class Placer:
    def __init__(self, allocate: Allocate, dtype: torch.dtype) -> None:
        self._allocate, self._dtype = allocate, dtype
        self.targets: dict[str, Target] = {}

    def fused(self, *shape: int) -> Tensor:
        """Room for several tensors, each of which is then named as a part."""
        return self._allocate(shape, self._dtype)

    def part(self, name: str, view: Tensor, noise: Noise | None = None) -> Tensor:
        self.targets[name] = Target(tuple(view.shape), view, noise)
        return view

    def whole(self, name: str, *shape: int, dtype: torch.dtype | None = None, noise: Noise | None = None) -> Tensor:
        return self.part(name, self._allocate(shape, dtype or self._dtype), noise)

    def rotated(self, name: str, view: Tensor, head_dim: int, noise: Noise | None = None) -> Tensor:
        """Store channel i of each head next to channel i + head_dim / 2, which RoPE pairs it with.

        Q and K get the same order, so their products do not change.
        """
        paired = view.unflatten(0, (-1, head_dim // 2, 2)).transpose(1, 2)
        self.targets[name] = Target(tuple(view.shape), paired, noise)
        return view

    def gate_up(self, name: str, inner: int, width: int) -> Tensor:
        """A matrix that stacks gate and up, stored with their rows alternating."""
        matrix = self.fused(2 * inner, width)
        self.targets[name] = Target(tuple(matrix.shape), matrix.view(inner, 2, width).transpose(0, 1))
        return matrix
