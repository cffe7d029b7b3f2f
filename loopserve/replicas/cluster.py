"""Reserves devices from Ray, and starts a process for each replica."""

import os
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from loopserve.config import EngineConfig
from loopserve.errors import ConfigError, EngineStateError
from loopserve.replicas.connection import connected, is_up
from loopserve.replicas.replica import Replica

RESERVE_SECONDS = 10.0


class Actor:
    """A `Replica` in another process. Its calls run one at a time, in order."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle

    def call(self, method: str, *arguments: object) -> Future[Any]:
        _require_connection()
        future: Future[Any] = getattr(self._handle, method).remote(*arguments).future()
        return future

    def kill(self) -> None:
        if is_up():
            ray.kill(self._handle)


class Cluster:
    def __init__(self, config: EngineConfig, replicas: int, address: str | None) -> None:
        device, ranks = str(config.device), config.tensor_parallel_size * config.pipeline_parallel_size
        if device not in ("auto", "cpu", "cuda"):
            raise ConfigError(
                f'Ray picks the replicas\' GPUs, so device must be "auto", "cpu" or "cuda", got {device!r}'
            )
        with ExitStack() as held:
            held.enter_context(connected(address, threads=max(1, _cores() // (replicas * ranks))))
            on_gpus = device == "cuda" or (device == "auto" and any(_on_each_node("GPU")))
            self.device = "cuda" if on_gpus else "cpu"
            reservation = _reserve(held, "GPU" if on_gpus else "CPU", ranks, replicas)
            share = {"num_cpus": 0, "num_gpus": ranks} if on_gpus else {"num_cpus": ranks}
            kind: Any = ray.remote(Replica)
            bundles = [PlacementGroupSchedulingStrategy(reservation, index) for index in range(replicas)]
            self.actors = [Actor(kind.options(**share, scheduling_strategy=bundle).remote()) for bundle in bundles]
            self._held = held.pop_all()

    def share(self, value: object) -> object:
        """Copies `value` to the object store. A call that gets the returned reference receives the value."""
        _require_connection()
        return ray.put(value)

    def close(self) -> None:
        self._held.close()


def _require_connection() -> None:
    if not is_up():
        raise EngineStateError("Ray has stopped, and the replicas with it")


def _reserve(held: ExitStack, resource: str, each: int, replicas: int) -> PlacementGroup:
    """Reserve devices for all replicas or for none. Removing the placement group also ends the processes in it."""
    amounts = _on_each_node(resource)
    wanted = f"{each * replicas} {resource}s are needed, {each} on one node for each of {replicas} replicas"
    if (room := sum(amount // each for amount in amounts)) < replicas:
        raise ConfigError(f"{wanted}, but Ray has {sum(amounts)} in all, which is room for {room}")
    reservation = placement_group([{resource: each} for _ in range(replicas)])
    held.callback(_unreserve, reservation)
    if not reservation.wait(RESERVE_SECONDS):
        free = int(ray.available_resources().get(resource, 0))
        raise ConfigError(f"{wanted}, but other work holds them: {free} of Ray's {sum(amounts)} are free")
    return reservation


def _unreserve(reservation: PlacementGroup) -> None:
    if is_up():
        remove_placement_group(reservation)


def _on_each_node(resource: str) -> list[int]:
    return [int(node["Resources"].get(resource, 0)) for node in ray.nodes() if node["Alive"]]


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
