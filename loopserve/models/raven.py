"""A prelude, a core that is given the prelude's output in every loop, and a coda, under Huginn's names.

Huginn's makers call this frame Raven. A family fills it with layers.
"""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from loopserve.checkpoint.config import (
    MAX_LAYERS,
    MAX_LOOPS,
    MAX_WIDTH,
    Neutral,
    attention_heads,
    check,
    factor,
    first_stated,
    flag,
    number,
    refuse_unsupported,
    size,
)
from loopserve.layers.block import Block
from loopserve.layers.linear import Linear
from loopserve.layers.rope import Rope
from loopserve.layers.weights import WeightMap
from loopserve.models.base import Model
from loopserve.models.loop_spec import LoopSpec
from loopserve.models.stages import Adapted, Stage, ToFirstStates
from loopserve.ops.state import Phase
from loopserve.planning.plan import ExitRule
from loopserve.planning.shapes import ModelShape

LOOP_LIMIT = 64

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


class Raven(Model):
    exit_threshold = 0.0
    tie_option, vocab_option = "tie_embeddings", "padded_vocab_size"
    norms_coda_input: ClassVar[bool] = True
    rope: Rope

    def __init__(self, config: Mapping[str, Any]) -> None:
        refuse_unsupported(config, _NEUTRAL)
        width, loops = size(config, "n_embd", most=MAX_WIDTH), size(config, "mean_recurrence", 32, MAX_LOOPS)
        heads = size(config, first_stated(config, "n_heads", "num_attention_heads"))
        self._prelude_layers, core_layers, self._coda_layers = (
            size(config, f"n_layers_in_{part}", most=MAX_LAYERS) for part in ("prelude", "recurrent_block", "coda")
        )
        self.shape = ModelShape(
            vocab_size=size(config, first_stated(config, "padded_vocab_size", "vocab_size")),
            hidden_size=width,
            intermediate_size=size(config, "intermediate_size"),
            num_layers=core_layers,
            outer_layers=self._prelude_layers + self._coda_layers,
            max_positions=size(config, "block_size", 4096),
            num_loops=loops,
            extra_loops=max(0, LOOP_LIMIT - loops),
            **attention_heads(config, heads, width // heads),  # type: ignore[arg-type]
        )
        initial = check.mapping("init_values in config.json", config.get("init_values") or {})
        self._embedding_scale = factor(initial, "embed_scale", width**0.5)
        spread = number(initial, "std", (2 / 5 / width) ** 0.5, 1e6) * self._embedding_scale
        self._spread = spread * number(config, "init_scale", 1.0, 1e6)
        self.eps, self._tied = number(config, "norm_eps", 1e-6), flag(config, "tie_embeddings", True)
        self.aliases = {"lm_head.weight": "transformer.wte.weight"} if self._tied else {}

    def build(self, weights: WeightMap) -> LoopSpec:
        vocab, width = self.shape.vocab_size, self.shape.hidden_size
        ends = self.on_driver(weights)
        embedding, norm = (
            ends.tensor("transformer.wte.weight", vocab, width),
            ends.tensor("transformer.ln_f.weight", width),
        )
        core = self._blocks(weights, "core_block", self.shape.num_layers)
        prelude = self._blocks(weights, "prelude", self._prelude_layers)
        adapter = Linear.plain(ends, "transformer.adapter.weight", width, 2 * width)
        coda = self._blocks(weights, "coda", self._coda_layers, self._prelude_layers)
        return LoopSpec(
            shape=self.shape,
            shard=self.shard,
            embedding=embedding,
            embedding_scale=self._embedding_scale,
            frequencies=self.rope.frequencies(self.shape.head_dim),
            stages=[
                Stage(prelude, Phase.PRELUDE, output=ToFirstStates(spread=self._spread)),
                Stage(core, input=Adapted(adapter)),
                Stage(coda, Phase.CODA, input_norm=norm if self.norms_coda_input else None, norm=norm),
            ],
            eps=self.eps,
            head=Linear(embedding) if self._tied else Linear.head(ends, "lm_head.weight", vocab, width),
            exit_rule=ExitRule.STATE_CHANGE,
        )

    def _blocks(self, weights: WeightMap, name: str, layers: int, first_layer: int = 0) -> list[Block]:
        each = (self._layer(weights, f"transformer.{name}.{at}.", first_layer + at) for at in range(layers))
        return [block for blocks in each for block in blocks]

    @abstractmethod
    def _layer(self, weights: WeightMap, prefix: str, layer: int) -> list[Block]:
        """The blocks of the layer whose tensors' names start with `prefix`. `layer` is its index within a record."""
