"""Ouro: Llama's layers with a norm on each branch, looped, and a gate that reads the state after each loop."""

from collections.abc import Mapping
from typing import Any

import torch

from loopserve.models.decoder import Decoder
from loopserve.models.placer import Noise, Placer
from loopserve.models.settings import MAX_LOOPS, check, number, size
from loopserve.ops import Ops
from loopserve.ops.state import DeviceState, ExitRule
from loopserve.ops.weights import Residual


class Ouro(Decoder):
    exit_rule = ExitRule.GATE

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config, loops=size(config, "total_ut_steps", 4, MAX_LOOPS))
        self.exit_threshold = number(config, "early_exit_threshold", 1.0)
        if config.get("early_exit_step") is not None:
            raise check.refuse(
                "early_exit_step in config.json", "null (set max_loops instead)", config["early_exit_step"]
            )

    def _place_ends(self, placer: Placer) -> None:
        super()._place_ends(placer)
        self.gate = placer.whole("model.early_exit_gate.weight", 1, self.shape.hidden_size, dtype=torch.float32)
        self.gate_bias = placer.whole("model.early_exit_gate.bias", 1, dtype=torch.float32, noise=Noise(-1, 0.1))

    def _place_junction(self, placer: Placer, norm: str) -> Residual:
        return Residual(branch_norm=placer.whole(norm + "_2.weight", self.shape.hidden_size, noise=Noise(0.1, 0.01)))

    def judge(self, ops: Ops, state: DeviceState) -> None:
        ops.exit_gate(state, self.gate, self.gate_bias)
