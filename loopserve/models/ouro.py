"""Ouro: Llama's layers with a norm on each branch, looped, and a gate that reads the state after each loop."""

from collections.abc import Mapping
from typing import Any

from loopserve.checkpoint.config import MAX_LOOPS, check, size
from loopserve.layers.weights import Noise, WeightMap
from loopserve.models.decoder import Decoder
from loopserve.models.gate import gate_threshold, gate_weights
from loopserve.models.loop_spec import Gate
from loopserve.ops import Residual
from loopserve.planning.plan import ExitRule


class Ouro(Decoder):
    exit_rule = ExitRule.GATE

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config, loops=size(config, "total_ut_steps", 4, MAX_LOOPS))
        self.exit_threshold = gate_threshold(config)
        if config.get("early_exit_step") is not None:
            raise check.refuse(
                "early_exit_step in config.json", "null (set max_loops instead)", config["early_exit_step"]
            )

    def _residual(self, weights: WeightMap, norm: str) -> Residual:
        return Residual(branch_norm=weights.tensor(norm + "_2.weight", self.shape.hidden_size, noise=Noise(0.1, 0.01)))

    def _gate(self, weights: WeightMap) -> Gate:
        return gate_weights(weights, self.shape.hidden_size)
