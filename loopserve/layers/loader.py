"""Checks named tensors against a model, and writes a rank's slice of each in place."""

import reprlib
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, chain
from math import prod
from typing import NamedTuple, TypeAlias, cast

import torch
from torch import Tensor

from loopserve.checkpoint import TensorFiles
from loopserve.checkpoint.packed_weight import PackedWeight
from loopserve.checkpoint.quantization import Packing
from loopserve.checkpoint.tensors import loading_progress
from loopserve.errors import CheckpointError, ConfigError
from loopserve.layers.linear import PackedTarget
from loopserve.layers.weights import Noise, Target

Weight: TypeAlias = Tensor | PackedWeight

_FLOAT_CODES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_COMPUTED = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached", "freqs_cis")


def some(names: Iterable[str]) -> str:
    """A few of the names, for a message."""
    listed = sorted(names)
    return ", ".join(listed[:3]) + (f" and {len(listed) - 3} more" if len(listed) > 3 else "")


def dtype_of(weight: Weight) -> torch.dtype | Packing:
    return weight.packing if isinstance(weight, PackedWeight) else weight.dtype


class Slice(NamedTuple):
    """A rank's part of a checkpoint tensor."""

    dimension: int
    spans: Sequence[tuple[int, int]]
    """The start and length of each piece."""

    def of(self, tensor: Weight) -> Weight:
        if isinstance(tensor, PackedWeight):
            divides_inputs = self.dimension == len(tensor.shape) - 1
            return tensor.with_inputs(*self.spans[0]) if divides_inputs else tensor.with_rows(self._cut)
        return self._cut(tensor.detach())

    def _cut(self, tensor: Tensor) -> Tensor:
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
        self.packings = {name: target.packing for name, target in targets.items() if isinstance(target, PackedTarget)}
        for name in sorted(self.packings.keys() & self.stored.keys()):
            inputs, packing = self.stored[name].shape[-1], self.packings[name]
            if inputs != targets[name].shape[-1] and inputs % packing.group:
                raise ConfigError(
                    f"tensor_parallel_size leaves each rank {inputs} inputs of {name}, but {packing.name} weights "
                    f"can be divided only at multiples of {packing.group}: use fewer tensor ranks"
                )

    def resolve(self, name: object, shape: tuple[int, ...], dtype: object) -> str | None:
        """The name of the weight that such a tensor replaces, or None for a buffer that is computed instead.

        For a packed weight, `dtype` is its `Packing`.
        """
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
        if (packing := self.packings.get(target)) is not None:
            if dtype != packing:
                raise CheckpointError(
                    f"the engine holds {target} as {packing}, and does not round other weights to that. Pass the "
                    "folder of a checkpoint in the same format, or start a new engine for other weights or an adapter."
                )
        elif dtype not in _FLOAT_CODES.values():
            raise CheckpointError(f"the tensor {name!r} is {dtype}: quantised and integer weights are not supported")
        return target

    def check_files(self, files: TensorFiles, *, whole: bool) -> None:
        dtypes: dict[str, object] = {name: _FLOAT_CODES.get(dtype, dtype) for name, dtype in files.dtypes.items()}
        dtypes |= {name: files.packed[name].packing for name in self.packings.keys() & files.packed.keys()}
        found = {self.resolve(name, shape, dtypes[name]) for name, shape in files.shapes.items()}
        if whole and (missing := self.targets.keys() - found):
            raise CheckpointError(f"the checkpoint lacks {some(missing)}")

    def read(self, files: TensorFiles, progress: bool = False) -> Iterator[tuple[str, Weight]]:
        """The weights of checked files. Those that the model keeps packed are not widened."""
        if not (packed := {name: source for name, source in files.packed.items() if name in self.packings}):
            yield from files.read(progress)
            return
        sizes = {name: prod(shape) * 2 for name, shape in files.shapes.items()}  # an estimate, for the progress bar
        sizes |= {name: prod(files.shapes[name]) * source.packing.bits // 8 for name, source in packed.items()}
        plain: Iterator[tuple[str, Weight]] = files.read(only=files.shapes.keys() - packed.keys())
        with loading_progress(sum(sizes.values()), progress) as advance:
            for name, weight in chain(plain, ((name, source.read()) for name, source in packed.items())):
                yield name, weight
                advance(sizes[name])

    def write(self, name: str, tensor: Weight, written: set[str]) -> None:
        """Write one tensor and note it in `written`. An alias gives way to a tensor under the weight's own name."""
        target = self.resolve(name, tuple(tensor.shape), dtype_of(tensor))
        if target is not None and (target == name or target not in written):
            if target in self.stored:
                self.store(target, self.slices[target].of(tensor))
            written.add(target)

    def store(self, name: str, part: Weight) -> None:
        """Write this rank's slice of a weight."""
        if isinstance(target := self.stored[name], PackedTarget):
            target.store_packed(cast(PackedWeight, part))
        else:
            target.store(cast(Tensor, part))

    def random(self, device: torch.device, seed: int = 0) -> Iterator[tuple[str, Weight]]:
        generator = torch.Generator(device)
        for name, target in self.targets.items():
            shape = target.shape
            mean, spread = target.noise or (Noise(1, 0.1) if len(shape) == 1 else Noise(0, shape[-1] ** -0.5))
            generator.manual_seed(zlib.crc32(name.encode(), seed))
            if name in self.packings:
                yield name, PackedWeight.random(self.packings[name], shape, spread, generator)
            else:
                noise = torch.randn(shape, generator=generator, dtype=torch.float32, device=device)
                yield name, noise.mul_(spread).add_(mean)
