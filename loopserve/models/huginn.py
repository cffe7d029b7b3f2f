"""Huginn: a prelude, a core that is given the prelude's output in every loop, and a coda."""

from collections.abc import Collection, Mapping
from typing import Any

from loopserve.checkpoint.config import (
    MAX_LAYERS,
    MAX_LOOPS,
    MAX_WIDTH,
    Neutral,
    attention_heads,
    check,
    factor,
    flag,
    number,
    refuse_unsupported,
    size,
)
from loopserve.config import ModelShape
from loopserve.errors import CheckpointError
from loopserve.layers.attention import Attention
from loopserve.layers.block import Block, Stack
from loopserve.layers.linear import Linear
from loopserve.layers.mlp import GatedMlp
from loopserve.layers.rope import Rope
from loopserve.layers.weights import BIAS, WeightMap
from loopserve.models.base import Model
from loopserve.models.loop_spec import LoopSpec, OuterStages
from loopserve.ops import Residual
from loopserve.plan import ExitRule

LOOP_LIMIT = 64
FIRST_STATE_SPREAD = (2 / 5) ** 0.5

_NEUTRAL: Neutral = {
    "bias": (False,),
    "block_class_name": ("SandwichBlock",),
    "injection_type": ("linear",),
    "mlp_class_name": ("GatedMLP",),
    "nonlin_name": ("SiLU",),
    "norm_class_name": ("RMSNorm_llama",),
    "state_init": ("like-init",),
    "test_time_noise": (0,),
}
_RETROFITS = "retrofitted recurrent models, such as Recurrent-Llama, Recurrent-TinyLlama and Recurrent-OLMo"


class Huginn(Model):
    exit_threshold = 0.0
    stop_tokens = frozenset({65504, 65505, 65508})
    assistant_role = "Huginn"
    tie_option, vocab_option = "tie_embeddings", "padded_vocab_size"

    def __init__(self, config: Mapping[str, Any]) -> None:
        refuse_unsupported(config, _NEUTRAL)
        width, loops = size(config, "n_embd", most=MAX_WIDTH), size(config, "mean_recurrence", 32, MAX_LOOPS)
        heads = size(config, "n_heads" if config.get("n_heads") is not None else "num_attention_heads")
        self._prelude_layers, core_layers, self._coda_layers = (
            size(config, f"n_layers_in_{part}", most=MAX_LAYERS) for part in ("prelude", "recurrent_block", "coda")
        )
        self.shape = ModelShape(
            vocab_size=size(config, "padded_vocab_size", config.get("vocab_size")),
            hidden_size=width,
            intermediate_size=size(config, "intermediate_size"),
            num_layers=core_layers,
            outer_layers=self._prelude_layers + self._coda_layers,
            max_positions=size(config, "block_size", 4096),
            num_loops=loops,
            extra_loops=max(0, LOOP_LIMIT - loops),
            **attention_heads(config, heads, width // heads),  # type: ignore[arg-type]
        )
        if self.shape.num_kv_heads != heads:
            raise CheckpointError(
                f"Huginn with fewer KV heads than query heads is not supported, and neither are {_RETROFITS}"
            )
        if not isinstance(initial := config.get("init_values") or {}, Mapping):
            raise check.refuse("init_values in config.json", "an object", initial)
        self._embedding_scale = factor(initial, "embed_scale", width**0.5)
        self.eps, self._rope = number(config, "norm_eps", 1e-6), Rope(factor(config, "rope_base", 50000))
        self._spread = FIRST_STATE_SPREAD * number(config, "init_scale", 1.0, 1e6)
        self._biased, self._tied = flag(config, "qk_bias", True), flag(config, "tie_embeddings", True)
        self.aliases = {"lm_head.weight": "transformer.wte.weight"} if self._tied else {}

    def check_tensors(self, names: Collection[str]) -> None:
        if any(".norm_1." in name for name in names) and not any(".norm_3." in name for name in names):
            raise CheckpointError(
                f"the checkpoint has Huginn's model_type but no norm_3 or norm_4, which marks {_RETROFITS}. "
                "They have Llama's or OLMo's layers, and are not supported."
            )

    def build(self, weights: WeightMap) -> LoopSpec:
        vocab, width = self.shape.vocab_size, self.shape.hidden_size
        embedding = weights.tensor("transformer.wte.weight", vocab, width)
        return LoopSpec(
            shape=self.shape,
            embedding=embedding,
            embedding_scale=self._embedding_scale,
            frequencies=self._rope.frequencies(self.shape.head_dim),
            core=self._stack(weights, "core_block", self.shape.num_layers),
            outer=OuterStages(
                prelude=self._stack(weights, "prelude", self._prelude_layers),
                adapter=Linear.plain(weights, "transformer.adapter.weight", width, 2 * width),
                coda=self._stack(weights, "coda", self._coda_layers, first_layer=self._prelude_layers),
                first_state_spread=self._spread,
            ),
            norm=weights.tensor("transformer.ln_f.weight", width),
            head=Linear(embedding) if self._tied else Linear.head(weights, "lm_head.weight", vocab, width),
            exit_rule=ExitRule.STATE_CHANGE,
        )

    def _stack(self, weights: WeightMap, name: str, layers: int, first_layer: int = 0) -> Stack:
        shape, width, blocks = self.shape, self.shape.hidden_size, []
        for index in range(layers):
            prefix, bias = f"transformer.{name}.{index}.", None
            qkv = Linear.plain(weights, prefix + "attn.Wqkv.weight", 3 * shape.query_size, width)
            if self._biased:
                bias = weights.tensor(prefix + "attn.qk_bias", 2, 1, shape.num_heads, shape.head_dim, noise=BIAS).view(
                    -1
                )
            output = Linear.plain(weights, prefix + "attn.proj.weight", width, shape.query_size)
            attention = Attention(qkv, output, first_layer + index, shape.head_dim**-0.5, bias)
            mlp = GatedMlp.named(weights, prefix + "mlp.fc.weight", prefix + "mlp.proj.weight", shape)
            one, two, three, four = (weights.tensor(f"{prefix}norm_{place}.weight", width) for place in range(1, 5))
            blocks += [Block(one, attention, Residual(sum_norm=two)), Block(three, mlp, Residual(sum_norm=four))]
        return Stack(blocks, self.eps)
