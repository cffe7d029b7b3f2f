"""Writing new weights into a running engine."""

import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from loopserve.checkpoint import TensorFiles, eos_token_ids
from loopserve.checkpoint.packed_weight import PackedWeight
from loopserve.checkpoint.quantized_files import WEIGHT_SCALES
from loopserve.engine.protocol import NamedTensors
from loopserve.engine.weight_sources import Loaded, ModuleWeights, open_weights
from loopserve.errors import CheckpointError, EngineOnHoldError
from loopserve.executor.local import Executor
from loopserve.layers.loader import Weight, dtype_of, some
from loopserve.models.loading import RenamedFiles
from loopserve.models.names import TensorNames, divided
from loopserve.settings.checks import Checker
from loopserve.system.interrupts import interrupts_held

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
    if is_fp8 or (isinstance(entry[0], str) and entry[0].endswith((*WEIGHT_SCALES, "weight_packed", ".input_scale"))):
        raise CheckpointError(
            f"the tensor {entry[0]!r} is part of a quantised weight. Pass the folder of the quantised checkpoint, "
            "or each weight times its scale, in 16 bits or more."
        )
    return entry[0], entry[1]


class Update(NamedTuple):
    pairs: Iterable[tuple[str, Weight]]
    ahead: Iterable[tuple[str, Weight]] | None
    """A second pass over `pairs`, which other ranks receive before any weight changes. None for a stream."""
    lone_heads: dict[str, Tensor]
    """The tied heads that a partial update holds without their embedding. A stream adds them at its end."""


class WeightUpdater:
    def __init__(self, executor: Executor, on_change: Callable[[], None]) -> None:
        self._executor, self._loader, self._on_change = executor, executor.worker.loader, on_change
        worker = executor.worker
        self._names, self._aliases = TensorNames(worker.model, self._loader.targets), worker.model.aliases
        eos = eos_token_ids(worker.folder, worker.hf_config) | worker.model.stop_tokens
        self.loaded = Loaded(worker.folder, worker.hf_config, worker.tokenizer_folder, eos)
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
        entries = open_weights(source, self._executor.worker.config, self.loaded)
        lone: dict[str, Tensor] = {}
        if isinstance(entries, TensorFiles):
            self._loader.check_files(files := RenamedFiles(entries, self._names, keeps_others=True), whole=False)
            read = partial(self._loader.read, files)
            if sum(1 for _ in self._each_checked(read(), lone)):
                return Update(self._renamed(read()), self._renamed(read()), lone)
        elif isinstance(entries, ModuleWeights):
            if sum(1 for _ in self._each_checked(entries, lone)):
                return Update(self._renamed(entries), self._renamed(entries), lone)
        elif isinstance(entries, Collection):
            if pairs := list(self._each_checked(entries, lone)):
                return Update(pairs, pairs, lone)
        elif self._loader.packings:  # a stream would change other weights before it came to a packed one
            raise CheckpointError(
                "an engine with packed weights takes no stream of tensors. Pass the folder of a checkpoint in the same "
                "format, or a mapping of the weights that are not packed."
            )
        elif first := list(itertools.islice(stream := self._each_checked(entries, lone, is_stream=True), 1)):
            # `chain` would hold on to a list, and so to a tensor that the caller may want to free.
            return Update(itertools.chain(iter(first), stream), None, lone)
        raise CheckpointError("the update holds no weights")

    def write(self, update: Update) -> None:
        """No tick may be queued. The caller's iterator is read outside the engine's own CUDA stream and modes."""
        executor, has_begun = self._executor, False
        written: set[str] = set()
        try:
            executor.stage_weights(update.ahead or ())
            for name, tensor in update.pairs:
                while update.lone_heads:
                    self._check_lone_head(*update.lone_heads.popitem())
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

    def _renamed(self, entries: Iterable[Any]) -> Iterator[tuple[str, Weight]]:
        for entry in entries:
            match entry:
                case (str(name), PackedWeight() as weight):  # from files, under the model's name
                    yield name, weight if name in self._loader.packings else weight.widen()
                case _:
                    name, tensor = named_tensor(entry)
                    yield from divided(tensor, self._names.in_model(name))

    def _each_checked(
        self, entries: Iterable[Any], lone_heads: dict[str, Tensor], is_stream: bool = False
    ) -> Iterator[tuple[str, Weight]]:
        """Leaves out the buffers that the engine computes for itself, and a tied head whose embedding comes too."""
        tied: dict[str, Tensor] = {}
        given: set[str] = set()
        for name, tensor in self._renamed(entries):
            if (target := self._loader.resolve(name, tuple(tensor.shape), dtype_of(tensor))) is None:
                continue
            if isinstance(tensor, PackedWeight):  # its values were checked as it was read
                given.add(target)
                yield name, tensor
                continue
            dtype = self._loader.targets[target].view.dtype
            if not torch.stack(tensor.detach().aminmax()).to(dtype).isfinite().all():
                raise CheckpointError(f"the tensor {name!r} holds NaN, infinity or a value too large for {dtype}")
            if target in self._aliases.values():
                if target in tied and not _equal_as(dtype, tied[target], tensor):
                    raise CheckpointError(f"{name!r} differs from the tensor that it is tied to in this engine")
                if not is_stream:
                    tied[target] = tensor
                elif name == target:
                    # A stream may reuse the memory, but the engine has the values before the next tensor comes.
                    tied[target] = self._loader.stored[target].view
                elif target not in tied:
                    tied[target] = tensor.detach().clone()
            if name == target:
                given.add(target)
                yield name, tensor
        for head, embedding in self._aliases.items():
            if embedding in tied and embedding not in given:
                if self._loader.targets.keys() - given - {embedding}:  # a whole model may keep the pair under any name
                    lone_heads[head] = tied[embedding]
                yield head, tied[embedding]

    def _check_lone_head(self, name: str, head: Tensor) -> None:
        """Refuses the head of an untied model. It runs in `write`, since the weights may be offloaded until then."""
        view = self._loader.stored[embedding := self._aliases[name]].view
        if embedding not in self.unwritten and not _equal_as(view.dtype, view, head):
            raise CheckpointError(
                f"{name!r} differs from the tensor that it is tied to in this engine. "
                f"To change both, send {embedding!r} first or in the same call."
            )


def _equal_as(dtype: torch.dtype, first: Tensor, second: Tensor) -> bool:
    """Whether two matrices have the same values once they are rounded to `dtype`."""
    if (first.data_ptr(), first.stride(), first.dtype) == (second.data_ptr(), second.stride(), second.dtype):
        return True
    rows = max(1, _COMPARED_AT_ONCE // first.shape[1])
    blocks = zip(first.detach().split(rows), second.detach().split(rows), strict=True)
    return all(torch.equal(one.to(dtype), other.to(one.device, dtype)) for one, other in blocks)
