"""Self-attention with RoPE, over the paged KV cache."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from loopserve.layers.block import Branch
from loopserve.ops import Ops, QkvWeights
from loopserve.ops.state import DeviceState


@dataclass(frozen=True)
class Attention(Branch):
    layer: int
    """Its index within a record."""
    scale: float
    bias: Tensor | None = None
    head_norms: Tensor | None = None
    eps: float = 0.0

    @staticmethod
    def build_metadata(ops: Ops, state: DeviceState) -> Any:
        ops.rotary(state)
        return ops.plan_attention(state)

    def run(self, ops: Ops, state: DeviceState, metadata: Any) -> Tensor:
        ops.project_qkv(state, QkvWeights(self.input.weight, self.bias, self.head_norms, self.eps), self.layer)
        ops.attend(state, metadata, self.layer, self.scale)
        return state.attended
