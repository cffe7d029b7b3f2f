"""Pre-norm attention and SwiGLU layers under Llama's names, run once per loop. Families override what differs."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor

from loopserve.config import ModelShape
from loopserve.errors import CheckpointError
from loopserve.models.base import Model, WeightCounts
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
from loopserve.ops.state import Batch
from loopserve.ops.weights import Junction, Projection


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

    def _place(self, placer: Placer) -> None:
        vocab, width = self.shape.vocab_size, self.shape.hidden_size
        self.embedding = placer.whole(
            "model.embed_tokens.weight", vocab, width, noise=None if self.tied else Noise(0, 1)
        )
        blocks = []
        for layer in range(self.depth):
            prefix = f"model.layers.{layer}."
            for norm, branch in (
                (prefix + "input_layernorm", self._place_mixer(placer, prefix, layer)),
                (prefix + "post_attention_layernorm", self._place_mlp(placer, prefix)),
            ):
                blocks.append(Block(placer.whole(norm + ".weight", width), branch, self._place_junction(placer, norm)))
        self.stack = Stack(blocks, self.eps)
        self.norm = placer.whole("model.norm.weight", width)
        self.unembedding = self.embedding if self.tied else placer.whole("lm_head.weight", vocab, width)

    def _place_mixer(self, placer: Placer, prefix: str, layer: int) -> Branch:
        """The branch that mixes positions."""
        output = placer.whole(prefix + "self_attn.o_proj.weight", self.shape.hidden_size, self.shape.query_size)
        return Attention(output, self._place_projection(placer, prefix + "self_attn."), layer, self.attention_scale)

    def _place_projection(self, placer: Placer, prefix: str) -> Projection:
        return Projection(self._place_qkv(placer, prefix + "{}_proj.weight", self.shape.hidden_size))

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

    def _place_junction(self, placer: Placer, norm: str) -> Junction:
        """The end of the block whose norm has this name."""
        return Junction()

    def weight_counts(self) -> WeightCounts:
        return WeightCounts(self.stack.elements, 0, self.unembedding.numel())

    def frequencies(self) -> Tensor:
        return self.rope.frequencies(self.shape.head_dim)

    def loop(self, ops: Ops, batch: Batch) -> None:
        plans = self.stack.plan(ops, batch)
        ops.enter(batch, self.embedding, self.embedding_scale, self.stack.first_norm, self.eps)
        self.stack.run(ops, batch, plans, self.norm if self.norms_each_loop else None, closing=True)

    def head(self, ops: Ops, batch: Batch) -> None:
        ops.gather_picks(batch, None if self.norms_each_loop else self.norm, self.eps, self.logit_scale)
        ops.linear(batch, batch.normed, self.unembedding, batch.logits, batch.report.picks)
