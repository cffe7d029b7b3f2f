"""RoPE's frequencies: plain, or with Llama 3's scaling."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from loopserve.checkpoint.config import check, factor
from loopserve.errors import CheckpointError


class Llama3Scaling(NamedTuple):
    """Channels that turn fewer than `low` times in `context` positions are slowed by `factor`.

    Those that turn more than `high` times stay as they are, and those between are blended.
    """

    factor: float
    low: float
    high: float
    context: float


@dataclass(frozen=True)
class Rope:
    theta: float
    scaling: Llama3Scaling | None = None

    @classmethod
    def read(cls, config: Mapping[str, Any]) -> Self:
        theta, scaling = factor(config, "rope_theta", 10000.0), None
        for name in ("rope_scaling", "rope_parameters"):
            rope = config.get(name) or {}
            if not isinstance(rope, Mapping):
                raise check.refuse(f"{name} in config.json", "an object", rope)
            kind = rope.get("rope_type", rope.get("type", "default"))
            if kind not in ("default", "llama3") or rope.get("partial_rotary_factor", 1) != 1:
                raise CheckpointError(
                    f"{name}={dict(rope)!r} in config.json is not supported: only plain RoPE and Llama 3's scaling are"
                )
            theta = factor(rope, "rope_theta", theta)
            if kind == "llama3":
                names = "factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"
                scaling = Llama3Scaling(*(factor(rope, each) for each in names))
                if scaling.high <= scaling.low:
                    raise CheckpointError("high_freq_factor in config.json must be above low_freq_factor")
        return cls(theta, scaling)

    def frequencies(self, head_dim: int) -> Tensor:
        plain = torch.reciprocal(self.theta ** (torch.arange(0, head_dim, 2, device="cpu").float() / head_dim))
        if self.scaling is None:
            return plain
        slower, low, high, context = self.scaling
        kept = ((context * plain / math.tau - low) / (high - low)).clamp(0, 1)
        return torch.lerp(plain / slower, plain, kept)
