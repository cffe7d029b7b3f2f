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
from loopserve.runtime.memory import Region
from loopserve.runtime.tape import Tape
from loopserve.scheduling.scheduler import Scheduler
from loopserve.scheduling.sequence import Ints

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


@dataclass(frozen=True)
class _Saved:
    """What the KV tape holds. Records go back under their own ids, so tables and the scheduler stay as they are."""

    records: Ints
    views: list[Tensor]


class Residency:
    def __init__(self, machine: Machine, scheduler: Scheduler) -> None:
        self._machine, self._scheduler = machine, scheduler
        self.weight_tape, self.kv_tape = Tape(machine.platform), Tape(machine.platform)
        self.suspension: Suspension | None = None
        self.asleep: set[str] = set()
        self.offloaded_bytes = 0
        self._saved: _Saved | None = None

    def suspend(self, suspension: Suspension, prefix_cache_bytes: int) -> None:
        """Everything is saved before anything is released, so a failure leaves the engine running."""
        machine, (mode, weights, keep_graphs) = self._machine, suspension
        leaving: list[Region] = []
        offloads_weights = weights == "offload" and not machine.weight_memory.on_host
        offloads_kv = mode == "offload" and not machine.kv_memory.on_host
        if offloads_weights or weights == "discard":
            leaving.append(machine.weight_memory)
        if offloads_kv or mode == "recompute":
            leaving += [machine.kv_memory, machine.work_memory]

        if offloads_weights:
            self.weight_tape.rewind()
            self.weight_tape.write(machine.weight_memory.data)
        self._saved = self._save_kv(prefix_cache_bytes) if offloads_kv else None
        machine.platform.synchronize()

        if mode == "recompute":
            self._scheduler.drop_kv()
        if not all(region.stable for region in leaving) or not (keep_graphs or mode == "persist"):
            machine.runner.graphs.delete()
        for region in leaving:
            region.release()
        machine.platform.empty_cache()
        self.suspension, self.asleep = suspension, suspension.tags

    def wake(self, tags: Collection[str]) -> None:
        """All or nothing."""
        machine = self._machine
        owned = {WEIGHTS: [machine.weight_memory], KV_CACHE: [machine.kv_memory, machine.work_memory]}
        absent = [region for tag in TAGS if tag in tags for region in owned[tag] if not region.resident]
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
            machine.platform.synchronize()
            for region in absent:
                if region.resident:
                    region.release()
            machine.platform.empty_cache()
            if isinstance(error, DeviceMemoryError | torch.OutOfMemoryError):
                raise DeviceMemoryError(
                    f"{error}. The engine is still suspended and has lost nothing: free some memory and try again"
                ) from error
            raise
        self.asleep -= set(tags)
        if not self.asleep:
            self.suspension = self._saved = None

    def close(self) -> None:
        for region in self._machine.regions:
            if region.resident:
                region.release()
        self.weight_tape.free()
        self.kv_tape.free()
        self._machine.platform.empty_cache()
        self.suspension = self._saved = None

    def _save_kv(self, prefix_cache_bytes: int) -> _Saved:
        scheduler, machine = self._scheduler, self._machine
        scheduler.cache.evict(scheduler.cache.idle_records - prefix_cache_bytes // machine.record_bytes)
        lengths = {
            tenancy.slot: len(sequence.job.prompt) + sequence.job.max_tokens
            for sequence, tenancy in scheduler.running.items()
        }
        script_rows = int(scheduler.script.rows.home.max(initial=-1)) + 1
        saved = _Saved(scheduler.pool.taken_ids(), list(machine.runner.workspace.lasting(lengths, script_rows)))
        self.kv_tape.rewind()
        for view in saved.views:
            self.kv_tape.write(view)
        for records, staged in self._batches(saved.records):
            self.kv_tape.write(torch.index_select(machine.runner.batch.pool.flatten(1), 0, records, out=staged))
        self.offloaded_bytes += len(saved.records) * machine.record_bytes
        return saved

    def _restore_kv(self, saved: _Saved) -> None:
        self.kv_tape.rewind()
        for view in saved.views:
            self.kv_tape.read(view)
        for records, staged in self._batches(saved.records):
            self.kv_tape.read(staged)
            self._machine.runner.batch.pool.flatten(1).index_copy_(0, records, staged)

    def _batches(self, records: Ints) -> Iterator[tuple[Tensor, Tensor]]:
        """Scattered records cross the bus in large pieces, by way of the staging buffer."""
        staging = self._machine.runner.workspace.staging
        ids = torch.from_numpy(records.astype(np.int64)).to(staging.device)
        for start in range(0, len(ids), len(staging)):
            part = ids[start : start + len(staging)]
            yield part, staging[: len(part)]
