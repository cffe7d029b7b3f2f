"""Huginn: Raven with a norm before each branch and after each sum."""

from collections.abc import Collection, Mapping
from typing import Any

from loopserve.checkpoint.config import factor, flag
from loopserve.errors import CheckpointError
from loopserve.layers.attention import Attention
from loopserve.layers.block import Block
from loopserve.layers.linear import Linear
from loopserve.layers.mlp import GatedMlp
from loopserve.layers.rope import Rope
from loopserve.layers.weights import BIAS, WeightMap
from loopserve.models.raven import Raven
from loopserve.ops import Residual

_RETROFITS = (
    "That marks the retrofitted recurrent models, which need a plug-in. "
    "The one in loopserve's examples/recurrent_llama runs Recurrent-Llama and Recurrent-TinyLlama."
)


class Huginn(Raven):
    stop_tokens = frozenset({65504, 65505, 65508})
    assistant_role = "Huginn"
    is_shardable = True

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        if self.shape.num_kv_heads != self.shape.num_heads:
            raise CheckpointError(
                f"the checkpoint has Huginn's model_type but fewer KV heads than query heads. {_RETROFITS}"
            )
        self.rope, self._biased = Rope(factor(config, "rope_base", 50000)), flag(config, "qk_bias", True)

    def check_tensors(self, names: Collection[str]) -> None:
        if any(".norm_1." in name for name in names) and not any(".norm_3." in name for name in names):
            raise CheckpointError(f"the checkpoint has Huginn's model_type but no norm_3 or norm_4. {_RETROFITS}")

    def _layer(self, weights: WeightMap, prefix: str, layer: int) -> list[Block]:
        shape, width, bias = self.shape, self.shape.hidden_size, None
        qkv = Linear.stacked_qkv(weights, prefix + "attn.Wqkv.weight", shape, pairs_adjacent=True)
        if self._biased:
            bias = weights.tensor(prefix + "attn.qk_bias", 2, 1, shape.num_heads, shape.head_dim, noise=BIAS).view(-1)
        output = Linear.plain(weights, prefix + "attn.proj.weight", width, shape.query_size)
        attention = Attention(qkv, output, layer, shape.head_dim**-0.5, bias)
        mlp = GatedMlp.named(weights, prefix + "mlp.fc.weight", prefix + "mlp.proj.weight", shape)
        one, two, three, four = (weights.tensor(f"{prefix}norm_{place}.weight", width) for place in range(1, 5))
        return [Block(one, attention, Residual(sum_norm=two)), Block(three, mlp, Residual(sum_norm=four))]
