"""Dory: a prelude, a looped core and a coda of nGPT layers, most of which have a sliding window.

Its makers keep each state at length 1. Here a state is `sqrt(width)` times that, which makes their norm an RMS norm
without weights. Their norms before `o_proj` and `down_proj` are left out, since the norm after each undoes them.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from loopserve.checkpoint.config import (
    MAX_LAYERS,
    MAX_LOOPS,
    MAX_WIDTH,
    attention_heads,
    check,
    factor,
    flag,
    layered,
    refuse_unsupported,
    size,
)
from loopserve.errors import CheckpointError
from loopserve.layers.attention import Attention, SlidingAttention
from loopserve.layers.block import Block
from loopserve.layers.kv_cache import places_in_record, with_window
from loopserve.layers.linear import Linear
from loopserve.layers.mlp import GatedMlp
from loopserve.layers.rope import Rope
from loopserve.layers.weights import Noise, WeightMap, gate_up_rows, rotary_rows
from loopserve.models.base import Model
from loopserve.models.decoder import Decoder
from loopserve.models.loop_spec import LoopSpec
from loopserve.models.stages import Added, Stage, ToFirstStates
from loopserve.ops import Residual
from loopserve.ops.state import Phase
from loopserve.planning.shapes import ModelShape

EPS = 1e-6
BRANCH_EPS = 1e-20  # a branch's output is not normed beforehand, so it may be far shorter than a state
LOOP_LIMIT = 4

_KINDS = "full_attention", "sliding_attention"
_THETAS = {"full_attention": {"rope_theta": 1e7}, "sliding_attention": {"rope_theta": 1e4}}
_DEFAULTS = {"num_key_value_heads": 4, "head_dim": 256}
_PUBLISHED_BLOCK = re.compile(r"layers\.(\d{1,9})\.(mixer|attn_alpha|mlp_alpha)\b")


def _read_layers(config: Mapping[str, Any]) -> tuple[list[bool], int, int]:
    """Which layers have the window, and how many the prelude and the coda have."""
    kinds = check.items("layer_types in config.json", config.get("layer_types") or ())
    blocks = 2 if "mlp" in kinds else 1  # as published, attention and the MLP each count as a layer
    counts = {"num_hidden_layers": 36, "n_input_layers": 8, "n_output_layers": 8}
    depth, prelude, coda = (size(config, name, default, MAX_LAYERS) // blocks for name, default in counts.items())
    kinds = kinds[::blocks] or [_KINDS[layer % 4 < 3] for layer in range(depth)]
    if len(kinds) != depth or any(kind not in _KINDS for kind in kinds):
        raise CheckpointError(f"layer_types in config.json must give each of {depth} layers one of {_KINDS}")
    core = depth - prelude - coda
    if min(prelude, core, coda) < 1 or size(config, "n_recurrent_layers", blocks * core) // blocks != core:
        raise CheckpointError(
            "n_input_layers, n_recurrent_layers and n_output_layers in config.json must each give at least one layer, "
            "and add up to num_hidden_layers"
        )
    return [kind == "sliding_attention" for kind in kinds], prelude, coda


class Dory(Model):
    stop_tokens = frozenset({11})
    is_shardable = True
    rope: Rope

    def __init__(self, config: Mapping[str, Any]) -> None:
        if config.get("recurrent_kv_cache_mode") == "last_loop":
            raise CheckpointError(
                "recurrent_kv_cache_mode='last_loop' in config.json is not supported: a loop then reads its own KV "
                "only within a chunk of the prompt, so results would depend on the batch. "
                'hf_overrides={"recurrent_kv_cache_mode": "per_loop"} runs the same weights.'
            )
        refuse_unsupported(config, {**Decoder.neutral, "recurrent_kv_cache_mode": ("per_loop",)})
        self._slides, prelude, coda = _read_layers(config)
        self._core = core = range(prelude, len(self._slides) - coda)
        loops = size(config, "n_recurrent_loops", 2, MAX_LOOPS)
        shape = ModelShape(
            vocab_size=size(config, "vocab_size", 131072),
            hidden_size=size(config, "hidden_size", 2560, MAX_WIDTH),
            intermediate_size=size(config, "intermediate_size", 7168),
            num_layers=len(core),
            outer_layers=prelude + coda,
            max_positions=size(config, "max_position_embeddings", 8192),
            num_loops=loops,
            extra_loops=max(0, LOOP_LIMIT - loops),
            gates_attention=True,
            **attention_heads(layered(config, _DEFAULTS), size(config, "num_attention_heads", 16), 256),  # type: ignore[arg-type]
        )
        ropes = layered({"rope_parameters": config.get("rope_parameters") or _THETAS}, config)
        self.rope, self._sliding_rope = (Rope.read(ropes, shape.max_positions, shape.head_dim, kind) for kind in _KINDS)
        shape = replace(shape, max_positions=self.rope.positions(shape.max_positions))
        window, in_core = size(config, "sliding_window", 1024), sum(self._slides[layer] for layer in core)
        self.shape = with_window(shape, min(window, shape.max_positions), in_core, sum(self._slides) - in_core)
        self._unit = factor(config, "initializer_range", 0.0177)  # learned scales are stored as multiples of this
        self._rate = factor(config, "ngpt_alpha_init", 0.05)
        usual = shape.hidden_size**0.5
        self._gate_scale = factor(config, "attention_output_gate_logit_scale_init", usual) / usual
        self._tied = flag(config, "tie_word_embeddings")
        self.aliases = {"lm_head.weight": "model.embed_tokens.weight"} if self._tied else {}

    def weight_names(self, name: str) -> Sequence[str]:
        def layer(block: re.Match[str]) -> str:
            index, is_mlp = divmod(int(block[1]), 2)
            parts = {"mixer": ("self_attn", "mlp")[is_mlp], "attn_alpha": "lambda_1", "mlp_alpha": "lambda_2"}
            return f"layers.{index}.{parts[block[2]]}"

        name = re.sub(r"^backbone\.", "model.", _PUBLISHED_BLOCK.sub(layer, name))
        return [re.sub(r"\bembeddings\.", "embed_tokens.", name).replace(".g_proj.", ".gate_proj.")]

    def build(self, weights: WeightMap) -> LoopSpec:
        shape, core, depth = self.shape, self._core, len(self._slides)
        matrix, length = (shape.vocab_size, shape.hidden_size), shape.hidden_size**0.5
        norm = weights.ones(shape.hidden_size)
        ends = self.on_driver(weights)
        embedding = ends.tensor("model.embed_tokens.weight", *matrix)
        head = Linear(embedding) if self._tied else Linear.head(ends, "lm_head.weight", *matrix)
        outer = self._blocks(weights, [*range(core.start), *range(core.stop, depth)])
        return LoopSpec(
            shape=shape,
            shard=self.shard,
            embedding=embedding,
            embedding_scale=length,
            frequencies=self.rope.frequencies(shape.head_dim),
            sliding_frequencies=self._sliding_rope.frequencies(shape.head_dim),
            stages=[
                Stage(outer[: 2 * core.start], Phase.PRELUDE, input_norm=norm, output=ToFirstStates()),
                Stage(self._blocks(weights, core), input=Added(), input_norm=norm),
                Stage(outer[2 * core.start :], Phase.CODA, norm=norm),
            ],
            eps=EPS,
            head=replace(head, gains=ends.tensor("lm_head.logit_scale", shape.vocab_size, noise=self._noise)),
            logit_scale=1 / (length * self._unit),
        )

    @property
    def _noise(self) -> Noise:
        return Noise(self._unit, self._unit / 5)

    def _blocks(self, weights: WeightMap, layers: Sequence[int]) -> list[Block]:
        """Of layers that share a record. Each block leaves a normed state, so the next needs no norm of its own."""
        blocks, width = [], self.shape.hidden_size
        for layer, place in zip(layers, places_in_record(self.shape, [self._slides[at] for at in layers]), strict=True):
            prefix, norm = f"model.layers.{layer}.", weights.ones(width)
            attention = self._attention(weights, prefix + "self_attn.", self._slides[layer], place)
            for name, branch in (("lambda_1", attention), ("lambda_2", self._mlp(weights, prefix + "mlp."))):
                rates = weights.tensor(prefix + name, width, noise=self._noise)
                rule = Residual(norm, self._rate / self._unit, norm, rates=rates, branch_eps=BRANCH_EPS)
                blocks.append(Block(None, branch, rule))
        return blocks

    def _attention(self, weights: WeightMap, prefix: str, slides: bool, place: int) -> Attention:
        shape, gains = self.shape, weights.allocate(2 * self.shape.query_size)
        on_query, on_gate = gains.split(shape.query_size)
        names = {prefix + "sqk": rotary_rows(on_query, shape.head_dim), prefix + "s_gate": on_gate}
        weights.map_rows(names, noise=self._noise)
        kind, rope = (SlidingAttention, self._sliding_rope) if slides else (Attention, self.rope)
        return kind(
            Linear.qkv(weights, prefix + "{}_proj.weight", shape),
            Linear.plain(weights, prefix + "o_proj.weight", shape.hidden_size, shape.query_size),
            layer=place,
            # `gain_scale` acts on Q as well as on the gate, so the scores take the gate's scale out again.
            scale=shape.head_dim**-0.5 * rope.score_scale / self._gate_scale,
            head_norms=weights.ones(2, shape.head_dim),
            eps=EPS * shape.hidden_size / shape.head_dim,
            gains=gains,
            gain_scale=self._gate_scale**0.5 / self._unit,
        )

    def _mlp(self, weights: WeightMap, prefix: str) -> GatedMlp:
        gate_up = prefix + "gate_proj.weight", prefix + "up_proj.weight"
        gains = weights.allocate(2 * self.shape.intermediate_size)
        mlp = GatedMlp.named(weights, gate_up, prefix + "down_proj.weight", self.shape)
        weights.map_rows(gate_up_rows(gains, (prefix + "suv_gate", prefix + "suv_up")), noise=Noise(1, 0.2))
        return replace(mlp, input=replace(mlp.input, gains=gains))
