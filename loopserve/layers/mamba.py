"""A Mamba-2 layer. Its state belongs to a slot, and starts anew at position 0."""

from dataclasses import dataclass
from typing import Any

from loopserve.layers.block import ProjectedBranch
from loopserve.ops import MambaWeights, Matrix, Ops
from loopserve.ops.state import DeviceState


@dataclass(frozen=True)
class Mamba(ProjectedBranch):
    weights: MambaWeights
    layer: int
    """Its index within a slot's state."""

    @staticmethod
    def build_metadata(ops: Ops, state: DeviceState) -> Any:
        return ops.plan_mamba(state)

    def run(self, ops: Ops, state: DeviceState, metadata: Any, following: Matrix) -> None:
        ops.linear(state, state.normed, self.input.weight, state.mamba.projected, state.counts.computed)
        ops.run_mamba(state, metadata, self.weights, self.layer)
        ops.project_branch(state, state.mamba.gated, self.output.weight, following)
