"""The tensors that make up one quantised weight, in each format: their names, shapes and valid values."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from math import prod

import torch
from torch import Tensor

from loopserve.checkpoint.layout import MODELOPT_CONFIG
from loopserve.checkpoint.packed_weight import PackedWeight, nibbles
from loopserve.checkpoint.quantization import INT4, MXFP8, NVFP4, Block, Packing, Quantization
from loopserve.checkpoint.tensors import FLOATS, TensorFiles
from loopserve.errors import CheckpointError

_FP8 = "F8_E4M3", "F8_E5M2"
_EXPONENTS = "U8", "F8_E8M0"
_E4M3_NAN, _E8M0_NAN, _E8M0_BIAS = 0x7F, 0xFF, 127
_TENSOR_SCALES = (  # of NVFP4: the endings of the tensor that multiplies the weight, and of the one that divides it
    ("_scale_2", None),  # modelopt
    (None, "_global_scale"),  # compressed-tensors
    ("_amax", "_outer_scale_denominator"),  # Inkling's experts
)


class QuantizedTensors(ABC):
    """Checks the headers of one weight's tensors when it is made, and their values when they are read."""

    shape: tuple[int, ...]

    def __init__(self, files: TensorFiles, stored: str) -> None:
        self._files, self.stored = files, stored
        self.name = stored.removesuffix("_packed")
        self.scales: list[str] = []
        """The names of the weight's other tensors."""

    @abstractmethod
    def widen(self, tensors: Mapping[str, Tensor]) -> Tensor:
        """The weight in float32, given `stored` and `scales`."""


class Fp8Tensors(QuantizedTensors):
    def __init__(self, files: TensorFiles, stored: str, blocks: Sequence[Block]) -> None:
        super().__init__(files, stored)
        # Both kinds of scale multiply the weight, although one is named as an inverse.
        names = [stored + "_scale", stored + "_scale_inv"]
        self.shape, self.scales = files.shapes[stored], [name for name in names if name in files.shapes]
        if len(self.scales) != 1:
            problem = "has both" if self.scales else "has neither"
            raise CheckpointError(f"the FP8 tensor {stored!r} needs {' or '.join(names)}, and the checkpoint {problem}")
        if (dtype := files.dtypes[self.scales[0]]) not in FLOATS:
            raise CheckpointError(f"the scale {self.scales[0]!r} is {dtype}, but FP8 needs one of {', '.join(FLOATS)}")
        self._block = self._block_size(blocks)

    def widen(self, tensors: Mapping[str, Tensor]) -> Tensor:
        (rows, columns), wide = self._block, tensors[self.stored].float()
        scale = _finite(tensors, self.scales[0])
        by_row = scale.reshape(-(-len(wide) // rows), -1).repeat_interleave(rows, 0)[: len(wide)]
        for part, factors in zip(wide.split(columns, 1), by_row.split(1, 1), strict=True):
            part.mul_(factors)
        return wide

    def _block_size(self, blocks: Sequence[Block]) -> tuple[int, int]:
        """The rows and columns that share a scale. The last block in each direction may be smaller."""
        shape, found = self.shape, self._files.shapes[self.scales[0]]
        if len(shape) != 2 or 0 in shape:
            raise CheckpointError(f"the FP8 tensor {self.stored!r} has shape {list(shape)}, but must be a matrix")
        grids = []
        for block in blocks:
            rows, columns = (min(size or whole, whole) for size, whole in zip(block, shape, strict=True))
            grids.append(grid := (-(-shape[0] // rows), -(-shape[1] // columns)))
            if (*found, 1, 1)[: max(len(found), 2)] == grid:  # a scale may lack trailing dimensions of one
                return rows, columns
        raise _wrong_shape(self.scales[0], found, shape, grids)


class PackedTensors(QuantizedTensors):
    packing: Packing

    def __init__(
        self, files: TensorFiles, stored: str, kind: str, inputs_each: int, allowed: Sequence[Packing]
    ) -> None:
        """Each element of `stored` has `inputs_each` codes. `allowed` are the formats that the config states."""
        super().__init__(files, stored)
        self._kind, self._allowed = kind, [packing for packing in allowed if packing.name == kind]
        if not self._allowed:
            raise CheckpointError(
                f"the tensor {stored!r} is stored as {kind}, which quantization_config does not state. "
                f"That is read from config.json, or else from {MODELOPT_CONFIG}."
            )
        if len(shape := files.shapes[stored]) not in (2, 3) or 0 in shape:
            raise CheckpointError(f"the {kind} tensor {stored!r} has shape {list(shape)}, but must be a matrix")
        if (order := self.name + "_g_idx") in files.shapes:
            raise CheckpointError(f"the tensor {order!r} scatters groups by activation order, which is not supported")
        self.shape = *shape[:-1], shape[-1] * inputs_each

    @abstractmethod
    def gather(self, tensors: Mapping[str, Tensor]) -> PackedWeight:
        """The weight, still packed, given `stored` and `scales`."""

    def widen(self, tensors: Mapping[str, Tensor]) -> Tensor:
        return self.gather(tensors).widen()

    def _grid(self, group: int) -> tuple[int, ...]:
        """The shape of the group scales."""
        return *self.shape[:-1], -(-self.shape[-1] // group) if group else 1

    def _require(self, ending: str, dtypes: Collection[str], shapes: Sequence[tuple[int, ...]]) -> str:
        """Checks one of the weight's other tensors, and adds it to `scales`."""
        if (name := self.name + ending) not in self._files.shapes:
            raise CheckpointError(f"the {self._kind} tensor {self.stored!r} needs {name}, which the checkpoint lacks")
        if (dtype := self._files.dtypes[name]) not in dtypes:
            raise CheckpointError(f"the tensor {name!r} is {dtype}, but {self._kind} needs {' or '.join(dtypes)}")
        if self._files.shapes[name] not in shapes:
            raise _wrong_shape(name, self._files.shapes[name], self.shape, shapes)
        self.scales.append(name)
        return name


class Nvfp4Tensors(PackedTensors):
    packing = NVFP4

    def __init__(self, files: TensorFiles, stored: str, allowed: Sequence[Packing]) -> None:
        super().__init__(files, stored, NVFP4.name, 2, allowed)
        self._require("_scale", ["F8_E4M3"], [self._grid(NVFP4.group)])
        present = (pair for pair in _TENSOR_SCALES if any(f"{self.name}{end}" in files.shapes for end in pair if end))
        shapes = [(), (1,), self.shape[:-2], (*self.shape[:-2], 1)]  # one scale, or one for each expert
        self._factor, self._divisor = (
            ending and self._require(ending, FLOATS, shapes)
            for ending in next(present, _TENSOR_SCALES[stored != self.name])
        )

    def gather(self, tensors: Mapping[str, Tensor]) -> PackedWeight:
        group_scales, scale = _finite(tensors, self.scales[0]), torch.ones(1)
        if self._factor:
            scale = _finite(tensors, self._factor).flatten()
        if self._divisor:
            scale = scale / _finite(tensors, self._divisor).flatten()
            if not scale.isfinite().all():
                raise CheckpointError(f"the scale {self._divisor!r} holds zero, but the weight is divided by it")
        for name in self.scales:
            if (tensors[name].float() < 0).any():
                raise CheckpointError(f"the scale {name!r} holds a negative number")
        scales = scale[:, None].expand(prod(self.shape[:-2]), self.shape[-2]).reshape(self.shape[:-1])
        return PackedWeight(NVFP4, tensors[self.stored], scales, group_scales.abs_())  # without negative zeros


class Mxfp8Tensors(PackedTensors):
    packing = MXFP8

    def __init__(self, files: TensorFiles, stored: str, allowed: Sequence[Packing]) -> None:
        super().__init__(files, stored, MXFP8.name, 1, allowed)
        self._require("_scale", _EXPONENTS, [self._grid(MXFP8.group)])

    def gather(self, tensors: Mapping[str, Tensor]) -> PackedWeight:
        data, exponents = tensors[self.stored].view(torch.uint8), tensors[self.scales[0]].view(torch.uint8)
        if exponents.max() == _E8M0_NAN:
            raise CheckpointError(f"the scale {self.scales[0]!r} holds NaN")
        if (data & _E4M3_NAN).max() == _E4M3_NAN:  # the kernels would take it for a number
            raise CheckpointError(f"the tensor {self.stored!r} holds NaN")
        return PackedWeight(MXFP8, data, torch.ones(self.shape[:-1]), (exponents.float() - _E8M0_BIAS).exp2())


class Int4Tensors(PackedTensors):
    def __init__(self, files: TensorFiles, stored: str, allowed: Sequence[Packing]) -> None:
        super().__init__(files, stored, INT4, 8, allowed)
        # Groups divide the inputs exactly, unless there is only one. So the scales' shape tells their size.
        inputs = self.shape[-1]
        fitting = [each for each in self._allowed if not 0 < each.group < inputs or inputs % each.group == 0]
        if not fitting:
            raise CheckpointError(f"the tensor {stored!r} has {inputs} inputs, which its group_size does not divide")
        grid = files.shapes[self._require("_scale", FLOATS, [self._grid(each.group) for each in fitting])]
        matching = [each for each in fitting if self._grid(each.group) == grid]
        has_zero_points = self.name + "_zero_point" in files.shapes
        stated = next((each for each in matching if each.has_zero_points == has_zero_points), matching[0])
        if stated.has_zero_points:  # eight outputs share an integer
            self._require("_zero_point", ["I32"], [(*grid[:-2], -(-grid[-2] // 8), grid[-1])])
        self.packing, self._group = stated.in_engine, stated.group or inputs

    def gather(self, tensors: Mapping[str, Tensor]) -> PackedWeight:
        groups, zero_points = torch.arange(0, self.shape[-1], self.packing.group) // self._group, None
        if self.packing.has_zero_points:
            zero_points = nibbles(tensors[self.scales[1]].mT).mT[..., : self.shape[-2], groups]
        data, group_scales = tensors[self.stored].view(torch.uint8), _finite(tensors, self.scales[0])[..., groups]
        return PackedWeight(self.packing, data, torch.ones(self.shape[:-1]), group_scales, zero_points)


def quantized_tensors(files: TensorFiles, stored: str, quantization: Quantization) -> QuantizedTensors | None:
    """The weight whose codes are in the tensor `stored`, or None if that tensor holds no codes."""
    dtype, name = files.dtypes[stored], stored.removesuffix("_packed")
    if name.endswith("_scale"):
        return None
    if dtype == "F8_E4M3" and files.dtypes.get(name + "_scale", files.dtypes.get(name + "_scale_inv")) in _EXPONENTS:
        return Mxfp8Tensors(files, stored, quantization.packings)
    if dtype in _FP8:
        return Fp8Tensors(files, stored, quantization.blocks)
    if dtype == "U8" and name.endswith("weight"):
        return Nvfp4Tensors(files, stored, quantization.packings)
    if dtype == "I32" and name != stored:
        return Int4Tensors(files, stored, quantization.packings)
    return None


def _finite(tensors: Mapping[str, Tensor], name: str) -> Tensor:
    if not (scale := tensors[name].float()).isfinite().all():
        raise CheckpointError(f"the scale {name!r} holds NaN or infinity")
    return scale


def _wrong_shape(
    name: str, found: Sequence[int], weight: Sequence[int], shapes: Sequence[tuple[int, ...]]
) -> CheckpointError:
    wanted = " or ".join(str(list(shape)) for shape in dict.fromkeys(shapes))
    return CheckpointError(
        f"the tensor {name!r} has shape {list(found)}, but its weight of shape {list(weight)} needs {wanted}"
    )
