"""Loads one rank's part of a checkpoint."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, distributed

from loopserve.config import DRAFT_ROWS, EngineConfig
from loopserve.engine.machine import Assembly
from loopserve.errors import ConfigError
from loopserve.executor.layout import Place, shares_a_card
from loopserve.executor.links import Links
from loopserve.models.placer import Allocate, Target
from loopserve.models.weights import Weights
from loopserve.worker.platform import choose_platform


class Cut(NamedTuple):
    """A rank's part of a checkpoint tensor. Cuts are views, so the rest of a mapped file is never read."""

    dimension: int
    start: int
    length: int

    def of(self, tensor: Tensor) -> Tensor:
        return tensor.narrow(self.dimension, self.start, self.length)


class ShardWeights(Weights):
    """Takes and checks the tensors of the whole model, and stores the parts that this rank holds."""

    def __init__(
        self, whole: Mapping[str, Target], own: Mapping[str, Target], aliases: Mapping[str, str], lane: int
    ) -> None:
        super().__init__(whole, aliases)
        self.own = own
        self.cuts: dict[str, Cut] = {}
        for name, target in own.items():  # at most one dimension is narrower than in the whole model
            dimension = next((at for at, size in enumerate(target.shape) if size != whole[name].shape[at]), None)
            length = target.shape[dimension or 0]
            self.cuts[name] = Cut(dimension or 0, 0 if dimension is None else lane * length, length)

    def store_part(self, name: str, part: Tensor) -> None:
        view = self.own[name].view
        view.copy_(part.reshape(view.shape))

    def _store(self, name: str, tensor: Tensor) -> None:
        if name in self.cuts:
            self.store_part(name, self.cuts[name].of(tensor))


class ShardAssembly(Assembly):
    """Its steps are `connect`, `load` and `finish`."""

    weights: ShardWeights
    links: Links

    def __init__(self, config: EngineConfig, devices: Sequence[str], rank: int) -> None:
        platform = choose_platform(devices[rank])
        platform.host_sharers = config.ranks
        self._nccl = platform.device.type == "cuda" and not shares_a_card(config.device)
        if self._nccl and not distributed.is_nccl_available():
            raise ConfigError("several GPUs need NCCL, and this PyTorch was built without it")
        if shares_a_card(config.device):
            platform.has_graphs = False  # gloo goes through the host, which no graph can hold
        super().__init__(config, platform)
        self.place = Place.of(config, rank)
        self.model.narrow(self.place.shard)

    def connect(self, meeting: Mapping[str, Any]) -> Links:
        with self.platform.active():
            self.links = Links(self.place, self.platform.device, self._nccl, meeting)
        return self.links

    def load(self) -> tuple[dict[str, Any], dict[str, Cut]]:
        """Returns the fields of the capacity that fits this rank, and its part of each tensor."""
        rows = max(self.config.max_num_seqs, DRAFT_ROWS) + self.config.max_num_batched_tokens
        exchanges = (self.place.lanes + 3) * rows * self.model.shape.hidden_size * 4  # the buffers of `Stage`
        return vars(self.load_weights(progress=self.place.rank == 0, reserved=exchanges)), self.weights.cuts

    def abandon(self) -> None:
        super().abandon()
        if hasattr(self, "links"):
            self.links.close()

    def _place(self, allocate: Allocate) -> ShardWeights:
        own = self.model.place_weights(allocate, self.dtype)
        return ShardWeights(self._unplaced.targets, own, self.model.aliases, self.place.lane)
