"""Huginn: a prelude, a core that is given the prelude's output in every loop, and a coda.

A row of `hidden` holds the state and then the prelude's output. The record that a position takes for its prelude
holds the coda's K and V too, in the layers after the prelude's.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from loopserve.config import ModelShape
from loopserve.errors import CheckpointError
from loopserve.models.base import Model, WeightCounts
from loopserve.models.blocks import Attention, Block, Stack, SwiGlu
from loopserve.models.placer import BIAS, Placer
from loopserve.models.rope import Rope
from loopserve.models.settings import (
    MAX_LAYERS,
    MAX_LOOPS,
    MAX_WIDTH,
    Neutral,
    attention_heads,
    factor,
    flag,
    number,
    refuse_unsupported,
    size,
)
from loopserve.ops import Ops
from loopserve.ops.state import DeviceState, ExitRule, Stage
from loopserve.ops.weights import QkvWeights, Residual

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


class Huginn(Model):
    exit_rule = ExitRule.STATE_CHANGE
    exit_threshold = 0.0
    stop_tokens = frozenset({65505, 65508})
    assistant_role = "Huginn"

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
            raise CheckpointError("Huginn with fewer KV heads than query heads is not supported")
        self.eps, self._rope = number(config, "norm_eps", 1e-6), Rope(factor(config, "rope_base", 50000))
        self._spread = FIRST_STATE_SPREAD * number(config, "init_scale", 1.0, 1e6)
        self._biased, self._tied = flag(config, "qk_bias", True), flag(config, "tie_embeddings", True)
        self.aliases = {"lm_head.weight": "transformer.wte.weight"} if self._tied else {}

    def _place(self, placer: Placer) -> None:
        vocab, width = self.shape.vocab_size, self.shape.hidden_size
        self.embedding = placer.whole("transformer.wte.weight", vocab, width)
        self.prelude = self._place_stack(placer, "prelude", self._prelude_layers)
        self.adapter = placer.whole("transformer.adapter.weight", width, 2 * width)
        self.core = self._place_stack(placer, "core_block", self.shape.num_layers)
        self.coda = self._place_stack(placer, "coda", self._coda_layers, first_layer=self._prelude_layers)
        self.norm = placer.whole("transformer.ln_f.weight", width)
        self.unembedding = self.embedding if self._tied else placer.whole("lm_head.weight", vocab, width)

    def _place_stack(self, placer: Placer, name: str, layers: int, first_layer: int = 0) -> Stack:
        shape, blocks = self.shape, []
        width, inner, query = shape.hidden_size, shape.intermediate_size, shape.query_size
        for index in range(layers):
            prefix = f"transformer.{name}.{index}."
            projection = QkvWeights(placer.whole(prefix + "attn.Wqkv.weight", 3 * query, width))
            if self._biased:
                bias = placer.whole(prefix + "attn.qk_bias", 2, 1, shape.num_heads, shape.head_dim, noise=BIAS)
                projection = projection._replace(bias=bias.view(-1))
            output = placer.whole(prefix + "attn.proj.weight", width, query)
            attention = Attention(output, projection, first_layer + index, shape.head_dim**-0.5)
            gate_up = placer.gate_up(prefix + "mlp.fc.weight", inner, width)
            mlp = SwiGlu(placer.whole(prefix + "mlp.proj.weight", width, inner), gate_up)
            one, two, three, four = (placer.whole(f"{prefix}norm_{place}.weight", width) for place in range(1, 5))
            blocks += [Block(one, attention, Residual(sum_norm=two)), Block(three, mlp, Residual(sum_norm=four))]
        return Stack(blocks, self.eps)

    def weight_counts(self) -> WeightCounts:
        outer = self.prelude.elements + self.coda.elements
        return WeightCounts(self.adapter.numel() + self.core.elements, outer, self.unembedding.numel())

    def frequencies(self) -> Tensor:
        return self._rope.frequencies(self.shape.head_dim)

    def loop(self, ops: Ops, state: DeviceState) -> None:
        fresh = ops.select_stage(state, Stage.PRELUDE)
        plans = self.prelude.plan(ops, fresh)
        ops.embed(fresh, self.embedding, self.shape.hidden_size**0.5, self.prelude.first_norm, self.eps)
        self.prelude.run(ops, fresh, plans)
        ops.init_state(fresh, self._spread)

        looping = ops.select_stage(state, Stage.CORE)
        plans = self.core.plan(ops, looping)
        ops.load_state(looping)
        ops.project_branch(looping, looping.adapter_input, self.adapter)
        ops.add_norm(looping, Residual(), self.core.first_norm, self.eps, False)
        self.core.run(ops, looping, plans)
        ops.store_state(looping)

    def head(self, ops: Ops, state: DeviceState) -> None:
        ending = ops.select_stage(state, Stage.CODA)
        plans = self.coda.plan(ops, ending)
        ops.embed(ending, self.embedding, 1.0, self.coda.first_norm, self.eps, state_norm=self.norm)
        self.coda.run(ops, ending, plans, self.norm, closing=True)
        ops.gather_logit_rows(state, None, self.eps, 1.0)
        ops.linear(state, state.normed, self.unembedding, state.logits, state.report.logit_rows)
