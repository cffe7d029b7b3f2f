"""What a worker does for each order. An order is the name of a method here."""

from collections.abc import Collection
from contextlib import nullcontext
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from loopserve.config import Capacity, EngineConfig
from loopserve.engine.machine import Machine
from loopserve.engine.residency import InUse, Residency, Suspension
from loopserve.executor.crew import LinkError
from loopserve.executor.runners import FollowingRunner
from loopserve.executor.shard import Cut, ShardAssembly
from loopserve.ops.state import Bucket


class Follower:
    """Serves one engine at a time, from `open` to `close`."""

    assembly: ShardAssembly
    machine: Machine
    residency: Residency

    def __init__(self, rank: int) -> None:
        self._rank, self._payload = rank, bytearray()
        self.staged: dict[str, Tensor] = {}

    def obey(self, order: str, arguments: list[Any], payload: bytearray) -> Any:
        self._payload = payload
        with self.assembly.platform.active() if hasattr(self, "assembly") else nullcontext():
            return getattr(self, order)(*arguments)

    @property
    def runner(self) -> FollowingRunner:
        return cast(FollowingRunner, self.machine.runner)

    def open(self, options: dict[str, Any], devices: list[str]) -> None:
        self.assembly = ShardAssembly(EngineConfig(**options), devices, self._rank)
        if self.assembly.platform.device.type == "cuda":
            torch.cuda.set_device(self.assembly.platform.device)  # or the first card would get a context too

    def connect(self, meeting: dict[str, Any]) -> None:
        try:
            self.assembly.connect(meeting)
        except Exception as error:  # fatal, since the others would wait for this rank and never read an answer
            raise LinkError(f"it could not connect ({error})") from error

    def load(self) -> tuple[dict[str, Any], dict[str, Cut]]:
        return self.assembly.load()

    def allocate(self, capacity: dict[str, Any]) -> None:
        self.machine = self.assembly.finish(Capacity(**capacity), partial(FollowingRunner, links=self.assembly.links))
        self.residency = Residency(self.machine)

    def tick(self, rows: int, prompts: bool) -> None:
        self.runner.follow(Bucket(rows, prompts), self._payload)

    def capture(self) -> None:
        self.runner.capture_own()

    def delete_graphs(self) -> None:
        self.runner.graphs.delete()

    def save(self, suspension: list[Any], lengths: list[tuple[int, int]] | None, prefill_rows: int) -> bool:
        records = np.frombuffer(self._payload, np.int32)
        in_use = None if lengths is None else InUse(records, dict(lengths), prefill_rows)
        return self.residency.save(Suspension(*suspension), in_use)

    def release(self, suspension: list[Any], keeps_graphs: bool) -> None:
        self.residency.release(Suspension(*suspension), keeps_graphs)

    def restore(self, tags: Collection[str]) -> None:
        self.residency.restore(tags)

    def undo_restore(self) -> None:
        self.residency.undo_restore()

    def wake(self, tags: Collection[str]) -> None:
        self.residency.wake(tags)

    def stage(self, name: str) -> None:
        if self._payload:
            self.staged[name] = torch.frombuffer(self._payload, dtype=self.assembly.dtype)

    def write(self, name: str) -> None:
        if name in self.staged:
            self.assembly.weights.store_part(name, self.staged.pop(name))
            self.machine.platform.synchronize()

    def unstage(self) -> None:
        self.staged = {}

    def close(self) -> None:
        """At any point after `open`."""
        if hasattr(self, "machine"):
            self.machine.platform.synchronize()
            self.runner.close()
            self.residency.close()
        elif hasattr(self, "assembly"):
            self.assembly.abandon()
        for name in ("assembly", "machine", "residency"):
            vars(self).pop(name, None)
