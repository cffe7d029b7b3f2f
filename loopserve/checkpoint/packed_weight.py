"""A packed weight on its way from a checkpoint into the engine, in one form for all formats and layouts."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from safetensors.torch import load, save
from torch import Tensor

from loopserve.checkpoint.quantization import E2M1_VALUES, MXFP8, NVFP4, Packing


@dataclass(frozen=True)
class PackedWeight:
    """A weight is `(code - zero point) * group scale * scale`. A dimension of experts may come before the outputs."""

    packing: Packing
    data: Tensor  # [..., output, byte]. Of two codes in a byte, the first is in the low half.
    scales: Tensor  # [..., output], float32
    group_scales: Tensor  # [..., output, group], float32
    zero_points: Tensor | None = None  # [..., output, group], as codes

    @classmethod
    def random(cls, packing: Packing, shape: tuple[int, ...], spread: float, generator: torch.Generator) -> Self:
        """Weights with a mean of zero, whose standard deviation is near `spread`."""

        def integers(low: int, high: int, inputs_each: int) -> Tensor:
            size = *shape[:-1], -(-shape[-1] // inputs_each)
            return torch.randint(low, high, size, generator=generator, dtype=torch.uint8, device=generator.device)

        if packing == MXFP8:
            data = integers(0x30, 0x48, 1) | integers(0, 2, 1) << 7  # from 0.5 to 4, with either sign
        else:
            data = integers(1, 16, 2) | integers(1, 16, 2) << 4  # without code 0, both kinds of code are symmetric
        zero_points = integers(7, 10, packing.group) if packing.has_zero_points else None
        scales = torch.ones(shape[:-1], device=generator.device)
        weight = cls(packing, data, scales, integers(1, 3, packing.group).float(), zero_points)
        sample = weight.as_matrix().with_rows(lambda rows: rows[:16]).widen()
        return replace(weight, scales=scales * spread / sample.std())

    @classmethod
    def from_bytes(cls, packing: Packing, data: bytes) -> Self:
        return cls(packing, **load(data))

    def to_bytes(self) -> bytes:
        return save({name: tensor.contiguous() for name, tensor in self._tensors.items()})

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.data.shape[:-1], self.data.shape[-1] * 8 // self.packing.bits

    @property
    def codes(self) -> Tensor:
        """A byte for each weight."""
        return self.data if self.packing.bits == 8 else nibbles(self.data)

    def with_rows(self, choose: Callable[[Tensor], Tensor]) -> Self:
        """`choose` is applied to each tensor, and may act on any dimension but that of the inputs."""
        return type(self)(self.packing, **{name: choose(tensor) for name, tensor in self._tensors.items()})

    def with_inputs(self, start: int, count: int) -> Self:
        """`start` must be the first input of a group."""
        bits, group = self.packing.bits, self.packing.group
        groups = slice(start // group, -(-(start + count) // group))
        return replace(
            self,
            data=self.data[..., start * bits // 8 : (start + count) * bits // 8],
            group_scales=self.group_scales[..., groups],
            zero_points=None if self.zero_points is None else self.zero_points[..., groups],
        )

    def as_matrix(self) -> Self:
        """With the outputs of all experts in one dimension."""
        return self.with_rows(lambda tensor: tensor.flatten(0, self.scales.ndim - 1))

    def widen(self) -> Tensor:
        """The weights in float32."""

        def for_each_input(of_groups: Tensor) -> Tensor:
            return of_groups.repeat_interleave(self.packing.group, -1)[..., : self.shape[-1]]

        if self.packing == NVFP4:
            values = self.scales.new_tensor(E2M1_VALUES)[self.codes.int()]
        elif self.packing == MXFP8:
            values = self.data.view(torch.float8_e4m3fn).float()
        else:
            values = self.codes.float() - (8 if self.zero_points is None else for_each_input(self.zero_points))
        return values.mul_(for_each_input(self.group_scales)).mul_(self.scales[..., None])

    @property
    def _tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}


def nibbles(data: Tensor) -> Tensor:
    """Divides bytes or wider integers into 4-bit codes along the last dimension, the lowest bits first."""
    data = data.flatten().view(torch.uint8).view(*data.shape[:-1], -1)
    return torch.stack([data & 15, data >> 4], -1).flatten(-2)
