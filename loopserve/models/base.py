"""What the tick needs from a model."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from loopserve.config import ModelShape
from loopserve.errors import ConfigError
from loopserve.models.placer import Allocate, Placer, Target
from loopserve.ops import Ops
from loopserve.ops.state import DeviceState, ExitRule


class WeightCounts(NamedTuple):
    """Elements of the matrices, by how often a token needs them."""

    loop: int
    outer: int
    """A prelude and a coda."""
    head: int


class Shard(NamedTuple):
    """The part of a model that one rank holds."""

    ways: int = 1
    """It has this fraction of the heads and the MLP in each of its layers."""
    stage: int = 0
    stages: int = 1
    leads: bool = True
    """Whether it has what stands outside the layers: embedding, last norm, gate and head."""


class Model(ABC):
    exit_rule: ClassVar[ExitRule] = ExitRule.NONE
    stop_tokens: ClassVar[frozenset[int]] = frozenset()
    """Tokens that end a text although the checkpoint's files may not say so."""
    assistant_role: ClassVar[str] = "assistant"
    """What the chat template calls the assistant."""

    shape: ModelShape
    exit_threshold: float = 1.0
    """The checkpoint's default."""
    aliases: Mapping[str, str]
    """Names that a checkpoint may also hold, each for the same tensor as another name."""

    @abstractmethod
    def __init__(self, config: Mapping[str, Any]) -> None:
        """Read config.json, and refuse what is not supported."""

    def narrow(self, shard: Shard) -> None:
        """Become one rank's part, before any weights are placed."""
        raise ConfigError(
            f"{type(self).__name__} models cannot be sharded: leave tensor_parallel_size and pipeline_parallel_size "
            "at 1, and use replicas for more throughput"
        )

    def place_weights(self, allocate: Allocate, dtype: torch.dtype) -> dict[str, Target]:
        """Allocate the weights, unwritten, and say where each checkpoint tensor goes."""
        placer = Placer(allocate, dtype)
        self._place(placer)
        return placer.targets

    @abstractmethod
    def _place(self, placer: Placer) -> None: ...

    @abstractmethod
    def weight_counts(self) -> WeightCounts:
        """Of the placed weights."""

    @abstractmethod
    def frequencies(self) -> Tensor:
        """RoPE's angle per position for each pair of channels, in float32."""

    @abstractmethod
    def loop(self, ops: Ops, state: DeviceState) -> None:
        """Run one loop of every row, leaving its state in `state.hidden` and what `exit_rule` reads in `state.gate`."""

    @abstractmethod
    def head(self, ops: Ops, state: DeviceState) -> None:
        """Finish the rows that end, and fill `state.logits` for the picks."""
