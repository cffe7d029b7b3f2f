"""A residual block is an RMS norm, a branch such as attention or an MLP, and the addition of the branch's output.

One kernel does a block's addition together with the next block's norm, so the norms are run from here.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from loopserve.layers.linear import Linear
from loopserve.ops import Ops, Residual
from loopserve.ops.state import DeviceState


@dataclass(frozen=True)
class Branch(ABC):
    """Starts with a GEMM of `state.normed` by `input`, and ends with a GEMM by `output` into `state.branch`."""

    input: Linear
    output: Linear

    @staticmethod
    def build_metadata(ops: Ops, state: DeviceState) -> Any:
        """The metadata that all branches of this kind share in one pass over the rows."""
        return None

    @abstractmethod
    def run(self, ops: Ops, state: DeviceState, metadata: Any) -> Tensor:
        """Run all but the last GEMM, and return that one's input."""


class Block(NamedTuple):
    norm: Tensor | None
    branch: Branch
    residual: Residual = Residual()


Metadata: TypeAlias = dict[type[Branch], Any]


class Stack:
    """Blocks in sequence. Before `run`, the caller fills `state.residual` and norms it by `first_norm`."""

    def __init__(self, blocks: Sequence[Block], eps: float, input_norm: Tensor | None = None) -> None:
        """In a model with a prelude, `input_norm` is applied to the residual stream itself before the first block."""
        self.blocks, self.eps, self.input_norm, self.first_norm = blocks, eps, input_norm, blocks[0].norm
        self.linears = [linear for block in blocks for linear in (block.branch.input, block.branch.output)]
        self._kinds = list(dict.fromkeys(type(block.branch) for block in blocks))

    def build_metadata(self, ops: Ops, state: DeviceState) -> Metadata:
        return {kind: kind.build_metadata(ops, state) for kind in self._kinds}

    def run(
        self, ops: Ops, state: DeviceState, metadata: Metadata, norm: Tensor | None = None, to_hidden: bool = False
    ) -> None:
        """The result is left in `state.residual`. With `to_hidden` it also goes, after `norm`, into `state.hidden`."""
        for (_, branch, residual), following in zip_longest(self.blocks, self.blocks[1:]):
            x, last = branch.run(ops, state, metadata[type(branch)]), following is None
            ops.project_branch(state, x, branch.output.weight, (following or self.blocks[0]).branch.input.weight)
            ops.add_norm(state, residual, norm if last else following.norm, self.eps, to_hidden and last)
