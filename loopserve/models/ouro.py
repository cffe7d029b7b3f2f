"""Ouro: Llama's layers with a norm on each branch, looped, and a gate that reads the state after each loop."""

from collections.abc import Mapping
from typing import Any

import torch

from loopserve.models.decoder import MAX_LOOPS, Decoder, Placer, check, size
from loopserve.ops import Ops
from loopserve.ops.state import Batch


class Ouro(Decoder):
    branch_norms = True

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config, loops=size(config, "total_ut_steps", 4, MAX_LOOPS))
        if (threshold := config.get("early_exit_threshold")) is not None:
            self.exit_threshold = check.number("early_exit_threshold in config.json", threshold, 0, 1)
        if config.get("early_exit_step") is not None:
            raise check.refuse(
                "early_exit_step in config.json", "null (set max_loops instead)", config["early_exit_step"]
            )

    def _place(self, placer: Placer) -> None:
        super()._place(placer)
        self.gate = placer.whole("model.early_exit_gate.weight", 1, self.shape.hidden_size, dtype=torch.float32)
        self.gate_bias = placer.whole("model.early_exit_gate.bias", 1, dtype=torch.float32)

    def loop(self, ops: Ops, batch: Batch) -> None:
        super().loop(ops, batch)
        ops.exit_gate(batch, self.gate, self.gate_bias)
