"""Llama: a looped model with one loop and no gate."""

from collections.abc import Mapping
from typing import Any, ClassVar

from loopserve.models.decoder import Decoder


class Llama(Decoder):
    defaults: ClassVar[Mapping[str, Any]] = {
        "vocab_size": 32000,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
    }
    reads_window: ClassVar[bool] = False

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config, loops=1)
