"""Qwen2 is Llama with biases on Q, K and V. Qwen3 is Llama with a norm on each head of Q and K."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from loopserve.checkpoint.config import layered
from loopserve.layers.attention import Attention
from loopserve.layers.weights import WeightMap, rotary_rows
from loopserve.models.llama import Llama

_DEFAULTS = {**Llama.defaults, "vocab_size": 151936, "intermediate_size": 22016, "max_position_embeddings": 32768}


class Qwen2(Llama):
    defaults, reads_window = _DEFAULTS, True

    def _read_biases(self, config: Mapping[str, Any]) -> list[str]:
        return ["self_attn.q_proj"]  # whatever the config says


class Qwen3(Llama):
    defaults, reads_window = {**_DEFAULTS, "head_dim": 128}, True

    def _read_biases(self, config: Mapping[str, Any]) -> list[str]:
        return super()._read_biases(layered({"mlp_bias": False}, config))

    def _attention(self, weights: WeightMap, prefix: str, layer: int) -> Attention:
        norms = weights.allocate(2, self.shape.head_dim)
        for part, norm in zip("qk", norms, strict=True):
            weights.map_rows({f"{prefix}{part}_norm.weight": rotary_rows(norm, self.shape.head_dim)})
        return replace(super()._attention(weights, prefix, layer), head_norms=norms, eps=self.eps)
