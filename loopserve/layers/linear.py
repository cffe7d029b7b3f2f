"""The one owner of the format of weight matrices. Other layers hand `Linear.weight` to the GEMM kernels unread."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from math import prod
from operator import itemgetter, methodcaller
from typing import Self

import torch
from torch import Tensor

from loopserve.checkpoint.packed_weight import PackedWeight
from loopserve.checkpoint.quantization import INT4, MXFP8, NVFP4, Packing
from loopserve.layers.weights import Target, WeightMap, gate_up_rows, qkv_rows
from loopserve.ops import Matrix
from loopserve.ops.host_int8 import HAS_KERNEL, HostInt8Matrix
from loopserve.ops.packed import INT8, Codes, Format, PackedMatrix, panel_shape
from loopserve.ops.reference.int8 import quantize
from loopserve.planning.shapes import ModelShape

_CODES = {NVFP4.name: Codes.E2M1, MXFP8.name: Codes.E4M3, INT4: Codes.INT4}
_STORED_AT_ONCE = 2**24  # weights, so that a large matrix needs little spare memory on the device


@dataclass(frozen=True, kw_only=True)
class Int8Target(Target):
    """Quantises a tensor as it is stored. `view` has the index in `matrix` of each of its rows."""

    matrix: PackedMatrix

    def store(self, tensor: Tensor) -> None:
        matrix, device = self.matrix, self.matrix.panels.device
        rows, step = self._ordered(tensor).reshape(-1, matrix.inputs), max(1, _STORED_AT_ONCE // matrix.inputs)
        for outputs, part in zip(self.view.flatten().to(device).split(step), rows.split(step), strict=True):
            # Rounding to the model's dtype first gives the same result on every rank, whichever way the tensor came.
            matrix.store(outputs, *quantize(part.to(device, matrix.dtype)))


@dataclass(frozen=True, kw_only=True)
class PackedTarget(Target):
    """Takes a checkpoint's codes and scales as they are. `view` has the index in `matrix` of each of its rows."""

    matrix: PackedMatrix
    packing: Packing

    def store(self, tensor: Tensor) -> None:
        raise TypeError("a packed matrix takes only packed weights")

    def store_packed(self, weight: PackedWeight) -> None:
        weight, device = weight.with_rows(self._ordered).as_matrix(), self.matrix.panels.device
        outputs, step = self.view.flatten().to(device), max(1, _STORED_AT_ONCE // self.matrix.inputs)
        for start in range(0, len(outputs), step):
            part = weight.with_rows(itemgetter(slice(start, start + step))).with_rows(methodcaller("to", device))
            self.matrix.store(
                outputs[start : start + step], part.codes, part.scales, part.group_scales, part.zero_points
            )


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
    def fused(cls, weights: WeightMap, outputs: Mapping[str, int], inputs: int) -> Self:
        """Several tensors as one matrix, one below the other. `outputs` gives each one's rows."""
        sizes = list(outputs.values())
        return cls._named(weights, sum(sizes), inputs, lambda rows: dict(zip(outputs, rows.split(sizes), strict=True)))

    @classmethod
    def head(cls, weights: WeightMap, name: str, outputs: int, inputs: int) -> Self:
        """Packed only if the checkpoint's is. It is not read in every loop, and its errors go into the logits."""
        if weights.packing_of(name) is not None:
            return cls.plain(weights, name, outputs, inputs)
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
        """`views` divides the first dimension of a tensor among the checkpoint's names.

        A matrix has one format, so parts that differ in theirs are widened.
        """
        parts = views(torch.arange(outputs, device="cpu"))
        packings = {weights.packing_of(name) for name in parts}
        packing = packings.pop() if len(packings) == 1 else None
        if packing is None and not weights.int8:
            weights.map_rows(views(weight := weights.allocate(outputs, inputs)), inputs)
            return cls(weight)
        stored = INT8 if packing is None else Format(_CODES[packing.name], packing.group, packing.has_zero_points)
        kind, shape = PackedMatrix, panel_shape(stored, outputs, inputs, weights.dtype)
        if stored == INT8 and weights.on_host and HAS_KERNEL:
            kind, shape = HostInt8Matrix, HostInt8Matrix.panel_shape(outputs, inputs)
        panels = weights.allocate(*shape, dtype=torch.uint8)
        matrix = kind(stored, panels, weights.allocate(outputs, dtype=torch.float32), inputs, weights.dtype)
        target = Int8Target if packing is None else partial(PackedTarget, packing=packing)
        for name, rows in parts.items():
            weights.targets[name] = target((rows.numel(), inputs), rows, matrix=matrix)
        return cls(matrix)
