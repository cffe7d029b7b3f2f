"""Pre-norm attention and SwiGLU layers under Llama's names, run once per loop. Families override what differs."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from torch import Tensor

from loopserve.checkpoint.config import (
    MAX_LAYERS,
    MAX_WIDTH,
    Neutral,
    attention_heads,
    check,
    flag,
    layered,
    number,
    refuse_unsupported,
    size,
)
from loopserve.errors import CheckpointError, ConfigError
from loopserve.layers.attention import Attention, SlidingAttention
from loopserve.layers.block import Block, Branch
from loopserve.layers.kv_cache import places_in_record, with_window
from loopserve.layers.linear import Linear
from loopserve.layers.mlp import GatedMlp
from loopserve.layers.rope import Rope
from loopserve.layers.weights import BIAS, Noise, WeightMap, gate_up_rows, qkv_rows
from loopserve.models.base import Model
from loopserve.models.loop_spec import Gate, LoopSpec
from loopserve.models.stages import Stage
from loopserve.ops import Residual
from loopserve.planning.plan import ExitRule
from loopserve.planning.shapes import ModelShape, Shard


class Decoder(Model):
    neutral: ClassVar[Neutral] = {
        "hidden_act": ("silu", "swish"),
        "attention_bias": (False,),
        "mlp_bias": (False,),
        "rope_interleaved": (False,),
        "partial_rotary_factor": (1,),
    }
    known_layer_types: ClassVar[tuple[str, ...]] = ("full_attention", "sliding_attention")
    defaults: ClassVar[Mapping[str, Any]] = {}
    """The values of entries that config.json leaves out."""
    reads_window: ClassVar[bool] = True
    """Whether the family's own code acts on `use_sliding_window`."""

    rope: Rope
    embedding_scale = logit_scale = 1.0
    norms_each_loop = rotates = True
    biased: Collection[str] = ()
    """A layer's projections that have a bias. Q stands for K and V too, and gate for up."""
    exit_rule = ExitRule.NONE
    is_shardable = True

    def __init__(self, config: Mapping[str, Any], loops: int = 1) -> None:
        config = layered(config, self.defaults)
        refuse_unsupported(config, self.neutral)
        self.layer_types = check.items("layer_types in config.json", config.get("layer_types") or ())
        for kind in self.layer_types:
            if kind not in self.known_layer_types:
                raise CheckpointError(f"the layer type {kind!r} in config.json is not supported")
        width, heads = size(config, "hidden_size", most=MAX_WIDTH), size(config, "num_attention_heads")
        self.depth = size(config, "num_hidden_layers", most=MAX_LAYERS)
        self.record_groups: list[Sequence[int]] = [range(self.depth)]
        """This rank's layers, grouped by the record that they share. The loop's come first."""
        self.shape = ModelShape(
            vocab_size=size(config, "vocab_size"),
            hidden_size=width,
            intermediate_size=size(config, "intermediate_size"),
            num_layers=self.depth,
            max_positions=size(config, "max_position_embeddings", 2048),
            num_loops=loops,
            **attention_heads(config, heads, width // heads),  # type: ignore[arg-type]
        )
        self.eps = number(config, "rms_norm_eps", 1e-6)
        self.rope = Rope.read(config, self.shape.max_positions, self.shape.head_dim)
        self.shape = replace(self.shape, max_positions=self.rope.positions(self.shape.max_positions))
        self._read_sliding_layers(config)
        self.attention_scale: float = self.shape.head_dim**-0.5
        self.tied = flag(config, "tie_word_embeddings")
        self.aliases = {"lm_head.weight": "model.embed_tokens.weight"} if self.tied else {}

    def _read_window(self, config: Mapping[str, Any]) -> tuple[object, object]:
        """The window or None, and the first layer that has it unless `layer_types` says which do."""
        if not (self.reads_window and flag(config, "use_sliding_window")):
            return None, 0
        return config.get("sliding_window", 4096), 0 if self.layer_types else config.get("max_window_layers", 28)

    def _read_sliding_layers(self, config: Mapping[str, Any]) -> None:
        self.slides, self._sliding_rope = [False] * self.depth, self.rope
        slides = [kind == "sliding_attention" for kind in self.layer_types]
        if slides and not any(slides):
            return
        (stated, first), shape = self._read_window(config), self.shape
        if not slides and stated is not None:
            first = check.integer("max_window_layers in config.json", first)
            slides = [layer >= first for layer in range(self.depth)]
        if not any(slides):
            return
        if stated is None:
            raise CheckpointError(
                "the layer type 'sliding_attention' in config.json needs a sliding window, "
                f"which this config does not switch on, or {type(self).__name__} does not have"
            )
        if len(slides) != self.depth:
            raise CheckpointError(f"layer_types in config.json lists {len(slides)} of {self.depth} layers")
        window = min(check.integer("sliding_window in config.json", stated, 1), shape.max_positions)
        rope = Rope.read(config, size(config, "max_position_embeddings", 2048), shape.head_dim, "sliding_attention")
        if window < shape.max_positions or rope != self.rope:  # or else these are ordinary layers
            self.slides, self._sliding_rope, self.shape = slides, rope, with_window(shape, window, sum(slides))

    def narrow(self, shard: Shard) -> None:
        super().narrow(shard)
        if shard.pp_size > self.depth:
            raise ConfigError(f"pipeline_parallel_size ({shard.pp_size}) is above the model's {self.depth} layers")
        if shard.pp_size > 1:
            each, spare = divmod(self.depth, shard.pp_size)  # the first ranks take the spare layers
            first = shard.pp_rank * each + min(shard.pp_rank, spare)
            self.record_groups = [layers := range(first, first + each + (shard.pp_rank < spare))]
            sliding = replace(self.shape.sliding, layers=sum(self.slides[layer] for layer in layers))
            self.shape = replace(self.shape, num_layers=len(layers), sliding=sliding)

    def build(self, weights: WeightMap) -> LoopSpec:
        shape, ends = self.shape, self.on_driver(weights)
        norm = ends.tensor("model.norm.weight", shape.hidden_size)
        stages = self._stages(weights, norm)
        if self.norms_each_loop and all(stage.norm is not norm for stage in stages):
            raise ValueError("no stage ends with model.norm: set norms_each_loop = False to apply it before the head")
        matrix = shape.vocab_size, shape.hidden_size
        embedding = ends.tensor("model.embed_tokens.weight", *matrix, noise=None if self.tied else Noise(0, 1))
        return LoopSpec(
            shape=shape,
            shard=self.shard,
            embedding=embedding,
            embedding_scale=self.embedding_scale,
            frequencies=self.rope.frequencies(shape.head_dim) * self.rotates,
            sliding_frequencies=self._sliding_rope.frequencies(shape.head_dim),
            stages=stages,
            eps=self.eps,
            head_norm=None if self.norms_each_loop else norm,
            head=Linear(embedding) if self.tied else Linear.head(ends, "lm_head.weight", *matrix),
            logit_scale=self.logit_scale,
            exit_rule=self.exit_rule,
            gate=self._gate(ends),
        )

    def _stages(self, weights: WeightMap, norm: Tensor) -> list[Stage]:
        return [Stage(self._blocks(weights, self.record_groups[0]), norm=norm if self.norms_each_loop else None)]

    def _blocks(self, weights: WeightMap, layers: Sequence[int]) -> list[Block]:
        blocks, width = [], self.shape.hidden_size
        for layer in layers:
            prefix = f"model.layers.{layer}."
            for name, branch, last in (
                (prefix + "input_layernorm", self._mixer(weights, prefix, layer), "self_attn.o_proj"),
                (prefix + "post_attention_layernorm", self._mlp(weights, prefix), "mlp.down_proj"),
            ):
                norm, residual = weights.tensor(name + ".weight", width), self._residual(weights, name)
                if last in self.biased:
                    residual = residual._replace(bias=weights.tensor(f"{prefix}{last}.bias", width, noise=BIAS))
                blocks.append(Block(norm, branch, residual))
        return blocks

    def _mixer(self, weights: WeightMap, prefix: str, layer: int) -> Branch:
        """The branch that mixes positions."""
        return self._attention(weights, prefix + "self_attn.", layer)

    def _attention(self, weights: WeightMap, prefix: str, layer: int) -> Attention:
        output = Linear.plain(weights, prefix + "o_proj.weight", self.shape.hidden_size, self.shape.query_size)
        kind, rope = (SlidingAttention, self._sliding_rope) if self.slides[layer] else (Attention, self.rope)
        scale = self.attention_scale * (rope.score_scale if self.rotates else 1)
        group = next(layers for layers in self.record_groups if layer in layers)
        place = places_in_record(self.shape, [self.slides[each] for each in group])[group.index(layer)]
        bias = None
        if "self_attn.q_proj" in self.biased:
            bias = weights.allocate(sum(self.shape.qkv_sizes))
            weights.map_rows(qkv_rows(bias, prefix + "{}_proj.bias", self.shape), noise=BIAS)
        return kind(Linear.qkv(weights, prefix + "{}_proj.weight", self.shape), output, place, scale, bias)

    def _mlp(self, weights: WeightMap, prefix: str) -> Branch:
        gate, up, down = (f"{prefix}mlp.{part}_proj." for part in ("gate", "up", "down"))
        mlp = GatedMlp.named(weights, (gate + "weight", up + "weight"), down + "weight", self.shape)
        if "mlp.gate_proj" not in self.biased:
            return mlp
        bias = weights.allocate(2 * self.shape.intermediate_size)
        weights.map_rows(gate_up_rows(bias, (gate + "bias", up + "bias")), noise=BIAS)
        return replace(mlp, bias=bias)

    def _residual(self, weights: WeightMap, norm: str) -> Residual:
        """How the block whose norm has this name adds its branch."""
        return Residual()

    def _gate(self, weights: WeightMap) -> Gate | None:
        return None
