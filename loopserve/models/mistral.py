"""Mistral is Llama without biases, and with the same window in every layer unless it lists their types."""

from collections.abc import Mapping
from typing import Any

from loopserve.models.llama import Llama

_DEFAULTS = {**Llama.defaults, "intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072}


class Mistral(Llama):
    defaults = _DEFAULTS

    def _read_biases(self, config: Mapping[str, Any]) -> list[str]:
        return []  # whatever the config says

    def _read_window(self, config: Mapping[str, Any]) -> tuple[object, object]:
        return config.get("sliding_window", 4096), 0
