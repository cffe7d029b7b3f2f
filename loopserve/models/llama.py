"""Llama. Unless a range of its layers loops, it is a looped model with one loop and no gate."""

from collections.abc import Mapping
from typing import Any, ClassVar

from loopserve.checkpoint.config import Neutral, flag
from loopserve.models.decoder import Decoder
from loopserve.models.looped_range import LoopedRange


class Llama(LoopedRange):
    defaults: ClassVar[Mapping[str, Any]] = {
        "vocab_size": 32000,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
    }
    neutral: ClassVar[Neutral] = {name: values for name, values in Decoder.neutral.items() if "bias" not in name}
    reads_window: ClassVar[bool] = False

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        self.biased = self._read_biases(config)

    def _read_biases(self, config: Mapping[str, Any]) -> list[str]:
        attention = ["self_attn.q_proj", "self_attn.o_proj"] * flag(config, "attention_bias")
        return attention + ["mlp.gate_proj", "mlp.down_proj"] * flag(config, "mlp_bias")
