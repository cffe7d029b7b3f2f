"""A model's structure is a list of stages, and `run_phase` is the one forward pass that walks it.

A position carries a *state* from stage to stage, which starts as its embedding. Some models also carry a
*second state*: the prelude's output, or the state of an inner loop. With mixed residuals, each of the two is a
stage's sums of branch outputs, and each block says which of them it reads.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

from torch import Tensor

from loopserve.layers.block import Block
from loopserve.layers.linear import Linear
from loopserve.ops import Mix
from loopserve.ops.state import Phase

T = TypeVar("T")


@dataclass(frozen=True)
class Carried:
    """A stage's input is the state."""


@dataclass(frozen=True)
class Added:
    """A stage's input is the sum of the two states."""


class Adapted(NamedTuple):
    """A stage's input is a projection of the two states, side by side."""

    adapter: Linear


class ToState(NamedTuple):
    """A stage's output replaces the state. With a `step`, the state moves only that share of the way to the output."""

    step: float = 1.0


@dataclass(frozen=True)
class ToSecondState:
    """A stage's output replaces the second state."""


class ToFirstStates(NamedTuple):
    """Before a position's first loop, a stage's output becomes both of its states, apart from any given here."""

    spread: float | None = None
    """The state is normal noise with this standard deviation."""
    second: Tensor | None = None
    """The second state is this vector."""


@dataclass(frozen=True)
class Stage:
    """Some layers, when they run, where their input comes from and where their output goes."""

    blocks: Sequence[Block]
    phase: Phase = Phase.CORE
    input: Carried | Added | Adapted = Carried()
    input_norm: Tensor | None = None
    """Applied to the input itself, before the first block."""
    norm: Tensor | None = None
    """Applied to the output."""
    output: ToState | ToSecondState | ToFirstStates = ToState()  # noqa: RUF009  (a tuple)
    output_mix: Mix | None = None
    """With mixed residuals, a coda's output."""

    def __post_init__(self) -> None:
        if not isinstance(self.input, Carried | Added | Adapted):
            raise TypeError(f"a stage's input must be Carried(), Added() or Adapted(adapter), not {self.input!r}")
        if not isinstance(self.output, ToState | ToSecondState | ToFirstStates):
            raise TypeError(
                f"a stage's output must be ToState(), ToSecondState() or ToFirstStates(), not {self.output!r}"
            )

    @property
    def linears(self) -> list[Linear]:
        adapter = [self.input.adapter] if isinstance(self.input, Adapted) else []
        return [linear for block in self.blocks for linear in block.branch.linears] + adapter


class Backend(Protocol[T]):
    """What runs the stages: the engine's kernels, or PyTorch with gradients. `T` stands for the residual stream."""

    def read_state(self, stage: Stage) -> T:
        """Like the next two, this includes the stage's `input_norm`."""

    def add_states(self, stage: Stage) -> T: ...

    def adapt_states(self, stage: Stage, adapter: Linear) -> T: ...

    def run_blocks(self, stage: Stage, stream: T) -> T: ...

    def write_state(self, stage: Stage, stream: T, step: float) -> None:
        """Like the next two, this includes the stage's `norm`."""

    def write_second_state(self, stage: Stage, stream: T) -> None: ...

    def start_states(self, stage: Stage, stream: T, spread: float | None, second: Tensor | None) -> None: ...


def run_phase(stages: Sequence[Stage], backend: Backend[T]) -> None:
    """Run a prelude, one loop or a coda."""
    for stage in stages:
        match stage.input:
            case Carried():
                stream = backend.read_state(stage)
            case Added():
                stream = backend.add_states(stage)
            case Adapted(adapter):
                stream = backend.adapt_states(stage, adapter)
        stream = backend.run_blocks(stage, stream)
        match stage.output:
            case ToState(step):
                backend.write_state(stage, stream, step)
            case ToSecondState():
                backend.write_second_state(stage, stream)
            case ToFirstStates(spread, second):
                backend.start_states(stage, stream, spread, second)
