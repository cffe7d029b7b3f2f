"""The text model of a looped Inkling 2: mixed residuals, attention with a relative bias, convolutions and experts.

Every loop starts again from the prelude's sums, and reads the previous loop's through gates. Tensors have the names
under which they are published, which transformers also saves.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from loopserve.checkpoint.config import (
    MAX_LAYERS,
    MAX_LOOPS,
    MAX_WIDTH,
    attention_heads,
    check,
    factor,
    first_stated,
    flag,
    layered,
    number,
    refuse_unsupported,
    size,
)
from loopserve.errors import CheckpointError
from loopserve.layers.block import Block, Mixing
from loopserve.layers.experts import Experts
from loopserve.layers.kv_cache import places_in_record, with_window
from loopserve.layers.linear import Linear
from loopserve.layers.relative_attention import RelativeAttention, SlidingRelativeAttention
from loopserve.layers.weights import Noise, WeightMap
from loopserve.models.base import Model
from loopserve.models.loop_spec import LoopSpec
from loopserve.models.stages import Stage, ToFirstStates
from loopserve.ops import Convolution, HeadWeights, Join, LogScaling, MessageGates, Mix, SoftCaps
from loopserve.ops.state import Phase
from loopserve.planning.shapes import ExpertShape, MixingShape, ModelShape, RelativeShape

ROOT = "model.llm."
MOST_TAPS, MOST_PROFILES, MOST_RANK = 8, 64, 128
_FULL, _SLIDING = "hybrid", "hybrid_sliding"
_AROUND_ONE, _QUERY = Noise(1, 0.2), Noise(0, 1)
_HEADS = {"num_attention_heads": 24, "num_key_value_heads": 8, "head_dim": 128}
_ALWAYS_ON = "sliding_window", "log_scaling_n_floor", "mlp_gate_softcap", "mlp_up_softcap", "final_logit_softcapping"
"""In other families' configs, null turns such an entry off."""
_NEUTRAL = {
    "q_bias": (False,),
    "o_bias": (False,),
    "use_value_norm_no_gamma": (True,),
    "attn_res_normalize_values": (True,),
    "use_gate_bias": (True,),
    "n_shared_experts": (0,),
    "scoring_func": ("sigmoid",),
    "hidden_act": ("silu",),
    "tie_word_embeddings": (False,),
}
_MODULE = re.compile(r"model\.(?:language_model\.)?(?:(layers\.\d+\.)(.+)|embed_tokens\..+|norm\..+)|lm_head\..+")
"""The names in transformers' module, which PEFT gives to an adapter's tensors."""
_LINEAR_LAYERS = {
    "self_attn.q_proj.linear.weight": "attn.wq_du.weight",
    "self_attn.o_proj.linear.weight": "attn.wo_ud.weight",
    "self_attn.o_proj.gate_proj.weight": "attn.gate_attn.weight",
    "self_attn.sink_proj.weight": "attn.attn_sink_proj.weight",
    "self_attn.relative_position_bias.linear.weight": "attn.wr_du.weight",
    **{f"self_attn.{part}_proj.linear.weight": f"attn.w{part}_dv.weight" for part in "kv"},
    **{f"self_attn.{part}_proj.sconv.weight_proj.weight": f"attn.{part}_sconv.weight_proj" for part in "kv"},
    **{
        f"{gate}_message_gate.{matrix}_proj.weight": f"controllers.{controller}.{published}_weight"
        for gate, controller in {"q": "attn", "k": "k", "v": "v", "mlp": "mlp"}.items()
        for matrix, published in {"down": "down", "forget_gate": "forget", "message_gate": "gain"}.items()
    },
}
"""The published name of each linear layer in one of that module's layers."""


def _section(config: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    return check.mapping(f"{name} in config.json", config.get(name) or {})


def _read_slides(config: Mapping[str, Any], depth: int) -> list[bool]:
    """Which layers have the window."""
    usual = [_SLIDING if (layer + 1) % 6 else _FULL for layer in range(depth)]
    kinds = check.items("layer_types in config.json", config.get("layer_types") or usual)
    if len(kinds) != depth or any(kind not in (_FULL, _SLIDING) for kind in kinds):
        raise CheckpointError(f"layer_types in config.json must give each of {depth} layers {_FULL} or {_SLIDING}")
    sliding = [layer for layer in range(depth) if kinds[layer] == _SLIDING]
    if config.get("local_layer_ids") not in (None, sliding):
        raise CheckpointError(f"local_layer_ids in config.json must agree with layer_types, which gives {sliding}")
    return [kind == _SLIDING for kind in kinds]


def _read_heads(config: Mapping[str, Any]) -> dict[str, int]:
    for name, default in _HEADS.items():
        if size(config, f"swa_{name}", default) != size(config, name, default):
            raise CheckpointError(f"swa_{name} in config.json must equal {name}, since all layers share the KV pool")
    return attention_heads(layered(config, _HEADS), size(config, "num_attention_heads", 24), 128)


class Inkling(Model):
    stop_tokens = frozenset({200006})

    def __init__(self, config: Mapping[str, Any]) -> None:
        """An entry at the top of the config wins over one in `text_config`, so that an override can be short."""
        text = _section(config, "text_config")
        loop = layered(_section(config, "loop_config"), _section(text, "loop_config"))
        config = layered(config, text)
        refuse_unsupported(config, _NEUTRAL)
        if off := [name for name in _ALWAYS_ON if config.get(name, 0) is None]:
            raise CheckpointError(f"{off[0]} in config.json is null, but cannot be turned off in this model")

        def loop_size(published: str, saved: str, default: int, most: int) -> int:
            return size(*((config, saved) if loop.get(published) is None else (loop, published)), default, most)

        depth = size(config, "num_hidden_layers", 24, MAX_LAYERS)
        self._slides = _read_slides(config, depth)
        self._block = block = size(config, "n_layers_per_attn_res_block", 6)
        start = loop_size("core_start", "loop_layer_index_start", 6, depth)
        self._core = core = range(start, loop_size("core_end", "loop_layer_index_end", 18, depth))
        if not core or core.start % block or core.stop % block:
            raise CheckpointError(
                f"the looped layers in config.json, {core.start} to {core.stop - 1}, must be whole blocks of "
                f"n_layers_per_attn_res_block ({block}) layers"
            )
        self._rows = size(config, "vocab_size", 201024)
        self._window = size(config, first_stated(config, "sliding_window", "sliding_window_size"), 1024, 2**16)
        self._extent = size(config, "rel_extent", 1024, 2**16)
        self._taps = size(config, first_stated(config, "sconv_kernel_size", "conv_kernel_size"), 4, MOST_TAPS)
        if self._taps < 2:
            raise CheckpointError("the convolutions in config.json must have at least 2 taps")
        shape = ModelShape(
            vocab_size=size(config, "unpadded_vocab_size", 200058, self._rows),
            hidden_size=size(config, "hidden_size", 2304, MAX_WIDTH),
            intermediate_size=0,
            num_layers=len(core),
            outer_layers=depth - len(core),
            max_positions=size(config, first_stated(config, "model_max_length", "max_position_embeddings"), 2**20),
            num_loops=loop_size("num_passes", "loop_num_passes", 3, MAX_LOOPS),
            has_fixed_loops=not flag(loop, "is_varloop"),
            experts=ExpertShape(
                count=size(config, first_stated(config, "num_local_experts", "n_routed_experts"), 128),
                top_k=size(config, "num_experts_per_tok", 8),
                size=size(config, first_stated(config, "intermediate_size", "moe_intermediate_size"), 1152),
            ),
            mixing=MixingShape(
                loop_sums=len(core) // block,
                prelude_sums=1 + core.start // block,
                closed_sums=max(core.start, len(core) - 1, depth - core.stop - 1) // block,
                gate_rank=loop_size("gate_rank", "loop_gate_rank", 64, MOST_RANK),
            ),
            relative=RelativeShape(
                profiles=size(config, "d_rel", 16, MOST_PROFILES), extent=max(self._window, self._extent)
            ),
            conv_reach=self._taps - 1,
            gates_attention=True,
            **_read_heads(config),  # type: ignore[arg-type]
        )
        in_core = sum(self._slides[layer] for layer in core)
        self.shape = with_window(shape, min(self._window, shape.max_positions), in_core, sum(self._slides) - in_core)
        self._eps = factor(config, "rms_norm_eps", 1e-6)
        self._clips = factor(config, "qk_l2_clip_threshold", 512**0.5), factor(config, "rel_l2_clip_threshold", 8)
        self._scaling = LogScaling(size(config, "log_scaling_n_floor", 8192), number(config, "log_scaling_alpha", 0.1))
        self._caps = SoftCaps(factor(config, "mlp_gate_softcap", 4), factor(config, "mlp_up_softcap", 25))
        self._route_scale = factor(config, first_stated(config, "routed_scaling_factor", "route_scale"), 8)
        self._logit_cap = factor(config, "final_logit_softcapping", 30)
        self.aliases = {}

    def weight_names(self, name: str) -> Sequence[str]:
        """The vision tower and the drafter are left out.

        Of transformers' module, only linear layers are taken. Its head lacks the padding rows, its experts have another
        order of rows, and its embedding includes the norm, after which PEFT adds an adapter's output.
        """
        if name.startswith(("model.visual.", "model.vision_tower.", "model.mtp.")):
            return []
        if (found := _MODULE.fullmatch(name)) is None:
            return [name]
        if found[2] not in _LINEAR_LAYERS:
            raise CheckpointError(
                f"{name} is a name in transformers' Inkling module, of which only the linear layers of attention and "
                "of the message gates can be read. Merge any adapter, and load the folder that save_pretrained writes."
            )
        return [ROOT + found[1] + _LINEAR_LAYERS[found[2]]]

    def build(self, weights: WeightMap) -> LoopSpec:
        shape, core, width = self.shape, self._core, self.shape.hidden_size
        loop_sums, prelude_sums = shape.mixing.loop_sums, shape.mixing.prelude_sums
        coda = range(core.stop, len(self._slides))
        embedding = weights.tensor(ROOT + "embed.weight", self._rows, width)
        head = weights.tensor(ROOT + "unembed.weight", self._rows, width)[: shape.vocab_size]
        output_mix = Mix(
            (0, loop_sums + prelude_sums),
            max(len(coda) - 1, 0) // self._block,
            self._queries(weights, "output_query", 1),
            self._norms(weights, [ROOT + "norm.weight"]),
        )
        return LoopSpec(
            shape=shape,
            embedding=embedding,
            frequencies=torch.zeros(shape.head_dim // 2, device="cpu"),
            stages=[
                Stage(
                    self._blocks(weights, range(core.start), (0, 0)),
                    Phase.PRELUDE,
                    input_norm=weights.tensor(ROOT + "embed_norm.weight", width),
                    output=ToFirstStates(),
                ),
                Stage(self._blocks(weights, core, (loop_sums, prelude_sums), self._message_queries(weights))),
                Stage(self._blocks(weights, coda, output_mix.carried), Phase.CODA, output_mix=output_mix),
            ],
            eps=self._eps,
            head=Linear(head),
            logit_cap=self._logit_cap,
        )

    def _blocks(
        self, weights: WeightMap, layers: range, carried: tuple[int, int], messages: Tensor | None = None
    ) -> list[Block]:
        """Of one stage, which reads the `carried` sums. A sum is stored as closed while the next branch is mixed."""
        sharing = [at for at in range(len(self._slides)) if (at in self._core) == (layers == self._core)]
        places = places_in_record(self.shape, [self._slides[at] for at in sharing])
        blocks, closed, keys, width = [], 0, self.shape.key_size, self.shape.hidden_size
        for step, layer in enumerate(layers):
            prefix, index, slides = f"{ROOT}layers.{layer}.", sharing.index(layer), self._slides[layer]
            opens, ends = step % self._block == 0, (step + 1) % self._block == 0 and layer != layers[-1]
            norms = ["attn_norm"] if slides else [f"{part}_input_norm" for part in "qkv"]
            mix = Mix(
                carried,
                closed,
                self._queries(weights, f"attn_queries.{layer - 1}", len(norms)) if layer else None,
                self._norms(weights, [f"{prefix}{name}.weight" for name in norms]),
                None if messages is None else self._gates(weights, prefix, ["attn", "k", "v"], messages[step, :3]),
            )
            join = Join(self._convolution(weights, prefix + "attn_sconv.", width, index, 2 * keys), 0, opens)
            attention = self._attention(weights, prefix + "attn.", slides, index, places[index], mix.inputs)
            blocks.append(Block(None, attention, mixing=Mixing(mix, join)))

            closed += opens and (step > 0 or layer == 0)  # before layer 0 comes the embedding
            mix = Mix(
                carried,
                closed,
                self._queries(weights, f"mlp_queries.{layer}", 1),
                self._norms(weights, [prefix + "mlp_norm.weight"]),
                None if messages is None else self._gates(weights, prefix, ["mlp"], messages[step, 3:]),
            )
            convolution = self._convolution(weights, prefix + "mlp_sconv.", width, index, 2 * keys + width)
            join = Join(convolution, 1, opens=False, closes=ends)
            blocks.append(Block(None, self._experts(weights, prefix + "mlp."), mixing=Mixing(mix, join)))
        return blocks

    def _queries(self, weights: WeightMap, name: str, count: int) -> Tensor:
        shape = (count,) * (count > 1) + (self.shape.hidden_size,)
        return weights.tensor(f"{ROOT}attn_res.{name}", *shape, dtype=torch.float32, noise=_QUERY).view(count, -1)

    def _norms(self, weights: WeightMap, names: Sequence[str]) -> Tensor:
        norms = weights.allocate(len(names), self.shape.hidden_size)
        weights.map_rows(dict(zip(names, norms, strict=True)))
        return norms

    def _message_queries(self, weights: WeightMap) -> Tensor:
        """[layer, input, channel], for the inputs of Q, K, V and the MLP."""
        queries = weights.allocate(len(self._core), 4, self.shape.hidden_size, dtype=torch.float32)
        name = ROOT + "middle_cycle_cross_pass_"
        views = {name + "queries": queries[:, ::3], name + "kv_queries": queries[:, 1:3]}
        weights.map_rows(views, self.shape.hidden_size, noise=_QUERY)
        return queries

    def _gates(self, weights: WeightMap, prefix: str, inputs: Sequence[str], queries: Tensor) -> MessageGates:
        width, rank = self.shape.hidden_size, self.shape.mixing.gate_rank

        def stacked(name: str, outputs: int, columns: int, dtype: torch.dtype | None = None) -> Tensor:
            matrices = weights.allocate(len(inputs), outputs, columns, dtype=dtype)
            names = [f"{prefix}controllers.{each}.{name}_weight" for each in inputs]
            weights.map_rows(dict(zip(names, matrices, strict=True)), columns)
            return matrices

        up = (stacked(name, width, rank, torch.float32) for name in ("forget", "gain"))
        return MessageGates(queries, self.shape.mixing.loop_sums, stacked("down", rank, 2 * width), *up)

    def _convolution(
        self, weights: WeightMap, prefix: str, channels: int, index: int, start: int, has_own_taps: bool = False
    ) -> Convolution:
        """A checkpoint has the newest tap first if each token adds its own taps, and last otherwise."""
        count = self._taps
        taps, noise = weights.allocate(count, channels, dtype=torch.float32), Noise(0, count**-0.5)
        if has_own_taps:
            weights.map_rows({prefix + "static_w": taps}, channels, noise=noise)
            weights.describe(prefix + "static_w", order=torch.arange(count, device="cpu").flip(0))
        else:
            weights.map_rows({prefix + "weight": taps.T}, 1, count, noise=noise)
        terms = 1 + count * (1 + has_own_taps)
        return Convolution(taps, terms**-0.5, index, self.shape.layer_history_size, start)

    def _attention(
        self, weights: WeightMap, prefix: str, slides: bool, index: int, place: int, inputs: int
    ) -> RelativeAttention:
        shape, heads, profiles = self.shape, self.shape.num_heads, self.shape.relative.profiles

        def projection(outputs: Mapping[str, int]) -> Linear:
            named = {prefix + name: count for name, count in outputs.items() if count}
            return Linear.fused(weights, named, shape.hidden_size)

        own_taps = 0 if slides else shape.num_kv_heads * self._taps
        key, value = (
            projection({f"w{part}_dv.weight": shape.key_size, f"{part}_sconv.weight_proj": own_taps}) for part in "kv"
        )
        query = projection(
            dict.fromkeys(["wq_du.weight", "gate_attn.weight"], shape.query_size)
            | {"wr_du.weight": heads * profiles, "attn_sink_proj.weight": heads}
        )
        extent = self._window if slides else self._extent
        between = HeadWeights(
            self._convolution(weights, prefix + "k_sconv.", shape.key_size, index, 0, not slides),
            self._convolution(weights, prefix + "v_sconv.", shape.key_size, index, shape.key_size, not slides),
            weights.tensor(prefix + "q_l2_clip.scale", heads, shape.head_dim, noise=_AROUND_ONE),
            weights.tensor(prefix + "rel_l2_clip.scale", heads, profiles, noise=_AROUND_ONE),
            weights.tensor(prefix + "rel_logits_proj.proj", profiles, extent, noise=Noise(0, profiles**-0.5)),
            *self._clips,
            self._eps,
            None if slides else self._scaling,
        )
        output = Linear.plain(weights, prefix + "wo_ud.weight", shape.hidden_size, shape.query_size)
        kind = SlidingRelativeAttention if slides else RelativeAttention
        return kind(query, key, value, output, between, place, shape.head_dim**-0.5, has_three_inputs=inputs > 1)

    def _experts(self, weights: WeightMap, prefix: str) -> Experts:
        return Experts.named(
            weights,
            self.shape,
            router=prefix + "gate.weight",
            bias=prefix + "gate.bias",
            gate_up=prefix + "experts.w13_weight",
            down=prefix + "experts.w2_weight",
            scale=self._route_scale,
            caps=self._caps,
        )
