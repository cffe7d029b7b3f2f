"""Loads a checkpoint and puts the device side together."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from math import prod
from typing import Any

import torch

from loopserve.checkpoint import TensorFiles, eos_token_ids, locate, read_config
from loopserve.config import Capacity, EngineConfig
from loopserve.engine.sizing import plan_capacity
from loopserve.errors import CheckpointError, ConfigError
from loopserve.models import describe
from loopserve.models.base import Model
from loopserve.models.weights import Weights
from loopserve.params import MAX_STOP_TOKEN_IDS
from loopserve.runtime.memory import Carver, Region, measure
from loopserve.runtime.platform import Platform
from loopserve.runtime.runner import Runner
from loopserve.runtime.workspace import Workspace
from loopserve.text import Tokenizer


@dataclass(frozen=True)
class Machine:
    platform: Platform
    model: Model
    tokenizer: Tokenizer | None
    eos: frozenset[int]
    capacity: Capacity
    weights: Weights
    runner: Runner
    weight_memory: Region
    kv_memory: Region
    work_memory: Region

    @property
    def regions(self) -> tuple[Region, ...]:
        return self.weight_memory, self.kv_memory, self.work_memory

    @property
    def record_bytes(self) -> int:
        pool = self.runner.batch.pool
        return pool.stride(0) * pool.element_size()


def build(config: EngineConfig, platform: Platform) -> Machine:
    dummy = config.load_format == "dummy"
    folder = locate(
        config.model,
        revision=config.revision,
        weights=not dummy,
        accept=lambda folder: describe(read_config(folder, config.hf_overrides)),
    )
    settings = read_config(folder, config.hf_overrides)
    model = describe(settings)
    tokenizer = Tokenizer.load(folder, model.assistant_role)
    shape, dtype = model.shape, _dtype(config, settings, platform.device)
    if (config.max_model_len or 0) > shape.max_positions:
        raise ConfigError(
            f"max_model_len ({config.max_model_len}) is above the model's {shape.max_positions} positions"
        )
    eos = model.stop_tokens | eos_token_ids(folder, settings) | (tokenizer.eos_token_ids if tokenizer else frozenset())
    if len(eos) >= MAX_STOP_TOKEN_IDS:
        raise CheckpointError(f"the checkpoint has {len(eos)} EOS tokens, and the limit is {MAX_STOP_TOKEN_IDS - 1}")
    outline, files = Carver(), None if dummy else TensorFiles(folder)
    unplaced = Weights(model.place_weights(outline, dtype), model.aliases)
    if files:
        unplaced.check_files(files, whole=True)

    with platform.active(), ExitStack() as on_failure:

        def region(size: int) -> Region:
            made = platform.region(size)
            on_failure.callback(made.release)
            on_failure.callback(platform.synchronize)
            return made

        platform.empty_cache()
        weight_memory = region(outline.size)
        weights = Weights(model.place_weights(Carver(weight_memory.data), dtype), model.aliases)
        written: set[str] = set()
        for name, tensor in files.read(progress=True) if files else weights.random(platform.device):
            weights.write(name, tensor, written)
        del tensor
        platform.empty_cache()

        capacity = plan_capacity(config, shape, dtype, platform, outline.size)
        work_memory = region(measure(lambda allocate: Workspace(allocate, shape, capacity, dtype)))
        workspace = Workspace(Carver(work_memory.data), shape, capacity, dtype)
        pool_shape = capacity.records + 1, *shape.record_shape
        kv_memory = region(prod(pool_shape) * dtype.itemsize)
        runner = Runner(config, platform, model, capacity, workspace, kv_memory.data.view(dtype).view(pool_shape))
        runner.initialise()
        runner.compile()
        if runner.graphs.missing:
            runner.capture()
        on_failure.pop_all()
    return Machine(platform, model, tokenizer, eos, capacity, weights, runner, weight_memory, kv_memory, work_memory)


def _dtype(config: EngineConfig, settings: Mapping[str, Any], device: torch.device) -> torch.dtype:
    name = config.dtype_name
    if name == "auto":
        stored = settings.get("dtype") or settings.get("torch_dtype")
        name = "float32" if device.type == "cpu" else "float16" if stored == "float16" else "bfloat16"
    dtype: torch.dtype = getattr(torch, name)
    return dtype
