"""The pieces that families are built from, and the way in which a stack of them runs."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from loopserve.ops import Ops
from loopserve.ops.state import DeviceState
from loopserve.ops.weights import MambaWeights, QkvWeights, Residual


@dataclass(frozen=True)
class Branch(ABC):
    """Reads `state.normed`, and ends with the product by `output` into `state.branch`."""

    output: Tensor

    @staticmethod
    def plan(ops: Ops, state: DeviceState) -> Any:
        """What all branches of this kind share in one pass over the rows."""
        return None

    @property
    @abstractmethod
    def input(self) -> Tensor:
        """The first matrix."""

    @abstractmethod
    def run(self, ops: Ops, state: DeviceState, plan: Any) -> Tensor:
        """All but the last product, whose input it returns."""


@dataclass(frozen=True)
class Attention(Branch):
    projection: QkvWeights
    layer: int
    """Its place in a record."""
    scale: float

    @staticmethod
    def plan(ops: Ops, state: DeviceState) -> Any:
        ops.rotary(state)
        return ops.plan_attention(state)

    @property
    def input(self) -> Tensor:
        return self.projection.weight

    def run(self, ops: Ops, state: DeviceState, plan: Any) -> Tensor:
        ops.project_qkv(state, self.projection, self.layer)
        ops.attend(state, plan, self.layer, self.scale)
        return state.attended


@dataclass(frozen=True)
class SwiGlu(Branch):
    gate_up: Tensor

    @property
    def input(self) -> Tensor:
        return self.gate_up

    def run(self, ops: Ops, state: DeviceState, plan: Any) -> Tensor:
        ops.swiglu(state, self.gate_up)
        return state.inner


@dataclass(frozen=True)
class Mamba(Branch):
    projection: Tensor
    weights: MambaWeights
    layer: int
    """Its place in a slot's state."""

    @staticmethod
    def plan(ops: Ops, state: DeviceState) -> Any:
        return ops.plan_mamba(state)

    @property
    def input(self) -> Tensor:
        return self.projection

    def run(self, ops: Ops, state: DeviceState, plan: Any) -> Tensor:
        ops.linear(state, state.normed, self.projection, state.mamba.projected, state.counts.computed)
        ops.run_mamba(state, plan, self.weights, self.layer)
        return state.mamba.gated


class Block(NamedTuple):
    norm: Tensor
    branch: Branch
    residual_rule: Residual


Plans: TypeAlias = dict[type[Branch], Any]


class Stack:
    """A pass is `plan`, then an operation that fills `residual` and `normed` by `first_norm`, then `run`."""

    def __init__(self, blocks: Sequence[Block], eps: float) -> None:
        self.blocks, self._eps = blocks, eps
        self._kinds = list(dict.fromkeys(type(block.branch) for block in blocks))
        self.first_norm = blocks[0].norm
        self.elements = sum(block.branch.input.numel() + block.branch.output.numel() for block in blocks)

    def plan(self, ops: Ops, state: DeviceState) -> Plans:
        return {kind: kind.plan(ops, state) for kind in self._kinds}

    def run(
        self, ops: Ops, state: DeviceState, plans: Plans, norm: Tensor | None = None, closing: bool = False
    ) -> None:
        """`norm` and `closing` are those of the last block's `add_norm`."""
        for (_, branch, residual_rule), following in zip_longest(self.blocks, self.blocks[1:]):
            x, last = branch.run(ops, state, plans[type(branch)]), following is None
            ops.project_branch(state, x, branch.output, (following or self.blocks[0]).branch.input)
            ops.add_norm(state, residual_rule, norm if last else following.norm, self._eps, closing and last)
