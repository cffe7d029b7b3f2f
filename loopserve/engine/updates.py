"""Writing new weights into a running engine."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from loopserve.checkpoint import TensorFiles
from loopserve.checks import Checker
from loopserve.engine.protocol import NamedTensors
from loopserve.errors import CheckpointError, EngineOnHoldError
from loopserve.executor.local import Executor
from loopserve.layers.loader import some

_check = Checker(CheckpointError)


def open_weights(source: NamedTensors) -> TensorFiles | Iterable[Any]:
    """The files of a folder, or else the entries that the caller gave."""
    if isinstance(source, str | os.PathLike):
        if not Path(source).is_dir():
            raise CheckpointError(f"{source} is not a folder")
        return TensorFiles(Path(source))
    if not isinstance(source, Iterable):
        raise _check.refuse("the weights", "(name, tensor) pairs, a mapping or a folder", source)
    return source.items() if isinstance(source, Mapping) else source


def named_tensor(entry: object) -> tuple[str, Tensor]:
    if not isinstance(entry, tuple | list) or len(entry) != 2 or not isinstance(entry[1], Tensor):
        raise _check.refuse("each entry of the weights", "a name and a tensor", entry)
    if entry[1].is_meta:
        raise CheckpointError(f"the tensor {entry[0]!r} is on the meta device, so it has no values")
    return entry[0], entry[1]


class Update(NamedTuple):
    pairs: Iterable[tuple[str, Tensor]]
    ahead: Iterable[tuple[str, Tensor]] | None
    """The same again, so that other ranks can have all of it before any weight changes. None for a stream."""


class WeightUpdater:
    def __init__(self, executor: Executor, on_change: Callable[[], None]) -> None:
        self._executor, self._loader, self._on_change = executor, executor.worker.loader, on_change
        self.version = 0
        self.unwritten: set[str] = set()

    def discard(self) -> None:
        self.unwritten = set(self._loader.targets)

    def require_complete(self) -> None:
        if self.unwritten:
            raise EngineOnHoldError(
                "the weights are incomplete, after a suspend that discarded them or an update that failed part way. "
                f"Call update_weights with {some(self.unwritten)}"
            )

    def checked(self, source: NamedTensors) -> Update:
        """A folder or a collection is checked whole, now. A stream is checked as it is read."""
        entries = open_weights(source)
        if isinstance(entries, TensorFiles):
            self._loader.check_files(entries, whole=False)
            return Update(entries.read(), entries.read())
        if isinstance(entries, Collection):
            pairs = list(self._each_checked(entries))
            return Update(pairs, pairs)
        return Update(self._each_checked(entries), None)

    def write(self, update: Update) -> None:
        """No tick may be queued. The caller's iterator is read outside the engine's own CUDA stream and modes."""
        executor = self._executor
        written: set[str] = set()
        try:
            executor.stage_weights(update.ahead or ())
            for name, tensor in update.pairs:
                if update.ahead is None:
                    executor.stage_weights([(name, tensor)])
                executor.write_weight(name, tensor, written)
        except BaseException:
            if written:  # some weights are new, so the rest must be too
                self.unwritten |= self._loader.targets.keys()
            raise
        finally:
            if written:
                self.unwritten -= written
                self.version += 1
                self._on_change()
            executor.drop_staged()
        if not written:
            raise CheckpointError("the update holds no weights")

    def _each_checked(self, entries: Iterable[Any]) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in map(named_tensor, entries):
            self._loader.resolve(name, tuple(tensor.shape), tensor.dtype)
            yield name, tensor
