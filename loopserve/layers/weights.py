"""Allocates a model's weights, and maps each tensor name of a checkpoint to its place among them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from loopserve.checkpoint.quantization import Packing
from loopserve.planning.shapes import ModelShape

Allocate: TypeAlias = Callable[[tuple[int, ...], torch.dtype], Tensor]


def on_meta(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """An `Allocate` that takes no memory."""
    return torch.empty(shape, dtype=dtype, device="meta")


class Noise(NamedTuple):
    """The normal distribution from which `load_format="dummy"` draws a tensor."""

    mean: float
    spread: float


BIAS = Noise(0, 0.1)


@dataclass(frozen=True)
class Target:
    """Where a checkpoint tensor of `shape` is stored. `view` has the same elements in the same order."""

    shape: tuple[int, ...]
    view: Tensor
    noise: Noise | None = None
    """None suits a norm or a matrix: activations stay near unit size."""
    order: Tensor | None = None
    """For rows that no view can reorder: the checkpoint's row for each row of `view`."""
    sections: tuple[int, ...] = ()
    """If the tensor stacks several matrices, the rows of each. Tensor parallelism divides each among the ranks."""

    def store(self, tensor: Tensor) -> None:
        self.view.copy_(self._ordered(tensor).reshape(self.view.shape))

    def _ordered(self, tensor: Tensor) -> Tensor:
        return tensor if self.order is None else tensor[self.order]


class WeightMap:
    def __init__(
        self,
        allocate: Allocate,
        dtype: torch.dtype,
        int8: bool = False,
        packing_of: Callable[[str], Packing | None] = lambda _: None,
        on_host: bool = False,
    ) -> None:
        """`Linear` keeps packed the matrices that `packing_of` names. With `int8`, it rounds the others to 8 bits.

        `on_host` says that a CPU will multiply them.
        """
        self.on_host = on_host
        self._allocate, self.dtype, self.int8, self.packing_of = allocate, dtype, int8, packing_of
        self.targets: dict[str, Target] = {}
        self._ones: dict[tuple[int, ...], Tensor] = {}

    def allocate(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Memory that has no name yet, for a weight that fuses several tensors."""
        return self._allocate(shape, dtype or self.dtype)

    def tensor(self, name: str, *shape: int, dtype: torch.dtype | None = None, noise: Noise | None = None) -> Tensor:
        """A weight that is stored as the checkpoint has it."""
        if name in self.targets:  # the first tensor would never be written
            raise ValueError(f"the weight {name} is declared twice. To share it, use the first tensor again.")
        self.targets[name] = Target(shape, self.allocate(*shape, dtype=dtype), noise)
        return self.targets[name].view

    def ones(self, *shape: int) -> Tensor:
        """The weights of a norm that has none in the checkpoint."""
        if shape not in self._ones:
            self._ones[shape] = self.allocate(*shape).fill_(1)
        return self._ones[shape]

    def fill_constants(self) -> None:
        """After the weights were discarded. No update would write these."""
        for ones in self._ones.values():
            ones.fill_(1)

    def describe(self, name: str, **fields: Any) -> None:
        """Set more fields of a tensor's `Target`."""
        self.targets[name] = replace(self.targets[name], **fields)

    def map_rows(self, views: Mapping[str, Tensor], *columns: int, noise: Noise | None = None) -> None:
        """Name some rows of a fused matrix, or without `columns` of a vector. A view may have split its rows."""
        for name, view in views.items():
            self.targets[name] = Target((view.numel() // prod(columns), *columns), view, noise)


def rotary_rows(rows: Tensor, head_dim: int) -> Tensor:
    """A view that stores channel i of each head next to channel i + head_dim / 2, which RoPE pairs it with.

    Q and K are reordered alike, so their dot products do not change.
    """
    return torch.unflatten(rows, 0, (-1, head_dim // 2, 2)).transpose(1, 2)


def qkv_rows(fused: Tensor, names: str, shape: ModelShape) -> dict[str, Tensor]:
    """`names` has a {} for q, any gate, k and v, whose rows `fused` stacks."""
    q, gate, k, v = fused.split([shape.query_size, shape.gate_size, shape.key_size, shape.key_size])
    views = {"q": rotary_rows(q, shape.head_dim), "gate": gate, "k": rotary_rows(k, shape.head_dim), "v": v}
    return {names.format(part): view for part, view in views.items() if len(view)}


def gate_up_rows(fused: Tensor, names: str | tuple[str, str]) -> dict[str, Tensor]:
    """From two tensors, or one that stacks them. Gate and up rows alternate, so a GEMM tile has both halves."""
    halves = fused.unflatten(0, (-1, 2)).transpose(0, 1)
    return {names: halves} if isinstance(names, str) else dict(zip(names, halves, strict=True))
