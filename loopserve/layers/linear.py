"""The one owner of the format of weight matrices. Other layers hand `Linear.weight` to the GEMM kernels unread."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Self

import torch
from torch import Tensor

from loopserve.layers.weights import Target, WeightMap, gate_up_rows, qkv_rows
from loopserve.ops import Matrix
from loopserve.ops.packed import INT8, PackedMatrix, panel_shape
from loopserve.ops.reference.int8 import quantize
from loopserve.planning.shapes import ModelShape


@dataclass(frozen=True, kw_only=True)
class Int8Target(Target):
    """Quantises a tensor as it is stored. `view` has the index in `matrix` of each of its rows."""

    matrix: PackedMatrix

    def store(self, tensor: Tensor) -> None:
        matrix, device = self.matrix, self.matrix.panels.device
        # Rounding to the model's dtype first gives the same result on every rank, whichever way the tensor came.
        rounded = self._ordered(tensor).reshape(self.shape).to(device, matrix.dtype)
        matrix.store(self.view.flatten().to(device), *quantize(rounded))


@dataclass(frozen=True)
class Linear:
    weight: Matrix
    """[output, input]. In 16 bits, storing it as tiles changes the speed by less than 2%."""
    gains: Tensor | None = None
    """A factor for each output, in a head or in an MLP's input. It is a weight of its own, and is never quantised."""

    @property
    def elements(self) -> int:
        return prod(self.weight.shape)

    @property
    def nbytes(self) -> int:
        return self.weight.nbytes

    def rows(self, start: int, stop: int) -> Tensor:
        """The weights of some outputs, in float32."""
        if isinstance(self.weight, PackedMatrix):
            return self.weight.widen(start, stop)
        return self.weight[start:stop].float()

    @classmethod
    def plain(cls, weights: WeightMap, name: str, outputs: int, inputs: int) -> Self:
        return cls._named(weights, outputs, inputs, lambda rows: {name: rows})

    @classmethod
    def head(cls, weights: WeightMap, name: str, outputs: int, inputs: int) -> Self:
        """Never quantised: it is read once for a token and not once for a loop, and its errors go into the logits."""
        return cls(weights.tensor(name, outputs, inputs))

    @classmethod
    def qkv(cls, weights: WeightMap, names: str, shape: ModelShape) -> Self:
        """The projections of Q, any gate, K and V as one matrix. `names` has a {} for q, gate, k and v."""
        return cls._named(weights, sum(shape.qkv_sizes), shape.hidden_size, lambda rows: qkv_rows(rows, names, shape))

    @classmethod
    def stacked_qkv(cls, weights: WeightMap, name: str, shape: ModelShape, pairs_adjacent: bool = False) -> Self:
        """As `qkv`, from one tensor that stacks the three. `pairs_adjacent` says that its RoPE pairs neighbours."""
        rows = torch.arange(sum(shape.qkv_sizes), device="cpu")
        places = torch.cat([part.flatten() for part in qkv_rows(rows, "{}", shape).values()])
        linear = cls.plain(weights, name, len(rows), shape.hidden_size)
        weights.describe(name, order=None if pairs_adjacent else places.argsort(), sections=shape.qkv_sizes)
        return linear

    @classmethod
    def gate_up(cls, weights: WeightMap, names: str | tuple[str, str], shape: ModelShape) -> Self:
        linear = cls._named(weights, 2 * shape.intermediate_size, shape.hidden_size, partial(gate_up_rows, names=names))
        if isinstance(names, str):
            weights.describe(names, sections=(shape.intermediate_size,) * 2)
        return linear

    @classmethod
    def _named(
        cls, weights: WeightMap, outputs: int, inputs: int, views: Callable[[Tensor], Mapping[str, Tensor]]
    ) -> Self:
        """`views` divides the first dimension of a tensor among the checkpoint's names."""
        if not weights.int8:
            weights.map_rows(views(weight := weights.allocate(outputs, inputs)), inputs)
            return cls(weight)
        panels = weights.allocate(*panel_shape(INT8, outputs, inputs, weights.dtype), dtype=torch.uint8)
        matrix = PackedMatrix(INT8, panels, weights.allocate(outputs, dtype=torch.float32), inputs, weights.dtype)
        for name, rows in views(torch.arange(outputs, device="cpu")).items():
            weights.targets[name] = Int8Target((rows.numel(), inputs), rows, matrix=matrix)
        return cls(matrix)
