"""Qwen2: Llama with biases on Q, K and V."""

from loopserve.models.llama import Llama
from loopserve.models.placer import BIAS, Placer
from loopserve.ops.weights import QkvWeights


class Qwen2(Llama):
    neutral = {**Llama.neutral, "attention_bias": (False, True)}  # noqa: RUF012  (Qwen2 has them whatever this says)

    def _place_projection(self, placer: Placer, prefix: str) -> QkvWeights:
        bias = self._place_qkv(placer, prefix + "{}_proj.bias", noise=BIAS)
        return super()._place_projection(placer, prefix)._replace(bias=bias)
