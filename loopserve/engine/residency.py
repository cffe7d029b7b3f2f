"""Which of the engine's memory is on the device, and the moves that a suspend and a resume make.

Every method expects that no tick is queued, and is called inside `Platform.active`.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from loopserve.engine.machine import Machine
from loopserve.errors import DeviceMemoryError
from loopserve.scheduler.scheduler import Scheduler
from loopserve.scheduler.sequence import Ints
from loopserve.worker.memory import Region
from loopserve.worker.tape import HostBuffer

MODES = ("persist", "offload", "recompute")
WEIGHT_FATES = ("keep", "offload", "discard")
WEIGHTS, KV_CACHE = TAGS = ("weights", "kv_cache")


class Suspension(NamedTuple):
    mode: str
    weights: str
    keep_graphs: bool

    @property
    def tags(self) -> set[str]:
        return {KV_CACHE} if self.weights == "keep" else {KV_CACHE, WEIGHTS}


class InUse(NamedTuple):
    """What an offload must save."""

    records: Ints
    lengths: dict[int, int]
    """By slot: the positions that it can reach."""
    prefill_rows: int

    @classmethod
    def of(cls, scheduler: Scheduler, cached_records: int) -> "InUse":
        """Evicts the prefixes that are beyond `cached_records`."""
        scheduler.cache.evict(scheduler.cache.idle_records - cached_records)
        lengths = {
            running.slot: len(sequence.group.prompt) + sequence.group.max_tokens
            for sequence, running in scheduler.running.items()
        }
        return cls(scheduler.pool.taken_ids(), lengths, int(scheduler.prefill.rows.hidden_row.max(initial=-1)) + 1)


@dataclass(frozen=True)
class _Saved:
    """What the KV tape holds. Records go back under their own ids, so tables and the scheduler stay as they are."""

    records: Ints
    views: list[Tensor]


class Residency:
    """Each transition has a first step that may fail and loses nothing, and a second that takes no memory."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self.weight_tape, self.kv_tape = HostBuffer(machine.platform), HostBuffer(machine.platform)
        self.suspension: Suspension | None = None
        self.asleep: set[str] = set()
        self.offloaded_bytes = 0
        self._saved: _Saved | None = None
        self._restored: list[Region] = []

    def offloads_kv(self, mode: str) -> bool:
        return mode == "offload" and not self._machine.kv_memory.on_host

    def save(self, suspension: Suspension, in_use: InUse | None) -> bool:
        """The first step of a suspend. Returns whether the graphs can outlast it."""
        machine, leaving = self._machine, self._leaving(suspension)
        if suspension.weights == "offload" and machine.weight_memory in leaving:
            self.weight_tape.rewind()
            self.weight_tape.write(machine.weight_memory.data)
        self._saved = None if in_use is None else self._save_kv(in_use)
        machine.platform.synchronize()
        return all(region.stable for region in leaving) and (suspension.keep_graphs or suspension.mode == "persist")

    def release(self, suspension: Suspension, keeps_graphs: bool) -> None:
        if not keeps_graphs:
            self._machine.runner.graphs.delete()
        self._release(self._leaving(suspension))
        self.suspension, self.asleep = suspension, suspension.tags
        if self._saved is not None:
            self.offloaded_bytes += len(self._saved.records) * self._machine.record_bytes

    def restore(self, tags: Collection[str]) -> None:
        """The first step of a resume. It is all or nothing."""
        machine = self._machine
        owned = {WEIGHTS: [machine.weight_memory], KV_CACHE: [machine.kv_memory, machine.work_memory]}
        self._restored = absent = [
            region for tag in TAGS if tag in tags for region in owned[tag] if not region.resident
        ]
        machine.platform.empty_cache()
        try:
            for region in absent:
                region.restore()
            if machine.weight_memory in absent and self.suspension and self.suspension.weights == "offload":
                self.weight_tape.rewind()
                self.weight_tape.read(machine.weight_memory.data)
            if machine.work_memory in absent:
                machine.runner.initialise()
                if self._saved is not None:
                    self._restore_kv(self._saved)
            machine.platform.synchronize()
        except BaseException as error:
            self.undo_restore()
            if isinstance(error, DeviceMemoryError | torch.OutOfMemoryError):
                raise DeviceMemoryError(
                    f"{error}. The engine is still suspended and has lost nothing: free some memory and try again"
                ) from error
            raise

    def undo_restore(self) -> None:
        self._machine.platform.synchronize()
        self._release(self._restored)

    def wake(self, tags: Collection[str]) -> None:
        self.asleep -= set(tags)
        if not self.asleep:
            self.suspension = self._saved = None

    def close(self) -> None:
        self.weight_tape.free()
        self.kv_tape.free()
        self._release(self._machine.regions)
        self.suspension = self._saved = None

    def _leaving(self, suspension: Suspension) -> list[Region]:
        machine, (mode, weights, _) = self._machine, suspension
        leaving = []
        if weights == "discard" or (weights == "offload" and not machine.weight_memory.on_host):
            leaving.append(machine.weight_memory)
        if mode == "recompute" or self.offloads_kv(mode):
            leaving += [machine.kv_memory, machine.work_memory]
        return leaving

    def _release(self, regions: Collection[Region]) -> None:
        for region in regions:
            if region.resident:
                region.release()
        self._machine.platform.empty_cache()

    def _save_kv(self, in_use: InUse) -> _Saved:
        machine = self._machine
        saved = _Saved(in_use.records, list(machine.runner.workspace.lasting(in_use.lengths, in_use.prefill_rows)))
        self.kv_tape.rewind()
        for view in saved.views:
            self.kv_tape.write(view)
        for records, staged in self._batches(saved.records):
            self.kv_tape.write(torch.index_select(machine.runner.state.pool.flatten(1), 0, records, out=staged))
        return saved

    def _restore_kv(self, saved: _Saved) -> None:
        self.kv_tape.rewind()
        for view in saved.views:
            self.kv_tape.read(view)
        for records, staged in self._batches(saved.records):
            self.kv_tape.read(staged)
            self._machine.runner.state.pool.flatten(1).index_copy_(0, records, staged)

    def _batches(self, records: Ints) -> Iterator[tuple[Tensor, Tensor]]:
        """Scattered records cross the bus in large pieces, by way of the staging buffer."""
        staging = self._machine.runner.workspace.staging
        ids = torch.from_numpy(records.astype(np.int64)).to(staging.device)
        for start in range(0, len(ids), len(staging)):
            part = ids[start : start + len(staging)]
            yield part, staging[: len(part)]
