"""Nanbeige 4.2: Llama's layers, looped a fixed number of times."""

from collections.abc import Mapping
from typing import Any

from loopserve.checkpoint.config import MAX_LOOPS, check, flag, refuse_unsupported, size
from loopserve.models.decoder import Decoder

_VARIANTS = (
    "enable_double_loop_split",
    "loop_share_kv",
    "enable_depth_attention",
    "enable_hyper_connection",
    "enable_mhc",
    "emb_neighbor_num",
    "qk_layernorm",
)


class Nanbeige(Decoder):
    def __init__(self, config: Mapping[str, Any]) -> None:
        refuse_unsupported(config, dict.fromkeys(_VARIANTS, (False,)))
        losses = check.items("loop_loss_weights in config.json", config.get("loop_loss_weights") or (), MAX_LOOPS - 1)
        super().__init__(config, loops=len(losses) + 1 if losses else size(config, "num_loops", 2, MAX_LOOPS))
        self.norms_each_loop = not flag(config, "skip_loop_final_norm")
