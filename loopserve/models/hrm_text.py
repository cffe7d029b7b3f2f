"""HRM-Text: a loop is one high-level cycle: several passes of the low-level stack, then one of the high-level."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from loopserve.checkpoint.config import (
    MAX_LAYERS,
    MAX_LOOPS,
    MAX_WIDTH,
    attention_heads,
    factor,
    first_stated,
    flag,
    layered,
    number,
    refuse_unsupported,
    size,
)
from loopserve.layers.attention import Attention
from loopserve.layers.block import Block
from loopserve.layers.linear import Linear
from loopserve.layers.mlp import GatedMlp
from loopserve.layers.rope import Rope
from loopserve.layers.weights import Noise, WeightMap
from loopserve.models.base import Model
from loopserve.models.decoder import Decoder
from loopserve.models.loop_spec import LoopSpec
from loopserve.models.stages import Added, Stage, ToFirstStates, ToSecondState
from loopserve.planning.shapes import ModelShape

_PUBLISHED = {
    "attn.gqkv_proj.weight": [f"self_attn.{part}_proj.weight" for part in ("gate", "q", "k", "v")],
    "attn.o_proj.weight": ["self_attn.o_proj.weight"],
    "mlp.gate_up_proj.weight": ["mlp.gate_proj.weight", "mlp.up_proj.weight"],
}


class HrmText(Model):
    is_shardable = True
    rope: Rope

    def __init__(self, config: Mapping[str, Any]) -> None:
        refuse_unsupported(config, Decoder.neutral)
        # transformers saves every pass's layers as num_hidden_layers, beside num_layers_per_stack.
        self._depth = size(config, first_stated(config, "num_layers_per_stack", "num_hidden_layers"), 16, MAX_LAYERS)
        self._low_cycles = size(config, "L_cycles", 3, MAX_LAYERS // self._depth)
        heads = size(config, "num_attention_heads", 12)
        shape = ModelShape(
            vocab_size=size(config, "vocab_size", 151808),
            hidden_size=size(config, "hidden_size", 1536, MAX_WIDTH),
            intermediate_size=size(config, "intermediate_size", 4096),
            num_layers=self._depth * (self._low_cycles + 1),
            max_positions=size(config, "max_position_embeddings", 2048),
            num_loops=size(config, "H_cycles", 2, MAX_LOOPS),
            gates_attention=True,
            has_inner_state=True,
            prefix_lm=flag(config, "prefix_lm", True),
            **attention_heads(layered({"num_key_value_heads": heads}, config), heads, 128),  # type: ignore[arg-type]
        )
        self.rope = Rope.read(config, shape.max_positions, shape.head_dim)
        self.shape = replace(shape, max_positions=self.rope.positions(shape.max_positions))
        if config.get("embedding_scale") is None:
            self._embedding_scale = 1 / factor(config, "initializer_range", 0.02)
        else:
            self._embedding_scale = factor(config, "embedding_scale")
        self._eps, self._tied = number(config, "rms_norm_eps", 1e-6), flag(config, "tie_word_embeddings")
        self.aliases = {"lm_head.weight": "model.embed_tokens.weight"} if self._tied else {}

    def weight_names(self, name: str) -> Sequence[str]:
        layer, *leaf = name.rsplit(".", 3)
        return [f"{layer}.{part}" for part in _PUBLISHED.get(".".join(leaf), ())] or [name]

    def build(self, weights: WeightMap) -> LoopSpec:
        shape, matrix = self.shape, (self.shape.vocab_size, self.shape.hidden_size)
        ends, norm = self.on_driver(weights), weights.ones(shape.hidden_size)
        embedding = ends.tensor("model.embed_tokens.weight", *matrix, noise=Noise(0, 1 / self._embedding_scale))
        low, high = (self._layers(weights, f"model.{level}_module.layers.") for level in "LH")
        *passes, last = (
            self._blocks(norm, layers, nth) for nth, layers in enumerate([low] * self._low_cycles + [high])
        )
        first_low_state = ends.tensor("model.z_L_init", shape.hidden_size, noise=Noise(0, 1))
        return LoopSpec(
            shape=shape,
            shard=self.shard,
            embedding=embedding,
            embedding_scale=self._embedding_scale,
            frequencies=self.rope.frequencies(shape.head_dim),
            stages=[
                Stage([], output=ToFirstStates(second=first_low_state)),
                *(Stage(blocks, input=Added(), norm=norm, output=ToSecondState()) for blocks in passes),
                Stage(last, input=Added(), norm=norm),
            ],
            eps=self._eps,
            head=Linear(embedding) if self._tied else Linear.head(ends, "lm_head.weight", *matrix),
        )

    def _layers(self, weights: WeightMap, prefix: str) -> list[tuple[Attention, GatedMlp]]:
        shape, layers = self.shape, []
        for layer in range(self._depth):
            attention, mlp = (f"{prefix}{layer}.{branch}.{{}}_proj.weight" for branch in ("self_attn", "mlp"))
            qkv = Linear.qkv(weights, attention, shape)
            output = Linear.plain(weights, attention.format("o"), shape.hidden_size, shape.query_size)
            layers.append(
                (
                    Attention(qkv, output, layer, shape.head_dim**-0.5 * self.rope.score_scale),
                    GatedMlp.named(weights, (mlp.format("gate"), mlp.format("up")), mlp.format("down"), shape),
                )
            )
        return layers

    def _blocks(self, norm: Tensor, layers: Sequence[tuple[Attention, GatedMlp]], nth: int) -> list[Block]:
        """The `nth` pass of a loop, which has its own layers of the record."""
        first = nth * self._depth
        branches = (
            branch for attention, mlp in layers for branch in (replace(attention, layer=first + attention.layer), mlp)
        )
        return [Block(norm, branch) for branch in branches]
