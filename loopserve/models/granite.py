"""Granite 4.0-H without experts: Mamba-2 and attention layers mixed, in one loop."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from loopserve.checkpoint.config import MAX_WIDTH, check, factor, flag, layered, refuse_unsupported, size
from loopserve.errors import CheckpointError
from loopserve.layers.block import Branch
from loopserve.layers.linear import Linear
from loopserve.layers.mamba import Mamba
from loopserve.layers.mlp import GatedMlp
from loopserve.layers.weights import BIAS, Noise, WeightMap
from loopserve.models.decoder import Decoder
from loopserve.models.llama import Llama
from loopserve.ops import MambaWeights, Residual
from loopserve.planning.shapes import MambaShape

_MAMBA = "mamba", "linear_attention"


def _read_mamba(config: Mapping[str, Any], width: int, layers: int) -> MambaShape:
    inner, heads = width * size(config, "mamba_expand", 2, MAX_WIDTH // width), size(config, "mamba_n_heads", 128)
    groups, stated = size(config, "mamba_n_groups", 1), config.get("mamba_d_head")
    if inner % heads or stated not in (None, "auto", inner // heads):
        raise CheckpointError(f"mamba_n_heads ({heads}) times mamba_d_head must be mamba_expand times hidden_size")
    if heads % groups:
        raise CheckpointError(f"mamba_n_groups ({groups}) does not divide mamba_n_heads ({heads})")
    return MambaShape(
        layers=layers,
        heads=heads,
        head_dim=inner // heads,
        groups=groups,
        state_size=size(config, "mamba_d_state", 256, 1024),
        taps=size(config, "mamba_d_conv", 4, 16),
    )


def _read_step_limits(config: Mapping[str, Any]) -> tuple[float, float]:
    name = "time_step_limit in config.json"
    limits = check.items(name, config.get("time_step_limit") or (0, math.inf))
    if len(limits) != 2:
        raise check.refuse(name, "two numbers", limits)
    low, high = (
        1e30 if limit in (math.inf, {"__float__": "Infinity"}) else check.number(name, limit, 0, 1e30)
        for limit in limits
    )
    return low, high


class GraniteHybrid(Decoder):
    known_layer_types = (*_MAMBA, "attention", "full_attention")
    defaults, reads_window = Llama.defaults, False
    is_shardable = False  # because of its Mamba layers

    def __init__(self, config: Mapping[str, Any]) -> None:
        if experts := config.get("num_local_experts", 8):  # transformers' default
            raise CheckpointError(
                f"num_local_experts={experts!r} in config.json is not supported: only the dense Granite checkpoints "
                "are, not those with a mixture of experts"
            )
        refuse_unsupported(config, {"mamba_proj_bias": (False,), "position_embedding_type": ("nope", "rope")})
        if config.get("layers_block_type"):  # another name that transformers takes
            config = layered({"layer_types": config["layers_block_type"]}, config)
        super().__init__(layered({"intermediate_size": size(config, "shared_intermediate_size", 1024)}, config))
        self._is_mamba = [kind in _MAMBA for kind in self.layer_types] or [True] * self.depth
        if len(self._is_mamba) != self.depth:
            raise CheckpointError(f"layer_types in config.json lists {len(self._is_mamba)} of {self.depth} layers")
        mamba = _read_mamba(config, self.shape.hidden_size, sum(self._is_mamba))
        self.shape = replace(self.shape, num_layers=self._is_mamba.count(False), mamba=mamba)
        self.embedding_scale = factor(config, "embedding_multiplier", 1.0)
        self.attention_scale = factor(config, "attention_multiplier", 1.0)
        self.logit_scale = 1 / factor(config, "logits_scaling", 1.0)
        self._branch_scale = factor(config, "residual_multiplier", 1.0)
        self.rotates = config.get("position_embedding_type") == "rope"
        self._biased, self._step_limits = flag(config, "mamba_conv_bias", True), _read_step_limits(config)

    def _mixer(self, weights: WeightMap, prefix: str, layer: int) -> Branch:
        index = self._is_mamba[:layer].count(self._is_mamba[layer])  # among the layers of its kind
        if not self._is_mamba[layer]:
            return super()._mixer(weights, prefix, index)
        mamba, width, prefix = self.shape.mamba, self.shape.hidden_size, prefix + "mamba."

        def per_head(name: str, noise: Noise) -> Tensor:
            return weights.tensor(prefix + name, mamba.heads, dtype=torch.float32, noise=noise)

        inner = MambaWeights(
            taps=weights.tensor(prefix + "conv1d.weight", mamba.convolved_size, 1, mamba.taps),
            bias=weights.tensor(prefix + "conv1d.bias", mamba.convolved_size, noise=BIAS) if self._biased else None,
            step_bias=per_head("dt_bias", Noise(-2, 1)),
            log_rate=per_head("A_log", Noise(0, 1)),
            skip=per_head("D", Noise(1, 0.1)),
            norm=weights.tensor(prefix + "norm.weight", mamba.inner_size),
            eps=self.eps,
            step_limits=self._step_limits,
        )
        projection = Linear.plain(weights, prefix + "in_proj.weight", mamba.projected_size, width)
        return Mamba(
            projection, Linear.plain(weights, prefix + "out_proj.weight", width, mamba.inner_size), inner, index
        )

    def _mlp(self, weights: WeightMap, prefix: str) -> Branch:
        gate_up, down = (f"{prefix}shared_mlp.{part}_linear.weight" for part in ("input", "output"))
        return GatedMlp.named(weights, gate_up, down, self.shape)

    def _residual(self, weights: WeightMap, norm: str) -> Residual:
        return Residual(branch_scale=self._branch_scale)
