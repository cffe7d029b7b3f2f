"""A model without the layers that only repeat earlier ones. Its tick compiles and loads all of the model's kernels."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import fields, is_dataclass, replace
from itertools import pairwise

from torch import Tensor

from loopserve.layers.block import Block
from loopserve.models.loop_spec import LoopSpec


def abridged(spec: LoopSpec) -> LoopSpec:
    """Only for ticks without rows."""
    stages = [replace(stage, blocks=_first_blocks(stage.blocks)) for stage in spec.stages]
    return replace(spec, stages=stages, is_abridged=True)


def _first_blocks(blocks: Sequence[Block]) -> Sequence[Block]:
    """The shortest start of `blocks` that launches the same kernels."""
    kinds = [_kind(block) for block in blocks]
    wanted = _variety(kinds)
    return next(blocks[:count] for count in range(len(blocks) + 1) if _variety(kinds[:count]) == wanted)


def _variety(kinds: Sequence[Hashable]) -> object:
    """A block's kernels also depend on its neighbours.

    Each kind counts twice, since Triton specialises on alignment, and the first layer's KV is always aligned.
    """
    return set(pairwise(kinds)), kinds[-1:], Counter(kinds) & Counter(2 * list(set(kinds)))


def _kind(part: object) -> Hashable:
    """All that a block holds, apart from its tensors' values and its index among the layers."""
    if isinstance(part, Tensor):
        return part.shape, part.stride(), part.dtype
    if is_dataclass(part):
        values = tuple(getattr(part, field.name) for field in fields(part) if field.name != "layer")
        return _kind((id(type(part)), *values))
    if isinstance(part, tuple):
        return tuple(map(_kind, part))
    return part if isinstance(part, int | float | str) else id(part)
