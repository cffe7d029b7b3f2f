"""Qwen2 is Llama with biases on Q, K and V. Qwen3 is Llama with a norm on each head of Q and K."""

from dataclasses import replace

from loopserve.layers.attention import Attention
from loopserve.layers.weights import BIAS, WeightMap
from loopserve.models.llama import Llama

_DEFAULTS = {**Llama.defaults, "vocab_size": 151936, "intermediate_size": 22016, "max_position_embeddings": 32768}


class Qwen2(Llama):
    defaults, reads_window = _DEFAULTS, True
    neutral = {**Llama.neutral, "attention_bias": (False, True)}  # noqa: RUF012  (Qwen2 has them whatever this says)

    def _attention(self, weights: WeightMap, prefix: str, layer: int) -> Attention:
        bias = weights.allocate(sum(self.shape.qkv_sizes))
        weights.map_qkv(prefix + "{}_proj.bias", bias, self.shape.qkv_sizes, self.shape.head_dim, BIAS)
        return replace(super()._attention(weights, prefix, layer), bias=bias)


class Qwen3(Llama):
    defaults, reads_window = {**_DEFAULTS, "head_dim": 128}, True

    def _attention(self, weights: WeightMap, prefix: str, layer: int) -> Attention:
        norms = weights.allocate(2, self.shape.head_dim)
        weights.map_rotary(prefix + "q_norm.weight", norms[0], self.shape.head_dim)
        weights.map_rotary(prefix + "k_norm.weight", norms[1], self.shape.head_dim)
        return replace(super()._attention(weights, prefix, layer), head_norms=norms, eps=self.eps)
