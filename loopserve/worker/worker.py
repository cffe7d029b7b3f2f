"""One rank: it loads its part of a checkpoint, takes its memory, and holds the model runner.

The executor calls the same methods on every rank, inside `Platform.active`. Arguments and results can travel as JSON.
"""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from loopserve.checkpoint import TensorFiles, base_folder, locate, read_config, tokenizer_folder
from loopserve.checkpoint.packed_weight import PackedWeight
from loopserve.checkpoint.quantization import Packing, read_quantization
from loopserve.checkpoint.saved_defaults import SavedDefaults, read_defaults
from loopserve.config import EngineConfig
from loopserve.errors import ConfigError
from loopserve.layers.kv_cache import KVCache
from loopserve.layers.loader import Slice, Weight, WeightLoader, some
from loopserve.layers.weights import Allocate, WeightMap, on_meta
from loopserve.models import model_from_config
from loopserve.models.base import Model
from loopserve.models.defaults import fit_defaults
from loopserve.models.loading import open_checkpoint
from loopserve.models.looped_range import with_loop_options
from loopserve.planning.loop_defaults import LoopDefaults
from loopserve.planning.shapes import Capacity
from loopserve.worker.communicator import Communicator, Rendezvous
from loopserve.worker.exchange import exchange_bytes
from loopserve.worker.memory import BumpAllocator, Region, measure
from loopserve.worker.model_runner import ModelRunner
from loopserve.worker.offload import Offloader, Regions
from loopserve.worker.platform import auto_dtype, choose_platform, shares_a_gpu
from loopserve.worker.shortage import Room
from loopserve.worker.sizing import NoRoomForKv, max_draft_width, plan_capacity
from loopserve.worker.workspace import Workspace

_log = logging.getLogger("loopserve.engine")


class Worker:
    """After it is made come `connect` if there are other ranks, then `load_weights`, then `allocate`."""

    def __init__(self, config: EngineConfig, device: object, rank: int = 0) -> None:
        """Reads and checks the checkpoint, and takes no memory yet."""
        self.config, self.shard = config, config.shard(rank)
        self.platform = platform = choose_platform(device)
        platform.host_sharers = config.ranks
        if shares_a_gpu(config.device):
            platform.has_graphs = False  # gloo goes through the host, which no graph can hold
        dummy = config.load_format == "dummy"
        folder = locate(
            config.model,
            revision=config.revision,
            weights=not dummy,
            accept=lambda folder, base: model_from_config(read_config(folder, config.overrides, base)),
            download_dir=config.download_dir,
        )
        self.folder = base_folder(folder, download_dir=config.download_dir)
        self.tokenizer_folder = tokenizer_folder(folder, self.folder)
        self.hf_config = read_config(folder, config.overrides, self.folder)
        self._files: TensorFiles | None = None
        self._packing_of: Callable[[str], Packing | None] = read_quantization(self.hf_config).dummy_packing
        if not dummy:
            self.hf_config, self._files = open_checkpoint(folder, self.hf_config, self.folder)
            self._packing_of = {name: source.packing for name, source in self._files.packed.items()}.get
        self._loaded_config = self.hf_config  # which `change_loops` starts from, so that a gate can come back
        self.model = model = model_from_config(self.hf_config)
        reads_defaults = config.generation_config == "auto"
        saved = read_defaults(folder, self.folder, config.overrides) if reads_defaults else SavedDefaults()
        self.loop_defaults, model.shape = fit_defaults(model, saved, config)
        name = config.dtype_name
        self.dtype: torch.dtype = (
            auto_dtype(self.hf_config, platform.device) if name == "auto" else getattr(torch, name)
        )
        if (config.max_model_len or 0) > model.shape.max_positions:
            raise ConfigError(
                f"max_model_len ({config.max_model_len}) is above the model's {model.shape.max_positions} positions"
            )
        max_draft_width(config, model.shape, platform)  # refuses before any weight is read
        self._whole_model = WeightMap(on_meta, self.dtype, packing_of=self._packing_of)
        model.build(self._whole_model)
        if config.ranks > 1:
            model.narrow(self.shard)
        self.kv_cache = KVCache(model.shape, self.dtype, int8=config.kv_cache_dtype == "int8")
        self.communicator: Communicator | None = None
        self.staged: dict[str, Weight] = {}
        self._regions: list[Region] = []

    def connect(self, rendezvous: Rendezvous) -> None:
        nccl = self.platform.device.type == "cuda" and not shares_a_gpu(self.config.device)
        with self.platform.active():  # on rank 0 this runs on a thread of its own
            self.communicator = Communicator(self.shard, self.platform.device, nccl, rendezvous)

    def load_weights(self) -> dict[str, Any]:
        """Returns the fields of the `Capacity` that fits beside them."""
        platform = self.platform
        platform.empty_cache()
        self._room, size = Room(self.config, platform, self._weight_bytes), self._weight_bytes()
        if size > self._room.allowed and self.config.kv_cache_memory_bytes is None:
            raise self._room.shortage()
        with self._room.explaining():
            self._place_weights(self._region(size))
        written: set[str] = set()
        files, loader = self._files, self.loader
        if files and self.shard.is_driver and (widened := files.packed.keys() - loader.packings.keys()):
            _log.warning(
                "These packed weights are widened, since they are embeddings, or are fused with a matrix in another "
                "format: %s",
                some(widened),
            )
        for name, tensor in loader.read(files, self.shard.is_driver) if files else loader.random(platform.device):
            loader.write(name, tensor, written)
        del tensor
        return self._fitting_capacity()

    def with_loops(self, loops: Mapping[str, Any], loop_limit: int | None) -> tuple[Model, LoopDefaults]:
        """This rank's model under other loop options. Refuses those that need other weights, and changes nothing."""
        model = model_from_config(with_loop_options(self._loaded_config, loops))
        defaults, model.shape = fit_defaults(model, SavedDefaults(), replace(self.config, loop_limit=loop_limit))
        model.build(whole := WeightMap(on_meta, self.dtype))
        if list(whole.targets) != list(self._whole_model.targets)[: len(whole.targets)]:  # a gate comes last
            raise ConfigError("this model has other weights under those loops, so they need a new engine")
        if self.config.ranks > 1:
            model.narrow(self.shard)
        return model, defaults

    def change_loops(self, loops: Mapping[str, Any], loop_limit: int | None) -> dict[str, Any]:
        """Like `load_weights`, with the weights that are already here. All other memory is handed back."""
        self.model, self.loop_defaults = self.with_loops(loops, loop_limit)
        self.hf_config = dict(with_loop_options(self._loaded_config, loops))
        overrides = {**self.config.overrides, **loops}
        self.config = replace(self.config, **loops, hf_overrides=overrides, loop_limit=loop_limit)
        self.kv_cache = replace(self.kv_cache, shape=self.model.shape)
        self.platform.synchronize()
        self.runner.close()
        self.offloader.close()
        while len(self._regions) > 1:
            self._regions.pop().release()
        self._place_weights(self._regions[0])
        return self._fitting_capacity()

    def allocate(self, fields: Mapping[str, Any]) -> None:
        """Take the memory for this `Capacity`, and compile the kernels. Only the graphs are then missing."""
        self.capacity = capacity = Capacity(**fields)
        workspace = partial(Workspace, kv_cache=self.kv_cache, capacity=capacity)
        sizes = measure(workspace), (capacity.records + 1) * self.kv_cache.record_bytes
        with self._room.explaining(*sizes):
            work, kv = map(self._region, sizes)
        self.regions = Regions(self._regions[0], kv, work)
        buffers = workspace(BumpAllocator(work.data))
        self.runner = ModelRunner(self.config, self.platform, self.spec, buffers, kv.data, self.communicator)
        self.offloader = Offloader(
            self.platform, self.regions, self.runner, self.kv_cache.pages(kv.data), self._weights
        )
        self.runner.compile()
        self.runner.initialise()

    def unchanged_weights(self) -> dict[str, Tensor]:
        """A copy of one norm's weights. Checks and benchmarks use it for an update that changes no result."""
        name = next(
            name
            for name, target in self.loader.stored.items()
            if target.view.dim() == 1 and target.order is None and target.view.shape == self.loader.targets[name].shape
        )
        return {name: self.loader.stored[name].view.clone()}

    def weight_slices(self) -> Mapping[str, Slice]:
        return self.loader.slices

    def stage_weight(self, name: str, data: bytes = b"") -> None:
        """Keep this rank's slice of a new weight in host memory. It is empty if the rank has none."""
        if data and name in self.loader.packings:
            self.staged[name] = PackedWeight.from_bytes(self.loader.packings[name], data)
        elif data:
            self.staged[name] = torch.frombuffer(bytearray(data), dtype=self.dtype)

    def write_staged(self, name: str) -> None:
        if name in self.staged:
            self.loader.store(name, self.staged.pop(name))
            self.platform.synchronize()

    def drop_staged(self) -> None:
        self.staged = {}

    def disconnect(self) -> None:
        """Delete the graphs and then the process groups. NCCL cannot end before its graphs, even at exit."""
        if hasattr(self, "runner"):
            self.runner.close()
        if self.communicator is not None:
            self.communicator.close()

    def close(self) -> None:
        """Hand back all memory. Safe at any point of the start, after a CUDA error, and more than once."""
        steps = [self.platform.synchronize, self.disconnect]
        steps += [self.offloader.close] if hasattr(self, "offloader") else []
        steps += [region.release for region in self._regions if region.resident]
        for step in (*steps, self.platform.empty_cache):
            try:
                step()
            except RuntimeError as error:
                _log.warning("Closing goes on after an error of the device: %s", str(error).partition("\n")[0])

    def _weight_map(self, allocate: Allocate, **changes: Any) -> WeightMap:
        int8, on_host = self.config.quantization == "int8", self.platform.device.type == "cpu"
        as_configured = partial(WeightMap, dtype=self.dtype, int8=int8, packing_of=self._packing_of, on_host=on_host)
        return as_configured(allocate, **changes)

    def _weight_bytes(self, **changes: Any) -> int:
        return measure(lambda allocate: self.model.build(self._weight_map(allocate, **changes)))

    def _place_weights(self, region: Region) -> None:
        self._weights = weights = self._weight_map(BumpAllocator(region.data))
        self.spec = self.model.build(weights)
        self.loader = WeightLoader(self._whole_model.targets, self.model.aliases, weights.targets, self.shard.tp_rank)

    def _fitting_capacity(self) -> dict[str, Any]:
        self.platform.empty_cache()
        reserved = exchange_bytes(self.config, self.model.shape.hidden_size) if self.communicator else 0
        try:
            return vars(plan_capacity(self.config, self.kv_cache, self.platform, len(self._regions[0].data), reserved))
        except NoRoomForKv as error:
            raise self._room.shortage(error.buffers, error.kv) from None

    def _region(self, size: int) -> Region:
        self._regions.append(self.platform.region(size))
        return self._regions[-1]
