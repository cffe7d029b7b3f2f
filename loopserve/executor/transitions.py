"""Suspend, resume and weight updates from rank 0: a step that may fail ends everywhere before the next starts."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from loopserve.engine.interrupts import interrupts_held
from loopserve.engine.machine import Machine
from loopserve.engine.residency import InUse, Residency, Suspension
from loopserve.engine.updates import NamedTensors, Updates
from loopserve.executor.crew import Crew
from loopserve.executor.shard import Cut


class GroupResidency(Residency):
    def __init__(self, machine: Machine, crew: Crew) -> None:
        super().__init__(machine)
        self._crew = crew

    def save(self, suspension: Suspension, in_use: InUse | None) -> bool:
        own = partial(super().save, suspension, in_use)
        if in_use is None:
            return all(self._crew.together(own, "save", suspension, None, 0))
        lengths, rows = list(in_use.lengths.items()), in_use.prefill_rows
        return all(self._crew.together(own, "save", suspension, lengths, rows, payload=in_use.records.data))

    def release(self, suspension: Suspension, keeps_graphs: bool) -> None:
        with self._crew.vital():
            self._crew.together(partial(super().release, suspension, keeps_graphs), "release", suspension, keeps_graphs)

    def restore(self, tags: Collection[str]) -> None:
        try:
            self._crew.together(partial(super().restore, tags), "restore", list(tags))
        except Exception:
            with self._crew.vital():
                self._crew.together(self.undo_restore, "undo_restore")
            raise

    def wake(self, tags: Collection[str]) -> None:
        with self._crew.vital():
            self._crew.together(partial(super().wake, tags), "wake", list(tags))


class GroupUpdates(Updates):
    """Each worker is sent its parts, and keeps them in host memory until every rank has what it needs.

    That covers the whole update if it can be checked whole, and one tensor of a stream.
    """

    def __init__(
        self, machine: Machine, on_change: Callable[[], None], crew: Crew, cuts: Sequence[Mapping[str, Cut]]
    ) -> None:
        super().__init__(machine, on_change)
        self._crew, self._cuts, self._dtype = crew, cuts, machine.runner.state.pool.dtype

    def checked(self, source: NamedTensors) -> Iterable[tuple[str, Tensor]]:
        pairs = super().checked(source)
        if isinstance(source, str | os.PathLike):  # read twice, so that rank 0 need not hold it all
            return self._staged_whole(pairs, super().checked(source))
        return self._staged_whole(pairs, pairs) if isinstance(pairs, list) else map(self._stage, pairs)

    def write(self, pairs: Iterable[tuple[str, Tensor]]) -> None:
        try:
            super().write(pairs)
        finally:
            if self._crew.failure is None:
                with interrupts_held():
                    self._crew.together(lambda: None, "unstage")

    def _write_one(self, name: str, tensor: Tensor, written: set[str]) -> None:
        with interrupts_held():
            super()._write_one(name, tensor, written)
            with self._crew.vital():
                self._crew.together(lambda: None, "write", name)

    def _staged_whole(
        self, ahead: Iterable[tuple[str, Tensor]], pairs: Iterable[tuple[str, Tensor]]
    ) -> Iterator[tuple[str, Tensor]]:
        for pair in ahead:
            self._stage(pair)
        yield from pairs

    def _stage(self, pair: tuple[str, Tensor]) -> tuple[str, Tensor]:
        name, tensor = pair
        self._platform.synchronize()  # the caller may still be computing it
        parts = {
            rank: _raw(cuts[name].of(tensor.detach()), self._dtype)
            for rank, cuts in enumerate(self._cuts)
            if rank and name in cuts
        }
        if parts:
            with interrupts_held():
                self._crew.together(lambda: None, "stage", name, payload=lambda rank: parts.get(rank, b""))
        return pair


def _raw(tensor: Tensor, dtype: torch.dtype) -> memoryview:
    """Always a copy: a storage that numpy has seen cannot be resized, which a sharded trainer does to its own."""
    return torch.empty(tensor.shape, dtype=dtype, device="cpu").copy_(tensor).view(torch.uint8).numpy().data
