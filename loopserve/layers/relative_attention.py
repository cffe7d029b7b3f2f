"""Self-attention without RoPE: scores get a learned bias by distance, and K and V pass through short convolutions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from loopserve.layers.block import Branch
from loopserve.layers.linear import Linear
from loopserve.ops import HeadWeights, Matrix, Ops
from loopserve.ops.state import DeviceState


@dataclass(frozen=True)
class RelativeAttention(Branch):
    """Each projection has the outputs that its buffer in `RelativeBuffers` names."""

    query: Linear
    key: Linear
    value: Linear
    output: Linear
    heads: HeadWeights
    layer: int
    """Its index within a record, from `places_in_record`."""
    scale: float
    has_three_inputs: bool
    """Whether K and V are projected from `mixing.inputs`, and only the rest from `normed`."""
    slides: ClassVar[bool] = False

    @property
    def linears(self) -> Sequence[Linear]:
        return self.query, self.key, self.value, self.output

    @classmethod
    def build_metadata(cls, ops: Ops, state: DeviceState) -> Any:
        state = state.for_sliding_layers() if cls.slides else state
        return state, ops.plan_attention(state)

    def run(self, ops: Ops, state: DeviceState, metadata: Any, following: Matrix) -> None:
        (state, plan), buffers = metadata, state.relative
        key_input, value_input = (state.mixing.inputs[at] if self.has_three_inputs else state.normed for at in (0, 1))
        keys, values = (buffers.key_or_value_side(at, self.key.weight.shape[0]) for at in (0, 1))
        # The largest GEMM comes first, so that it fills its pipeline while the inputs are being mixed.
        query = state.normed, self.query.weight, buffers.query_side
        ops.linears(state, [query, (key_input, self.key.weight, keys), (value_input, self.value.weight, values)])
        ops.prepare_heads(state, keys, values, self.heads, self.layer)
        ops.attend(state, plan, self.layer, self.scale, self.heads.profiles.shape[1])
        ops.project_branch(state, state.attended, self.output.weight, following)


@dataclass(frozen=True)
class SlidingRelativeAttention(RelativeAttention):
    """Sees only the model's window."""

    slides = True
