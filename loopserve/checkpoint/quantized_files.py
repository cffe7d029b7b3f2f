"""A checkpoint's tensors, with each quantised weight as one tensor and without any scales."""

from collections.abc import Container, Iterator, Mapping
from functools import partial
from typing import Any

from torch import Tensor

from loopserve.checkpoint.packed_weight import PackedWeight
from loopserve.checkpoint.quantization import read_quantization
from loopserve.checkpoint.quantized_tensors import PackedTensors, quantized_tensors
from loopserve.checkpoint.tensors import PackedSource, TensorFiles
from loopserve.errors import CheckpointError

WEIGHT_SCALES = "weight_scale", "weight_scale_inv", "weight_scale_2", "weight_global_scale"
_UNUSED = (  # activations and KV are never rounded to the checkpoint's formats, and the model knows each weight's shape
    *(f".{of}_scale" for of in ("input", "input_global", "output", "activation", "q", "k", "v", "kv", "prob")),
    ".weight_shape",
)


class QuantizedFiles(TensorFiles):
    """`read` gives quantised weights in float32. Those in `packed` can also be read as they are stored."""

    def __init__(self, files: TensorFiles, config: Mapping[str, Any]) -> None:
        self._files, quantization = files, read_quantization(config)
        found = (quantized_tensors(files, stored, quantization) for stored in files.shapes)
        self._weights = {weight.stored: weight for weight in found if weight is not None}
        hidden = {name for weight in self._weights.values() for name in weight.scales}
        if stray := [name for name in files.shapes if name.endswith(WEIGHT_SCALES) and name not in hidden]:
            name = stray[0][: stray[0].rindex("weight")] + "weight"
            dtype = files.dtypes.get(name) or files.dtypes.get(name + "_packed", "missing")
            raise CheckpointError(
                f"the tensor {stray[0]!r} is a scale, but {name} is {dtype}: no supported format has that pair"
            )
        if self._weights or config.get("quantization_config"):
            hidden.update(name for name in files.shapes if name.endswith(_UNUSED))
        self.shapes, self.dtypes, packed = {}, {}, {}
        for stored in (name for name in files.shapes if name not in hidden):
            if (weight := self._weights.get(stored)) is None:
                self.shapes[stored], self.dtypes[stored] = files.shapes[stored], files.dtypes[stored]
                continue
            if weight.name != stored and weight.name in files.shapes:
                raise CheckpointError(f"the checkpoint has both {weight.name} and {stored}")
            self.shapes[weight.name], self.dtypes[weight.name] = weight.shape, "F32"
            if isinstance(weight, PackedTensors):
                packed[weight.name] = PackedSource(weight.packing, partial(self._read_packed, weight))
        self.packed = packed

    def read(self, progress: bool = False, only: Container[str] | None = None) -> Iterator[tuple[str, Tensor]]:
        """The scales are read first, since one may be in another shard than its weight."""
        wanted = {name for name in self.shapes if only is None or name in only}
        weights = {stored: weight for stored, weight in self._weights.items() if weight.name in wanted}
        scale_names = {name for weight in weights.values() for name in weight.scales}
        scales = dict(self._files.read(False, scale_names)) if scale_names else {}
        for stored, tensor in self._files.read(progress, wanted | weights.keys()):
            if weight := weights.get(stored):
                yield weight.name, weight.widen({stored: tensor} | {name: scales.pop(name) for name in weight.scales})
            else:
                yield stored, tensor

    def _read_packed(self, weight: PackedTensors) -> PackedWeight:
        return weight.gather(dict(self._files.read(False, {weight.stored, *weight.scales})))
