"""The SwiGLU MLP."""

from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor

from loopserve.layers.block import ProjectedBranch
from loopserve.layers.linear import Linear
from loopserve.layers.weights import WeightMap
from loopserve.ops import Matrix, Ops
from loopserve.ops.state import DeviceState
from loopserve.planning.shapes import ModelShape


@dataclass(frozen=True)
class GatedMlp(ProjectedBranch):
    bias: Tensor | None = None  # of gate and up

    @classmethod
    def named(cls, weights: WeightMap, gate_up: str | tuple[str, str], down: str, shape: ModelShape) -> Self:
        return cls(
            Linear.gate_up(weights, gate_up, shape),
            Linear.plain(weights, down, shape.hidden_size, shape.intermediate_size),
        )

    def run(self, ops: Ops, state: DeviceState, metadata: Any, following: Matrix) -> None:
        ops.swiglu(state, self.input.weight, self.bias, self.input.gains)
        ops.project_branch(state, state.inner, self.output.weight, following)
