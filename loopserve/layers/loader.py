"""Checks named tensors against a model, and writes a rank's slice of each in place."""

import reprlib
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from loopserve.checkpoint import TensorFiles
from loopserve.errors import CheckpointError
from loopserve.layers.weights import Noise, Target

_FLOAT_CODES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_COMPUTED = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached", "freqs_cis")


def some(names: Iterable[str]) -> str:
    """A few of the names, for a message."""
    listed = sorted(names)
    return ", ".join(listed[:3]) + (f" and {len(listed) - 3} more" if len(listed) > 3 else "")


class Slice(NamedTuple):
    """A rank's part of a checkpoint tensor."""

    dimension: int
    spans: Sequence[tuple[int, int]]
    """The start and length of each piece."""

    def of(self, tensor: Tensor) -> Tensor:
        pieces = [tensor.narrow(self.dimension, start, length) for start, length in self.spans]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, self.dimension)


def _slice(whole: Target, part: Target, tp_rank: int) -> Slice:
    """At most one dimension is narrower than in the whole model."""
    dimension = next((at for at, size in enumerate(part.shape) if size != whole.shape[at]), None)
    if dimension is None:
        return Slice(0, [(0, whole.shape[0])])
    starts, lengths = accumulate(whole.sections, initial=0), part.sections or [part.shape[dimension]]
    return Slice(
        dimension, [(start + tp_rank * length, length) for start, length in zip(starts, lengths, strict=False)]
    )


class WeightLoader:
    def __init__(
        self,
        targets: Mapping[str, Target],
        aliases: Mapping[str, str],
        stored: Mapping[str, Target] | None = None,
        tp_rank: int = 0,
    ) -> None:
        """`targets` are those of the whole model, and `stored` the parts that this rank stores, if not all."""
        self.targets, self._aliases, self.stored = targets, aliases, targets if stored is None else stored
        self.slices = {name: _slice(targets[name], target, tp_rank) for name, target in self.stored.items()}

    def resolve(self, name: object, shape: tuple[int, ...], dtype: object) -> str | None:
        """The name of the weight that such a tensor replaces, or None for a buffer that is computed instead."""
        if isinstance(name, str) and name.endswith(_COMPUTED):
            return None
        target = self._aliases.get(name, name) if isinstance(name, str) else None
        if target is None or target not in self.targets:
            shown = repr(name[:200]) if isinstance(name, str) else reprlib.repr(name)
            raise CheckpointError(f"the tensor {shown} is no part of the model that config.json describes")
        if shape != self.targets[target].shape:
            raise CheckpointError(
                f"the tensor {name!r} has shape {list(shape)}, but the model needs {list(self.targets[target].shape)}"
            )
        if dtype not in _FLOAT_CODES.values():
            raise CheckpointError(f"the tensor {name!r} is {dtype}: quantised and integer weights are not supported")
        return target

    def check_files(self, files: TensorFiles, *, whole: bool) -> None:
        found = {
            self.resolve(name, shape, _FLOAT_CODES.get(files.dtypes[name], files.dtypes[name]))
            for name, shape in files.shapes.items()
        }
        if whole and (missing := self.targets.keys() - found):
            raise CheckpointError(f"the checkpoint lacks {some(missing)}")

    def write(self, name: str, tensor: Tensor, written: set[str]) -> None:
        """Write one tensor and note it in `written`. An alias gives way to a tensor under the weight's own name."""
        target = self.resolve(name, tuple(tensor.shape), tensor.dtype)
        if target is not None and (target == name or target not in written):
            if target in self.stored:
                self.stored[target].store(self.slices[target].of(tensor.detach()))
            written.add(target)

    def random(self, device: torch.device, seed: int = 0) -> Iterator[tuple[str, Tensor]]:
        generator = torch.Generator(device)
        for name, target in self.targets.items():
            shape = target.shape
            mean, spread = target.noise or (Noise(1, 0.1) if len(shape) == 1 else Noise(0, shape[-1] ** -0.5))
            generator.manual_seed(zlib.crc32(name.encode(), seed))
            yield name, torch.randn(shape, generator=generator, dtype=torch.float32, device=device) * spread + mean
