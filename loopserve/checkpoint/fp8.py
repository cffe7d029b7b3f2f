"""FP8 weights, multiplied by their scales as they are read."""

from collections.abc import Container, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from loopserve.checkpoint.quantization import scale_blocks
from loopserve.checkpoint.tensors import FLOATS, TensorFiles
from loopserve.errors import CheckpointError

if TYPE_CHECKING:
    from torch import Tensor

WEIGHT_SCALES = ".weight_scale", ".weight_scale_inv"
"""Both kinds of scale multiply the weight, although one is named as an inverse."""
_ACTIVATION_SCALES = tuple(f".{of}_scale" for of in ("input", "output", "activation", "q", "k", "v", "kv", "prob"))
_FP8 = "F8_E4M3", "F8_E5M2"


class WidenedFiles(TensorFiles):
    """The same tensors, but FP8 weights come in float32, and no scale is listed."""

    def __init__(self, files: TensorFiles, config: Mapping[str, Any]) -> None:
        self._files, self._blocks = files, scale_blocks(config)
        self._scales = {name: self._scale_of(name) for name, dtype in files.dtypes.items() if dtype in _FP8}
        self._block_sizes = {name: self._block_size(name, scale) for name, scale in self._scales.items()}
        hidden = set(self._scales.values())
        if stray := [name for name in files.shapes if name.endswith(WEIGHT_SCALES) and name not in hidden]:
            weight = stray[0].rpartition("_scale")[0]
            raise CheckpointError(
                f"the tensor {stray[0]!r} is a scale, but {weight} is {files.dtypes.get(weight, 'missing')}: "
                "of quantised weights, only FP8 is supported"
            )
        if self._scales or config.get("quantization_config"):  # activations and KV are never rounded to FP8 here
            hidden.update(name for name in files.shapes if name.endswith(_ACTIVATION_SCALES))
        self.shapes = {name: shape for name, shape in files.shapes.items() if name not in hidden}
        self.dtypes = {name: "F32" if name in self._scales else files.dtypes[name] for name in self.shapes}

    def read(self, progress: bool = False, only: Container[str] | None = None) -> Iterator[tuple[str, "Tensor"]]:
        """The scales are read first, since one may be in another shard than its weight."""
        wanted = {name for name in self.shapes if only is None or name in only}
        needed = {scale for name, scale in self._scales.items() if name in wanted}
        scales = dict(self._files.read(False, needed)) if needed else {}
        for name, tensor in self._files.read(progress, wanted):
            yield name, self._widen(name, tensor, scales[self._scales[name]]) if name in self._scales else tensor

    def _scale_of(self, weight: str) -> str:
        names = [weight.removesuffix(".weight") + ending for ending in WEIGHT_SCALES]
        found = [name for name in names if name in self._files.shapes]
        if len(found) != 1:
            problem = "has both" if found else "has neither"
            raise CheckpointError(f"the FP8 tensor {weight!r} needs {' or '.join(names)}, and the checkpoint {problem}")
        if (dtype := self._files.dtypes[found[0]]) not in FLOATS:
            raise CheckpointError(f"the scale {found[0]!r} is {dtype}, as in MXFP8, which is not supported")
        return found[0]

    def _block_size(self, weight: str, scale: str) -> tuple[int, int]:
        """The rows and columns that share a scale. The last block in each direction may be smaller."""
        shape, found = self._files.shapes[weight], self._files.shapes[scale]
        if len(shape) != 2 or 0 in shape:
            raise CheckpointError(f"the FP8 tensor {weight!r} has shape {list(shape)}, but must be a matrix")
        grids = []
        for block in self._blocks:
            rows, columns = (min(size or whole, whole) for size, whole in zip(block, shape, strict=True))
            grids.append(grid := (-(-shape[0] // rows), -(-shape[1] // columns)))
            if (*found, 1, 1)[: max(len(found), 2)] == grid:  # a scale may lack trailing dimensions of one
                return rows, columns
        wanted = " or ".join(str(list(grid)) for grid in dict.fromkeys(grids))
        raise CheckpointError(
            f"the scale {scale!r} has shape {list(found)}, but its weight of shape {list(shape)} needs {wanted}"
        )

    def _widen(self, name: str, weight: "Tensor", scale: "Tensor") -> "Tensor":
        if not scale.isfinite().all():
            raise CheckpointError(f"the scale {self._scales[name]!r} holds NaN or infinity")
        (rows, columns), wide = self._block_sizes[name], weight.float()
        by_row = scale.float().reshape(-(-len(wide) // rows), -1).repeat_interleave(rows, 0)[: len(wide)]
        for part, factors in zip(wide.split(columns, 1), by_row.split(1, 1), strict=True):
            part.mul_(factors)
        return wide
