"""Pre-norm attention and SwiGLU layers under Llama's names, run once per loop. Families override what differs."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from torch import Tensor

from loopserve.config import ModelShape
from loopserve.errors import CheckpointError, ConfigError
from loopserve.models.base import Model, Shard, WeightCounts
from loopserve.models.blocks import Attention, Block, Branch, Stack, SwiGlu
from loopserve.models.placer import Noise, Placer
from loopserve.models.rope import Rope
from loopserve.models.settings import (
    MAX_LAYERS,
    MAX_WIDTH,
    Neutral,
    attention_heads,
    check,
    flag,
    number,
    refuse_unsupported,
    size,
)
from loopserve.ops import Ops
from loopserve.ops.state import DeviceState
from loopserve.ops.weights import QkvWeights, Residual


class Decoder(Model):
    neutral: ClassVar[Neutral] = {
        "hidden_act": ("silu", "swish"),
        "attention_bias": (False,),
        "mlp_bias": (False,),
        "use_sliding_window": (False,),
        "rope_interleaved": (False,),
        "partial_rotary_factor": (1,),
    }
    known_layer_types: ClassVar[tuple[str, ...]] = ("full_attention",)

    embedding_scale = logit_scale = 1.0
    norms_each_loop = True
    """Whether `model.norm` closes every loop, or only stands before the head."""
    shard = Shard()
    _first_layer = 0

    def __init__(self, config: Mapping[str, Any], loops: int = 1) -> None:
        refuse_unsupported(config, self.neutral)
        self.layer_types = check.items("layer_types in config.json", config.get("layer_types") or ())
        for kind in self.layer_types:
            if kind not in self.known_layer_types:
                raise CheckpointError(f"the layer type {kind!r} in config.json is not supported")
        width, heads = size(config, "hidden_size", most=MAX_WIDTH), size(config, "num_attention_heads")
        self.depth = size(config, "num_hidden_layers", most=MAX_LAYERS)
        self.shape = ModelShape(
            vocab_size=size(config, "vocab_size"),
            hidden_size=width,
            intermediate_size=size(config, "intermediate_size"),
            num_layers=self.depth,
            max_positions=size(config, "max_position_embeddings", 2048),
            num_loops=loops,
            **attention_heads(config, heads, width // heads),  # type: ignore[arg-type]
        )
        self.eps, self.rope = number(config, "rms_norm_eps", 1e-6), Rope.read(config)
        self.attention_scale: float = self.shape.head_dim**-0.5
        self.tied = flag(config, "tie_word_embeddings")
        self.aliases = {"lm_head.weight": "model.embed_tokens.weight"} if self.tied else {}

    def narrow(self, shard: Shard) -> None:
        shape, ways = self.shape, shard.ways
        for name, count in (
            ("attention heads", shape.num_heads),
            ("KV heads", shape.num_kv_heads),
            ("MLP channels", shape.intermediate_size),
        ):
            if count % ways:
                raise ConfigError(f"tensor_parallel_size ({ways}) does not divide the model's {count} {name}")
        if shard.stages > self.depth:
            raise ConfigError(f"pipeline_parallel_size ({shard.stages}) is above the model's {self.depth} layers")
        each, spare = divmod(self.depth, shard.stages)  # the first stages take the spare ones
        self.shard, self._first_layer = shard, shard.stage * each + min(shard.stage, spare)
        self.depth = each + (shard.stage < spare)
        self.shape = replace(
            shape,
            vocab_size=shape.vocab_size if shard.leads else 1,  # no room for logits without a head
            intermediate_size=shape.intermediate_size // ways,
            num_layers=self.depth,
            num_heads=shape.num_heads // ways,
            num_kv_heads=shape.num_kv_heads // ways,
        )

    def _place(self, placer: Placer) -> None:
        width, blocks = self.shape.hidden_size, []
        for layer in range(self.depth):
            prefix = f"model.layers.{self._first_layer + layer}."
            for norm, branch in (
                (prefix + "input_layernorm", self._place_mixer(placer, prefix, layer)),
                (prefix + "post_attention_layernorm", self._place_mlp(placer, prefix)),
            ):
                blocks.append(Block(placer.whole(norm + ".weight", width), branch, self._place_junction(placer, norm)))
        self.stack = Stack(blocks, self.eps)
        if self.shard.leads:
            self._place_ends(placer)

    def _place_ends(self, placer: Placer) -> None:
        """What stands outside the layers."""
        vocab, width = self.shape.vocab_size, self.shape.hidden_size
        self.embedding = placer.whole(
            "model.embed_tokens.weight", vocab, width, noise=None if self.tied else Noise(0, 1)
        )
        self.norm = placer.whole("model.norm.weight", width)
        self.unembedding = self.embedding if self.tied else placer.whole("lm_head.weight", vocab, width)

    def _place_mixer(self, placer: Placer, prefix: str, layer: int) -> Branch:
        """The branch that mixes positions."""
        output = placer.whole(prefix + "self_attn.o_proj.weight", self.shape.hidden_size, self.shape.query_size)
        return Attention(output, self._place_projection(placer, prefix + "self_attn."), layer, self.attention_scale)

    def _place_projection(self, placer: Placer, prefix: str) -> QkvWeights:
        return QkvWeights(self._place_qkv(placer, prefix + "{}_proj.weight", self.shape.hidden_size))

    def _place_qkv(self, placer: Placer, names: str, *width: int, noise: Noise | None = None) -> Tensor:
        head_dim, sizes = self.shape.head_dim, (self.shape.query_size, self.shape.key_size, self.shape.key_size)
        stacked = placer.fused(sum(sizes), *width)
        q, k, v = stacked.split(sizes)
        placer.rotated(names.format("q"), q, head_dim, noise)
        placer.rotated(names.format("k"), k, head_dim, noise)
        placer.part(names.format("v"), v, noise)
        return stacked

    def _place_mlp(self, placer: Placer, prefix: str) -> Branch:
        width, inner = self.shape.hidden_size, self.shape.intermediate_size
        gate_up = placer.fused(2 * inner, width)
        placer.part(prefix + "mlp.gate_proj.weight", gate_up[0::2])
        placer.part(prefix + "mlp.up_proj.weight", gate_up[1::2])
        return SwiGlu(placer.whole(prefix + "mlp.down_proj.weight", width, inner), gate_up)

    def _place_junction(self, placer: Placer, norm: str) -> Residual:
        """The end of the block whose norm has this name."""
        return Residual()

    def weight_counts(self) -> WeightCounts:
        return WeightCounts(self.stack.elements, 0, self.unembedding.numel())

    def frequencies(self) -> Tensor:
        return self.rope.frequencies(self.shape.head_dim)

    def loop(self, ops: Ops, state: DeviceState) -> None:
        plans = self.stack.plan(ops, state)
        self.enter(ops, state)
        self.stack.run(ops, state, plans, self.closing_norm, closing=True)
        self.judge(ops, state)

    def enter(self, ops: Ops, state: DeviceState) -> None:
        ops.embed(state, self.embedding, self.embedding_scale, self.stack.first_norm, self.eps)

    @property
    def closing_norm(self) -> Tensor | None:
        return self.norm if self.norms_each_loop else None

    def judge(self, ops: Ops, state: DeviceState) -> None:
        """Fill `state.gate` from the state that a loop has left, if there is an exit rule."""

    def head(self, ops: Ops, state: DeviceState) -> None:
        ops.gather_logit_rows(state, None if self.norms_each_loop else self.norm, self.eps, self.logit_scale)
        ops.linear(state, state.normed, self.unembedding, state.logits, state.report.logit_rows)
