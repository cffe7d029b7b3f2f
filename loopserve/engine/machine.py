"""Loads a checkpoint and puts the device side together."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import prod
from typing import Any

import torch

from loopserve.checkpoint import TensorFiles, eos_token_ids, locate, read_config
from loopserve.config import Capacity, EngineConfig
from loopserve.engine.sizing import plan_capacity, widest_window
from loopserve.errors import CheckpointError, ConfigError
from loopserve.models import describe
from loopserve.models.base import Model
from loopserve.models.placer import Allocate
from loopserve.models.weights import Weights
from loopserve.params import MAX_STOP_TOKEN_IDS
from loopserve.scheduler.speculation import Costs
from loopserve.text import Tokenizer
from loopserve.worker.memory import BumpAllocator, Region, measure
from loopserve.worker.model_runner import ModelRunner
from loopserve.worker.platform import Platform
from loopserve.worker.workspace import Workspace


@dataclass(frozen=True)
class Machine:
    platform: Platform
    model: Model
    tokenizer: Tokenizer | None
    eos: frozenset[int]
    capacity: Capacity
    weights: Weights
    runner: ModelRunner
    weight_memory: Region
    kv_memory: Region
    work_memory: Region

    @property
    def regions(self) -> tuple[Region, ...]:
        return self.weight_memory, self.kv_memory, self.work_memory

    @property
    def record_bytes(self) -> int:
        pool = self.runner.state.pool
        return pool.stride(0) * pool.element_size()

    @property
    def costs(self) -> Costs:
        size, counts, platform = self.runner.state.pool.element_size(), self.model.weight_counts(), self.platform
        launches = (self.model.shape.num_layers + 4) * platform.launch_cost  # the rest of a tick counts as four layers
        weights = counts.loop * size
        return Costs(weights + launches, counts.head * size, weights * platform.row_cost, self.record_bytes)


class Assembly:
    """The steps from a checkpoint to a machine, which the ranks of a group take together."""

    def __init__(self, config: EngineConfig, platform: Platform) -> None:
        """Reads and checks the checkpoint, and takes no memory yet."""
        self.config, self.platform = config, platform
        dummy = config.load_format == "dummy"
        folder = locate(
            config.model,
            revision=config.revision,
            weights=not dummy,
            accept=lambda folder: describe(read_config(folder, config.hf_overrides)),
        )
        self._settings = settings = read_config(folder, config.hf_overrides)
        self.model = model = describe(settings)
        self._tokenizer = tokenizer = Tokenizer.load(folder, model.assistant_role)
        self.dtype = _dtype(config, settings, platform.device)
        if (config.max_model_len or 0) > model.shape.max_positions:
            raise ConfigError(
                f"max_model_len ({config.max_model_len}) is above the model's {model.shape.max_positions} positions"
            )
        eos = model.stop_tokens | eos_token_ids(folder, settings)
        self._eos = eos = eos | tokenizer.eos_token_ids if tokenizer else eos
        if len(eos) >= MAX_STOP_TOKEN_IDS:
            raise CheckpointError(
                f"the checkpoint has {len(eos)} EOS tokens, and the limit is {MAX_STOP_TOKEN_IDS - 1}"
            )
        widest_window(config, model.shape, platform)  # refuses before any weight is read
        self._files = None if dummy else TensorFiles(folder)
        self._unplaced = Weights(model.place_weights(BumpAllocator(), self.dtype), model.aliases)
        if self._files:
            self._unplaced.check_files(self._files, whole=True)
        self._regions: list[Region] = []

    def load_weights(self, progress: bool = True, reserved: int = 0) -> Capacity:
        """Returns what fits beside them and `reserved` bytes."""
        platform, size = self.platform, measure(self._place)
        platform.empty_cache()
        self.weights = self._place(BumpAllocator(self._region(size).data))
        written: set[str] = set()
        for name, tensor in self._files.read(progress) if self._files else self.weights.random(platform.device):
            self.weights.write(name, tensor, written)
        del tensor
        platform.empty_cache()
        return plan_capacity(self.config, self.model.shape, self.dtype, platform, size, reserved)

    def finish(self, capacity: Capacity, make_runner: Callable[..., ModelRunner] = ModelRunner) -> Machine:
        """A machine that lacks only its graphs."""
        platform, model, shape, dtype = self.platform, self.model, self.model.shape, self.dtype
        work_memory = self._region(measure(lambda allocate: Workspace(allocate, shape, capacity, dtype)))
        workspace = Workspace(BumpAllocator(work_memory.data), shape, capacity, dtype)
        pool_shape = capacity.records + 1, *shape.record_shape
        kv_memory = self._region(prod(pool_shape) * dtype.itemsize)
        pool = kv_memory.data.view(dtype).view(pool_shape)
        runner = make_runner(self.config, platform, model, capacity, workspace, pool)
        runner.initialise()
        runner.compile()
        regions = self._regions[0], kv_memory, work_memory
        return Machine(platform, model, self._tokenizer, self._eos, capacity, self.weights, runner, *regions)

    def abandon(self) -> None:
        """Hand back the memory of a start that has failed."""
        self.platform.synchronize()
        for region in self._regions:
            if region.resident:
                region.release()

    def _place(self, allocate: Allocate) -> Weights:
        return Weights(self.model.place_weights(allocate, self.dtype), self.model.aliases)

    def _region(self, size: int) -> Region:
        self._regions.append(self.platform.region(size))
        return self._regions[-1]


def build(config: EngineConfig, platform: Platform) -> Machine:
    assembly = Assembly(config, platform)
    with platform.active():
        try:
            machine = assembly.finish(assembly.load_weights())
            if machine.runner.graphs.missing:
                machine.runner.capture()
        except BaseException:
            assembly.abandon()
            raise
    return machine


def _dtype(config: EngineConfig, settings: Mapping[str, Any], device: torch.device) -> torch.dtype:
    name = config.dtype_name
    if name == "auto":
        stored = settings.get("dtype") or settings.get("torch_dtype")
        name = "float32" if device.type == "cpu" else "float16" if stored == "float16" else "bfloat16"
    dtype: torch.dtype = getattr(torch, name)
    return dtype
