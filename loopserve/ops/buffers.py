"""How a device buffer is declared. Its allocation, the commands that fill it and its fate in a suspend all follow."""

from collections.abc import Callable, Iterator
from enum import Enum, auto
from typing import Any, NamedTuple, get_args

import torch

from loopserve.planning.plan import NewSequence


class Fate(Enum):
    """What becomes of a buffer when a suspend releases its memory."""

    SCRATCH = auto()  # nothing: each tick writes it before reading it
    ZEROED = auto()  # it is zeroed again
    SAVED = auto()  # it is offloaded to the host and restored
    SAVED_BY_SLOT = auto()  # the same, for the slots in use and the positions that each can reach
    SAVED_WITH_POOL = auto()  # the same, even if no slot is in use, since cached prefixes need it


class Buffer(NamedTuple):
    """Stands in a field's annotation, as in `Annotated[Tensor, Buffer("rows", torch.float32)]`."""

    dims: str
    """Its shape, as names from `worker.workspace.buffer_sizes`."""
    dtype: torch.dtype | None = torch.int32
    """None is the model's dtype."""
    fate: Fate = Fate.SCRATCH
    host_writes: bool = False
    """Whether commands can write to it. Its elements must then be 32 bits wide."""
    initial: Callable[[NewSequence], Any] | None = None
    """Gives what is written to a slot's part of it when a sequence is admitted."""
    offset: Callable[[NewSequence], int] | None = None
    """Where in the slot's part that starts, if not at 0."""

    @property
    def ndim(self) -> int:
        return len(self.dims.split())


def slot_buffer(dims: str, dtype: torch.dtype, initial: Callable[[NewSequence], Any], offset: Any = None) -> Buffer:
    """State of a slot, which is written on admission and outlasts a suspend."""
    return Buffer(dims, dtype, Fate.SAVED_BY_SLOT if "positions" in dims.split() else Fate.SAVED, True, initial, offset)


def declarations(owner: type) -> Iterator[tuple[str, Buffer]]:
    """The buffers that a class declares, by dotted name. A `Buffer` on a tuple of tensors holds for each of them."""
    for name, annotation in owner.__annotations__.items():
        kind, *notes = get_args(annotation) or (annotation,)
        if notes and isinstance(notes[0], Buffer) and kind is torch.Tensor:
            yield name, notes[0]
        elif hasattr(kind, "_fields"):
            members = [(field, notes[0]) for field in kind._fields] if notes else declarations(kind)
            yield from ((f"{name}.{field}", buffer) for field, buffer in members)
