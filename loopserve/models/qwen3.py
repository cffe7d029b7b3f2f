"""Qwen3: Llama with a norm on each head of Q and K."""

from collections.abc import Mapping
from typing import Any

from loopserve.models.llama import Llama
from loopserve.models.placer import Placer
from loopserve.ops.weights import QkvWeights


class Qwen3(Llama):
    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__({"head_dim": 128, **config})

    def _place_projection(self, placer: Placer, prefix: str) -> QkvWeights:
        head_dim = self.shape.head_dim
        norms = placer.fused(2, head_dim)
        placer.rotated(prefix + "q_norm.weight", norms[0], head_dim)
        placer.rotated(prefix + "k_norm.weight", norms[1], head_dim)
        return super()._place_projection(placer, prefix)._replace(head_norms=norms, eps=self.eps)
