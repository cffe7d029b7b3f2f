"""Allocates a model's weights, and maps each tensor name of a checkpoint to its place among them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

Allocate: TypeAlias = Callable[[tuple[int, ...], torch.dtype], Tensor]


def on_meta(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """An `Allocate` that takes no memory."""
    return torch.empty(shape, dtype=dtype, device="meta")


class Noise(NamedTuple):
    """The normal distribution from which `load_format="dummy"` draws a tensor."""

    mean: float
    spread: float


BIAS = Noise(0, 0.1)


class Target(NamedTuple):
    """Where a checkpoint tensor of `shape` is stored. `view` has the same elements in the same order."""

    shape: tuple[int, ...]
    view: Tensor
    noise: Noise | None = None
    """None suits a norm or a matrix: activations stay near unit size."""

    def store(self, tensor: Tensor) -> None:
        self.view.copy_(tensor.reshape(self.view.shape))


class WeightMap:
    def __init__(self, allocate: Allocate, dtype: torch.dtype) -> None:
        self._allocate, self.dtype = allocate, dtype
        self.targets: dict[str, Target] = {}

    def allocate(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Memory that has no name yet, for a weight that fuses several tensors."""
        return self._allocate(shape, dtype or self.dtype)

    def tensor(self, name: str, *shape: int, dtype: torch.dtype | None = None, noise: Noise | None = None) -> Tensor:
        """A weight that is stored as the checkpoint has it."""
        self.targets[name] = Target(shape, self.allocate(*shape, dtype=dtype), noise)
        return self.targets[name].view

    def map(self, name: str, view: Tensor, noise: Noise | None = None) -> None:
        self.targets[name] = Target(tuple(view.shape), view, noise)

    def map_rotary(self, name: str, view: Tensor, head_dim: int, noise: Noise | None = None) -> None:
        """Store channel i of each head next to channel i + head_dim / 2, which RoPE pairs it with.

        Q and K are reordered alike, so their dot products do not change.
        """
        paired = view.unflatten(0, (-1, head_dim // 2, 2)).transpose(1, 2)
        self.targets[name] = Target(tuple(view.shape), paired, noise)

    def map_qkv(
        self, names: str, fused: Tensor, sizes: Sequence[int], head_dim: int, noise: Noise | None = None
    ) -> None:
        """`names` has a {} for q, k and v, whose rows `fused` stacks."""
        q, k, v = fused.split(list(sizes))
        self.map_rotary(names.format("q"), q, head_dim, noise)
        self.map_rotary(names.format("k"), k, head_dim, noise)
        self.map(names.format("v"), v, noise)
