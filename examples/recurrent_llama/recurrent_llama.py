"""A plug-in for Llamas that were retrofitted with recurrence: Llama's layers as Huginn's prelude, core and coda."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from loopserve import CheckpointError
from loopserve.checkpoint.config import flag, size
from loopserve.layers.attention import Attention
from loopserve.layers.block import Block
from loopserve.layers.linear import Linear
from loopserve.layers.mlp import GatedMlp
from loopserve.layers.rope import Rope
from loopserve.layers.weights import WeightMap
from loopserve.models.raven import Raven


class RecurrentLlama(Raven):
    norms_coda_input = False
    is_shardable = True

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        if flag(config, "qk_bias", True):
            raise CheckpointError("qk_bias in config.json must be false for Llama's layers")
        positions = size(config, "max_position_embeddings", self.shape.max_positions)
        self.rope = Rope.read(config, positions, self.shape.head_dim)  # Llama's entries, not Huginn's rope_base
        self.shape = replace(self.shape, max_positions=self.rope.positions(positions))

    def check_tensors(self, names: Collection[str]) -> None:
        for part, owner in (("norm_3", "Huginn"), ("q_norm", "Recurrent-OLMo")):
            if any(f".{part}." in name for name in names):
                raise CheckpointError(f"the checkpoint has {part}, as {owner} does, so its layers are not Llama's")

    def _layer(self, weights: WeightMap, prefix: str, layer: int) -> list[Block]:
        shape, width = self.shape, self.shape.hidden_size
        attention = Attention(
            Linear.stacked_qkv(weights, prefix + "attn.Wqkv.weight", shape),
            Linear.plain(weights, prefix + "attn.proj.weight", width, shape.query_size),
            layer,
            shape.head_dim**-0.5 * self.rope.score_scale,
        )
        mlp = GatedMlp.named(weights, prefix + "mlp.fc.weight", prefix + "mlp.proj.weight", shape)
        return [
            Block(weights.tensor(prefix + "norm_1.weight", width), attention),
            Block(weights.tensor(prefix + "norm_2.weight", width), mlp),
        ]
