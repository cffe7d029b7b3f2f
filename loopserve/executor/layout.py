"""Which rank holds which part of a model, on which device, and whom it talks to."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from loopserve.config import EngineConfig
from loopserve.errors import ConfigError
from loopserve.models.base import Shard
from loopserve.worker.platform import choose_device


class Place(NamedTuple):
    """Ranks count through a stage's lanes first. A lane is one share of each layer's heads and MLP."""

    rank: int
    lanes: int
    stages: int

    @classmethod
    def of(cls, config: EngineConfig, rank: int) -> "Place":
        return cls(rank, int(config.tensor_parallel_size), int(config.pipeline_parallel_size))

    @property
    def lane(self) -> int:
        return self.rank % self.lanes

    @property
    def stage(self) -> int:
        return self.rank // self.lanes

    @property
    def shard(self) -> Shard:
        return Shard(self.lanes, self.stage, self.stages, leads=self.rank == 0)

    @property
    def peers(self) -> tuple[int, ...]:
        """The ranks of its stage."""
        return tuple(range(self.stage * self.lanes, (self.stage + 1) * self.lanes))

    @property
    def previous(self) -> int | None:
        """The rank in another stage whose state it takes over. For rank 0 that is the end of a loop."""
        feeds = self.stage > 0 or (self.rank == 0 and self.stages > 1)
        return (self.rank - self.lanes) % (self.lanes * self.stages) if feeds else None

    @property
    def following(self) -> int | None:
        if self.stage + 1 < self.stages:
            return self.rank + self.lanes
        return 0 if self.stage > 0 and self.lane == 0 else None


def choose_devices(config: EngineConfig, local_ranks: Sequence[int]) -> list[str]:
    """The device of each rank, given each one's number on its own machine. Rank 0's machine is checked."""
    names = [name.strip() for name in str(config.device).split(",")]
    if len(names) == 1:
        first = choose_device(names[0])
        if first.type == "cpu":
            return ["cpu"] * len(local_ranks)
        start = first.index if ":" in names[0] else 0
        if start + max(local_ranks) >= (count := torch.cuda.device_count()):
            raise ConfigError(
                f"tensor_parallel_size times pipeline_parallel_size needs {max(local_ranks) + 1} GPUs from "
                f"cuda:{start} on, and PyTorch sees {count} in all"
            )
        return [f"cuda:{start + local}" for local in local_ranks]
    if len(names) != config.ranks:
        raise ConfigError(f"device lists {len(names)} devices, and there are {config.ranks} ranks")
    if not all(name.startswith("cuda:") for name in names):
        raise ConfigError(f'a list in device must name GPUs, as in "cuda:2,cuda:0", got {config.device!r}')
    names = [str(choose_device(name)) for name in names]
    if shares_a_card(config.device) and config.kv_cache_memory_bytes is None:
        raise ConfigError("ranks that share a GPU cannot each take what is free on it: set kv_cache_memory_bytes")
    return names


def shares_a_card(device: object) -> bool:
    """Whether the `device` option names a GPU twice, which NCCL refuses."""
    names = [name.strip() for name in str(device).split(",")]
    return len(set(names)) < len(names)
