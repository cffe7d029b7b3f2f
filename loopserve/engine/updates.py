"""Writing new weights into a running engine."""

import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from loopserve.checkpoint import TensorFiles
from loopserve.checkpoint.fp8 import WEIGHT_SCALES
from loopserve.checks import Checker
from loopserve.engine.protocol import NamedTensors
from loopserve.engine.weight_sources import Loaded, ModuleWeights, open_weights
from loopserve.errors import CheckpointError, EngineOnHoldError
from loopserve.executor.local import Executor
from loopserve.interrupts import interrupts_held
from loopserve.layers.loader import some
from loopserve.models.loading import OwnNames
from loopserve.models.names import TensorNames, divided

__all__ = ["Update", "WeightUpdater", "named_tensor", "open_weights"]

_COMPARED_AT_ONCE = 2**24  # elements, so that comparing two large tensors takes little memory
_PEFT_NAME = re.compile(
    r"(^|\.)(base_model\.model|base_layer|lora_(embedding_)?[AB]|modules_to_save|original_module)\b"
)

_check = Checker(CheckpointError)


def named_tensor(entry: object) -> tuple[str, Tensor]:
    if not isinstance(entry, tuple | list) or len(entry) != 2 or not isinstance(entry[1], Tensor):
        raise _check.refuse("each entry of the weights", "a name and a tensor", entry)
    if isinstance(entry[0], str) and _PEFT_NAME.search(entry[0]):
        raise CheckpointError(
            f"the tensor {entry[0]!r} is part of a PEFT model. Pass the model itself, as in update_weights(model), "
            "or the folder of its adapter, and the adapter is merged."
        )
    if entry[1].is_meta:
        raise CheckpointError(f"the tensor {entry[0]!r} is on the meta device, so it has no values")
    if entry[1].layout != torch.strided:
        raise CheckpointError(f"the tensor {entry[0]!r} is sparse: pass a dense one")
    is_fp8 = entry[1].is_floating_point() and entry[1].element_size() == 1
    if is_fp8 or (isinstance(entry[0], str) and entry[0].endswith((*WEIGHT_SCALES, ".input_scale"))):
        raise CheckpointError(
            f"the tensor {entry[0]!r} is part of a quantised weight. Pass the folder of the FP8 checkpoint, "
            "or each weight times its scale, in 16 bits or more."
        )
    return entry[0], entry[1]


class Update(NamedTuple):
    pairs: Iterable[tuple[str, Tensor]]
    ahead: Iterable[tuple[str, Tensor]] | None
    """The same again, so that other ranks can have all of it before any weight changes. None for a stream."""


class WeightUpdater:
    def __init__(self, executor: Executor, on_change: Callable[[], None]) -> None:
        self._executor, self._loader, self._on_change = executor, executor.worker.loader, on_change
        self._names = TensorNames(executor.worker.model, self._loader.targets)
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
        """A folder, a module or a collection is checked whole, now. Of a stream, only the first tensor is."""
        worker = self._executor.worker
        entries = open_weights(source, worker.config, Loaded(worker.folder, worker.hf_config, worker.tokenizer_folder))
        if isinstance(entries, TensorFiles):
            self._loader.check_files(OwnNames(entries, self._names, keeps_others=True), whole=False)
            if sum(1 for _ in self._each_checked(entries.read())):
                return Update(self._renamed(entries.read()), self._renamed(entries.read()))
        elif isinstance(entries, ModuleWeights):
            if sum(1 for _ in self._each_checked(entries)):
                return Update(self._renamed(entries), self._renamed(entries))
        elif isinstance(entries, Collection):
            if pairs := list(self._each_checked(entries)):
                return Update(pairs, pairs)
        elif first := list(itertools.islice(stream := self._each_checked(entries, is_stream=True), 1)):
            # `chain` would hold on to a list, and so to a tensor that the caller may want to free.
            return Update(itertools.chain(iter(first), stream), None)
        raise CheckpointError("the update holds no weights")

    def write(self, update: Update) -> None:
        """No tick may be queued. The caller's iterator is read outside the engine's own CUDA stream and modes."""
        executor, has_begun = self._executor, False
        written: set[str] = set()
        try:
            executor.stage_weights(update.ahead or ())
            for name, tensor in update.pairs:
                if update.ahead is None:
                    executor.stage_weights([(name, tensor)])
                has_begun = True  # before the copy, which may be interrupted half way
                executor.write_weight(name, tensor, written)
        except BaseException:
            if has_begun:  # some weights are new, so the rest must be too
                self.unwritten |= self._loader.targets.keys()
            raise
        finally:
            with interrupts_held():
                if has_begun:
                    self.unwritten -= written
                    self.version += 1
                    self._on_change()
                executor.drop_staged()

    def _renamed(self, entries: Iterable[Any]) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in map(named_tensor, entries):
            yield from divided(tensor, self._names.own(name))

    def _each_checked(self, entries: Iterable[Any], is_stream: bool = False) -> Iterator[tuple[str, Tensor]]:
        """Leaves out the buffers that the engine computes for itself."""
        tied: dict[str, Tensor | None] = dict.fromkeys(self._executor.worker.model.aliases.values())
        for name, tensor in self._renamed(entries):
            if (own := self._loader.resolve(name, tuple(tensor.shape), tensor.dtype)) is not None:
                dtype = self._loader.targets[own].view.dtype
                if not torch.stack(tensor.detach().aminmax()).to(dtype).isfinite().all():
                    raise CheckpointError(f"the tensor {name!r} holds NaN, infinity or a value too large for {dtype}")
                if own in tied:
                    if (first := tied[own]) is not None and not _equal_as(dtype, first, tensor):
                        raise CheckpointError(f"{name!r} differs from the tensor that it is tied to in this engine")
                    # A stream may reuse the tensor's memory, but the engine has its values before the next one comes.
                    tied[own] = self._loader.stored[own].view if is_stream else tensor
                yield name, tensor


def _equal_as(dtype: torch.dtype, first: Tensor, second: Tensor) -> bool:
    """Whether two matrices have the same values once they are rounded to `dtype`."""
    if (first.data_ptr(), first.stride(), first.dtype) == (second.data_ptr(), second.stride(), second.dtype):
        return True
    rows = max(1, _COMPARED_AT_ONCE // first.shape[1])
    blocks = zip(first.detach().split(rows), second.detach().split(rows), strict=True)
    return all(torch.equal(one.to(dtype), other.to(one.device, dtype)) for one, other in blocks)
