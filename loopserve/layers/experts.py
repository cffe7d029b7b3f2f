"""A mixture of SwiGLU experts with a sigmoid router."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from loopserve.errors import CheckpointError
from loopserve.layers.block import Branch
from loopserve.layers.linear import Linear
from loopserve.layers.weights import BIAS, WeightMap
from loopserve.ops import Matrix, Ops, SoftCaps
from loopserve.ops.state import DeviceState
from loopserve.planning.shapes import ModelShape


class ExpertLinear(Linear):
    """The matrices of all experts, one below the other. A row reads only those of its own experts."""

    @classmethod
    def stacked(cls, weights: WeightMap, name: str, experts: int, outputs: int, inputs: int) -> Self:
        linear = cls.plain(weights, name, experts * outputs, inputs)
        weights.describe(name, shape=(experts, outputs, inputs))
        return linear


class Size(NamedTuple):
    nbytes: int
    elements: int


def dense_and_expert_sizes(linears: Sequence[Linear]) -> tuple[Size, Size]:
    """Of the matrices that every row reads whole, and of those of all experts."""

    def size(of_experts: bool) -> Size:
        group = [linear for linear in linears if isinstance(linear, ExpertLinear) == of_experts]
        return Size(sum(linear.nbytes for linear in group), sum(linear.elements for linear in group))

    return size(False), size(True)


@dataclass(frozen=True)
class Experts(Branch):
    router: Tensor
    """[expert, input], in float32."""
    bias: Tensor | None
    """Added to the scores for the choice of experts, but not for their weights."""
    gate_up: ExpertLinear
    down: ExpertLinear
    scale: float
    """What the weights of a row's experts add up to."""
    caps: SoftCaps | None

    @classmethod
    def named(
        cls,
        weights: WeightMap,
        shape: ModelShape,
        *,
        router: str,
        gate_up: str,
        down: str,
        bias: str | None = None,
        scale: float = 1.0,
        caps: SoftCaps | None = None,
    ) -> Self:
        """The tensors `gate_up` and `down` are [expert, output, input]. In `gate_up`, gate and up rows alternate."""
        count, size, width = shape.experts.count, shape.experts.size, shape.hidden_size
        if not 0 < shape.experts.top_k <= count:
            raise CheckpointError(f"config.json asks for {shape.experts.top_k} of {count} experts for each token")
        return cls(
            weights.tensor(router, count, width, dtype=torch.float32),
            None if bias is None else weights.tensor(bias, count, dtype=torch.float32, noise=BIAS),
            ExpertLinear.stacked(weights, gate_up, count, 2 * size, width),
            ExpertLinear.stacked(weights, down, count, width, size),
            scale,
            caps,
        )

    @property
    def linears(self) -> Sequence[Linear]:
        return Linear(self.router), self.gate_up, self.down

    def run(self, ops: Ops, state: DeviceState, metadata: Any, following: Matrix) -> None:
        ops.route_rows(state, self.router, self.bias)
        ops.expert_swiglu(state, self.gate_up.weight, self.caps)
        ops.project_experts(state, self.down.weight, self.scale)
