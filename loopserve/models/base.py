"""What the tick needs from a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from loopserve.config import ModelShape
from loopserve.ops import Ops
from loopserve.ops.state import Batch

Allocate: TypeAlias = Callable[[tuple[int, ...], torch.dtype], Tensor]


class Target(NamedTuple):
    """Where a checkpoint tensor of `shape` is stored. `view` has the same elements in the same order."""

    shape: tuple[int, ...]
    view: Tensor


class Model(ABC):
    shape: ModelShape
    exit_threshold: float
    """The checkpoint's default."""
    aliases: Mapping[str, str]
    """Names that a checkpoint may also hold, each for the same tensor as another name."""

    @abstractmethod
    def __init__(self, config: Mapping[str, Any]) -> None:
        """Read config.json, and refuse what is not supported."""

    @abstractmethod
    def place_weights(self, allocate: Allocate, dtype: torch.dtype) -> dict[str, Target]:
        """Allocate the weights, unwritten, and say where each checkpoint tensor goes."""

    @abstractmethod
    def frequencies(self) -> Tensor:
        """RoPE's angle per position for each pair of channels, in float32."""

    @abstractmethod
    def device_threshold(self, threshold: float) -> float:
        """A request's exit threshold as the exit decision takes it."""

    @abstractmethod
    def loop(self, ops: Ops, batch: Batch) -> None:
        """Run one loop of every row, leaving its state in `batch.hidden` and any gate's logit in `batch.gate`."""

    @abstractmethod
    def head(self, ops: Ops, batch: Batch) -> None:
        """Fill `batch.logits` for the picks."""
