"""The one owner of the format of weight matrices. Other layers hand `Linear.weight` to the GEMM kernels unread."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from loopserve.config import ModelShape
from loopserve.layers.weights import Target, WeightMap


@dataclass(frozen=True)
class Linear:
    weight: Tensor
    """[output, input], in the model's dtype. Storing it as tiles changes the speed by less than 2%."""

    @property
    def elements(self) -> int:
        return self.weight.numel()

    @property
    def nbytes(self) -> int:
        return self.weight.nbytes

    @classmethod
    def plain(cls, weights: WeightMap, name: str, outputs: int, inputs: int) -> Self:
        linear = cls._empty(weights, outputs, inputs)
        weights.map(name, linear.weight)
        return linear

    @classmethod
    def qkv(cls, weights: WeightMap, names: str, shape: ModelShape) -> Self:
        """The Q, K and V projections as one matrix. `names` has a {} for q, k and v."""
        linear = cls._empty(weights, sum(shape.qkv_sizes), shape.hidden_size)
        weights.map_qkv(names, linear.weight, shape.qkv_sizes, shape.head_dim)
        return linear

    @classmethod
    def gate_up(cls, weights: WeightMap, names: str | tuple[str, str], shape: ModelShape) -> Self:
        """From two tensors, or one that stacks them. Gate and up rows alternate, so a GEMM tile has both halves."""
        inner, width = shape.intermediate_size, shape.hidden_size
        linear = cls._empty(weights, 2 * inner, width)
        halves = linear.weight.view(inner, 2, width).transpose(0, 1)
        if isinstance(names, str):
            weights.targets[names] = Target((2 * inner, width), halves)
        else:
            for name, half in zip(names, halves, strict=True):
                weights.map(name, half)
        return linear

    @classmethod
    def _empty(cls, weights: WeightMap, outputs: int, inputs: int) -> Self:
        return cls(weights.allocate(outputs, inputs))
