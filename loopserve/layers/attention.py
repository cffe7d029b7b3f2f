"""Self-attention with RoPE, over the paged KV cache."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from loopserve.layers.block import ProjectedBranch
from loopserve.ops import Matrix, Ops, QkvWeights
from loopserve.ops.state import DeviceState
from loopserve.planning.shapes import ModelShape


@dataclass(frozen=True)
class Attention(ProjectedBranch):
    layer: int
    """Its index within a record, from `places_in_record`."""
    scale: float
    bias: Tensor | None = None
    head_norms: Tensor | None = None
    eps: float = 0.0
    gains: Tensor | None = None
    gain_scale: float = 1.0
    slides: ClassVar[bool] = False

    @staticmethod
    def build_metadata(ops: Ops, state: DeviceState) -> Any:
        ops.rotary(state)
        return ops.plan_attention(state)

    def run(self, ops: Ops, state: DeviceState, metadata: Any, following: Matrix, is_last: bool = False) -> None:
        """If it `is_last` in the model, the unread rows stop once their K and V are stored."""
        projection = QkvWeights(
            self.input.weight, self.bias, self.head_norms, self.eps, self.gains, self.gain_scale, self.output.weight
        )
        ops.project_qkv(state, projection, self.layer)
        if is_last:
            state = state.without_unread_rows()
        ops.attend(state, metadata, self.layer, self.scale)
        ops.project_branch(state, state.attended, self.output.weight, following)

    def key_peak(self, norm: Tensor | None, shape: ModelShape) -> float:
        """The largest channel in a head of K over its median one, as estimated from the weights."""
        keys = slice(shape.qkv_sizes[0], shape.qkv_sizes[0] + shape.key_size)
        squares = (self.input.rows(keys.start, keys.stop) * (1 if norm is None else norm)).square().sum(1)
        if self.bias is not None:
            squares += self.bias[keys].float().square()
        squares = squares.view(-1, shape.head_dim)
        if self.head_norms is not None:
            squares *= self.head_norms[1].float().square()
        return float((squares.amax(1) / squares.median(1).values.clamp_min(torch.finfo().tiny)).max().sqrt())


@dataclass(frozen=True)
class SlidingAttention(Attention):
    """Sees only the model's window. It has its own RoPE table and its own list of work."""

    slides = True

    @staticmethod
    def build_metadata(ops: Ops, state: DeviceState) -> Any:
        state = state.for_sliding_layers()
        return state, Attention.build_metadata(ops, state)

    def run(self, ops: Ops, state: DeviceState, metadata: Any, following: Matrix, is_last: bool = False) -> None:
        sliding_state, plan = metadata
        super().run(ops, sliding_state, plan, following, is_last)
