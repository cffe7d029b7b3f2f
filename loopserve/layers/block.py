"""A residual block is an RMS norm, a branch such as attention or an MLP, and the addition of the branch's output."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from loopserve.layers.linear import Linear
from loopserve.ops import Join, Matrix, Mix, Ops, Residual
from loopserve.ops.state import DeviceState


class Branch(ABC):
    """Reads `state.normed`, and leaves its output as `ops.project_branch` does."""

    @property
    @abstractmethod
    def linears(self) -> Sequence[Linear]:
        """The matrices that a row reads, in order."""

    @staticmethod
    def build_metadata(ops: Ops, state: DeviceState) -> Any:
        """The metadata that all branches of this kind share in one pass over the rows."""
        return None

    @abstractmethod
    def run(self, ops: Ops, state: DeviceState, metadata: Any, following: Matrix) -> None:
        """`following` is the next branch's first matrix, which may be prefetched."""


@dataclass(frozen=True)
class ProjectedBranch(Branch):
    """A branch that starts with one GEMM and ends with another."""

    input: Linear
    output: Linear

    @property
    def linears(self) -> Sequence[Linear]:
        return self.input, self.output


class Mixing(NamedTuple):
    """In a model with mixed residuals: where a branch's inputs come from, and where its output goes."""

    mix: Mix
    join: Join


class Block(NamedTuple):
    norm: Tensor | None
    branch: Branch
    residual: Residual = Residual()
    mixing: Mixing | None = None
    """Takes the place of `norm` and `residual`."""
