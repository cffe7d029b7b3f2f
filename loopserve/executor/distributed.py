"""The executor for tensor and pipeline parallelism. Rank 0 is this process, and the others follow its calls."""

import itertools
import json
import os
import weakref
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from loopserve.checkpoint import locate, read_config
from loopserve.checkpoint.packed_weight import PackedWeight
from loopserve.config import EngineConfig
from loopserve.errors import ConfigError
from loopserve.executor import launch, rendezvous
from loopserve.executor.channel import TICK
from loopserve.executor.group import WorkerGroup
from loopserve.executor.local import Executor
from loopserve.layers.loader import Slice, Weight
from loopserve.models import model_from_config
from loopserve.ops.state import Bucket
from loopserve.planning.plan import Ints, Plan
from loopserve.system.interrupts import interrupts_held
from loopserve.worker.pinned import TickResults
from loopserve.worker.platform import choose_device, shares_a_gpu
from loopserve.worker.worker import Worker

START_SECONDS = 600
"""How far a worker may fall behind rank 0 in a step of the start, unless `rank_timeout` is longer."""
_HANGS = "a rank did not do its part of a tick"

_engine_numbers = itertools.count()


class DistributedExecutor(Executor):
    def __init__(self, config: EngineConfig) -> None:
        with ExitStack() as held:
            after_workers_end = held.enter_context(ExitStack())
            self.group = group = _start_processes(config, held)
            self._devices = choose_devices(config, [0, *(remote.local_rank for remote in group.remotes)])
            folder = _shardable_folder(config)
            if group.on_one_machine:
                config = replace(config, model=folder, revision=None)
            self.worker = Worker(config, self._devices[0])
            after_workers_end.callback(self.worker.disconnect)
            self._release = weakref.finalize(self, _release, held.pop_all(), os.getpid())

    def start(self) -> None:
        group, config = self.group, self.worker.config
        rendezvous_info = {"folder": group.folder, "name": next(_engine_numbers), "timeout": config.rank_timeout}
        connect = partial(rendezvous.connect, self.worker, rendezvous_info)
        group.timeout = max(config.rank_timeout, START_SECONDS)
        group.call(lambda: None, "open", _as_json(config), self._devices)
        with group.fatal_errors():
            group.call(partial(group.watched, connect, "the ranks did not connect"), "connect", rendezvous_info)
        assert self.worker.communicator is not None
        group.on_failure = self.worker.communicator.abort
        super().start()

    def _lay_out(self, method: str, *arguments: object) -> None:
        group, timeout = self.group, self.worker.config.rank_timeout
        group.timeout = max(timeout, START_SECONDS)
        super()._lay_out(method, *arguments)
        self._slices = [{name: Slice(*part) for name, part in slices.items()} for slices in self.call("weight_slices")]
        group.timeout = timeout

    def call(self, method: str, *arguments: object) -> list[Any]:
        here = partial(super().call, method, *arguments)
        return self.group.call(lambda: here()[0], method, *arguments)

    def commit(self, method: str, *arguments: object) -> None:
        with self.group.fatal_errors():
            self.call(method, *arguments)

    def check_health(self) -> None:
        if self._release.alive:
            self.group.check()

    def collect(self) -> TickResults:
        with self.group.deadline(_HANGS):
            return super().collect()

    def finish_ticks(self) -> None:
        if self.worker.runner.unfinished and self.group.failure is None:
            with self.group.deadline(_HANGS):
                self.worker.runner.finish_ticks()

    def stage_weights(self, pairs: Iterable[tuple[str, Weight]]) -> None:
        for name, tensor in pairs:
            self.worker.platform.synchronize()  # the caller may still be computing it
            parts = {
                rank: _raw(slices[name].of(tensor), self.worker.dtype)
                for rank, slices in enumerate(self._slices)
                if rank and name in slices
            }
            if parts:
                with interrupts_held():
                    self.group.call(lambda: None, "stage_weight", name, payloads=parts)

    def write_weight(self, name: str, tensor: Weight, written: set[str]) -> None:
        with interrupts_held():
            super().write_weight(name, tensor, written)
            self.commit("write_staged", name)

    def drop_staged(self) -> None:
        if self.group.failure is None:
            with interrupts_held():
                self.call("drop_staged")

    def close(self) -> None:
        if not self._release.alive:
            return
        try:
            with suppress(RuntimeError):  # the workers may be gone already, or the device have failed
                if hasattr(self.worker, "runner"):
                    self.finish_ticks()
                with self.group.deadline(_HANGS):
                    self.worker.platform.synchronize()
                self.call("close")
            self.worker.close()
        finally:
            self._release()

    def _launch(self, plan: Plan | None, bucket: Bucket) -> None:
        with self.group.deadline(_HANGS):
            super()._launch(plan, bucket)

    def _send_commands(self, bucket: Bucket, is_warm_up: bool, message: Ints) -> None:
        self.group.post(
            TICK, *bucket, is_warm_up, payloads=dict.fromkeys(range(self.worker.config.ranks), message.data)
        )


def choose_devices(config: EngineConfig, local_ranks: Sequence[int]) -> list[str]:
    """The device of each rank, given each one's number on its own machine. Only rank 0's machine is checked."""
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
        names = [f"cuda:{start + local}" for local in local_ranks]
    elif len(names) != config.ranks:
        raise ConfigError(f"device lists {len(names)} devices, and there are {config.ranks} ranks")
    elif not all(name.startswith("cuda:") for name in names):
        raise ConfigError(f'a list in device must name GPUs, as in "cuda:2,cuda:0", got {config.device!r}')
    else:
        names = [str(choose_device(name)) for name in names]
    if not shares_a_gpu(config.device) and not torch.distributed.is_nccl_available():
        raise ConfigError("several GPUs need NCCL, and this PyTorch was built without it")
    if shares_a_gpu(config.device) and config.kv_cache_memory_bytes is None:
        raise ConfigError("ranks that share a GPU cannot each take what is free on it: set kv_cache_memory_bytes")
    return names


def _start_processes(config: EngineConfig, held: ExitStack) -> WorkerGroup:
    """Start the other ranks, which live until `held` closes. The config is checked before any process starts."""
    if rendezvous.torchrun_size() > 1:
        return held.enter_context(launch.under_torchrun(config.ranks))
    choose_devices(config, range(config.ranks))
    _shardable_folder(config)
    group = launch.spawn(config.ranks)
    held.callback(group.shutdown)
    return group


def _release(held: ExitStack, owner: int) -> None:
    if os.getpid() == owner:  # a forked child shares the sockets, and must leave them alone
        held.close()


def _shardable_folder(config: EngineConfig) -> Path:
    """Downloads the model, if need be, before the ranks would all do so."""

    def accept(folder: Path, base: Path) -> None:
        model_from_config(read_config(folder, config.overrides, base)).narrow(config.shard(0))

    return locate(config.model, revision=config.revision, weights=config.load_format != "dummy", accept=accept)


def _as_json(config: EngineConfig) -> Any:
    def plain(value: Any) -> Any:
        return value.item() if hasattr(value, "item") else dict(value)

    named = {"model": str(config.model), "device": str(config.device), "dtype": config.dtype_name}
    try:
        return json.loads(json.dumps(vars(config) | named, default=plain))
    except (TypeError, ValueError) as error:
        raise ConfigError(f"hf_overrides must hold only JSON values to reach the other ranks: {error}") from None


def _raw(tensor: Weight, dtype: torch.dtype) -> memoryview:
    """Copy the tensor, because a sharded trainer resizes its storage and one shared with numpy cannot be resized."""
    if isinstance(tensor, PackedWeight):
        return memoryview(tensor.to_bytes())
    return torch.empty(tensor.shape, dtype=dtype, device="cpu").copy_(tensor).view(torch.uint8).numpy().data
