"""Writing new weights into a running engine."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from torch import Tensor

from loopserve.checkpoint import TensorFiles
from loopserve.checks import Checker
from loopserve.engine.machine import Machine
from loopserve.errors import CheckpointError, EngineStateError
from loopserve.models.weights import some

NamedTensors: TypeAlias = Iterable[tuple[str, Tensor]] | Mapping[str, Tensor] | str | os.PathLike[str]

_check = Checker(CheckpointError)


class Updates:
    def __init__(self, machine: Machine, on_change: Callable[[], None]) -> None:
        self._platform, self._weights, self._on_change = machine.platform, machine.weights, on_change
        self.version = 0
        self._unwritten: set[str] = set()

    def discard(self) -> None:
        self._unwritten = set(self._weights.targets)

    def require_complete(self) -> None:
        if self._unwritten:
            raise EngineStateError(
                "the weights are incomplete, after a suspend that discarded them or an update that failed part way. "
                f"Call update_weights with {some(self._unwritten)}"
            )

    def checked(self, source: NamedTensors) -> Iterable[tuple[str, Tensor]]:
        """Whatever can be seen ahead is checked whole. A stream is checked as it is read."""
        if isinstance(source, str | os.PathLike):
            if not Path(source).is_dir():
                raise CheckpointError(f"{source} is not a folder")
            files = TensorFiles(Path(source))
            self._weights.check_files(files, whole=False)
            return files.read()
        if not isinstance(source, Iterable):
            raise _check.refuse("the weights", "(name, tensor) pairs, a mapping or a folder", source)
        pairs = source.items() if isinstance(source, Mapping) else source
        return list(self._each_checked(pairs)) if isinstance(pairs, Collection) else self._each_checked(pairs)

    def write(self, pairs: Iterable[tuple[str, Tensor]]) -> None:
        """No tick may be queued. The caller's stream is read outside the engine's own stream and modes."""
        written: set[str] = set()
        try:
            for name, tensor in pairs:
                self._write_one(name, tensor, written)
        except BaseException:
            if written:  # some weights are new, so the rest must be too
                self._unwritten |= self._weights.targets.keys()
            raise
        finally:
            if written:
                self._unwritten -= written
                self.version += 1
                self._on_change()
        if not written:
            raise CheckpointError("the update holds no weights")

    def _write_one(self, name: str, tensor: Tensor, written: set[str]) -> None:
        self._platform.synchronize()  # the caller may still be computing it
        with self._platform.active():
            self._weights.write(name, tensor, written)
        self._platform.synchronize()  # and may reuse its buffer for the next

    def _each_checked(self, pairs: Iterable[Any]) -> Iterator[tuple[str, Tensor]]:
        for pair in pairs:
            if not isinstance(pair, tuple | list) or len(pair) != 2 or not isinstance(pair[1], Tensor):
                raise _check.refuse("each entry of the weights", "a name and a tensor", pair)
            name, tensor = pair
            self._weights.resolve(name, tuple(tensor.shape), tensor.dtype)
            if tensor.is_meta:
                raise CheckpointError(f"the tensor {name!r} is on the meta device, so it has no values")
            yield name, tensor
