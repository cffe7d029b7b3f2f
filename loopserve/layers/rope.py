"""RoPE's frequencies: plain, or with linear, YaRN, Llama 3's or LongRoPE's scaling."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from loopserve.checkpoint.config import check, factor, flag
from loopserve.errors import CheckpointError

_KINDS = "default", "linear", "dynamic", "yarn", "llama3", "longrope"


class LinearScaling(NamedTuple):
    """All channels are slowed by `factor`."""

    factor: float


class Llama3Scaling(NamedTuple):
    """Channels that turn fewer than `low` times in `context` positions are slowed by `factor`.

    Those that turn more than `high` times stay as they are, and those between are blended.
    """

    factor: float
    low: float
    high: float
    context: float


class YarnScaling(NamedTuple):
    """As Llama 3's, but the blend is linear in the channel's index, and `truncate` rounds its ends outward."""

    factor: float
    low: float
    high: float
    context: float
    truncate: bool


class ChannelScaling(NamedTuple):
    """Each pair of channels is slowed by a factor of its own, as in LongRoPE."""

    factors: tuple[float, ...]


@dataclass(frozen=True)
class Rope:
    theta: float
    scaling: LinearScaling | Llama3Scaling | YarnScaling | ChannelScaling | None = None
    score_scale: float = 1.0
    """A factor on attention scores. YaRN lengthens Q and K, each by its square root."""
    limit: int | None = None
    """The positions that can be served, if fewer than the config states."""

    @classmethod
    def read(
        cls, config: Mapping[str, Any], max_positions: int, head_dim: int, layer_type: str = "full_attention"
    ) -> Self:
        name = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"  # as transformers chooses
        rope = check.mapping(f"{name} in config.json", config.get(name) or {})
        if isinstance(rope.get(layer_type), Mapping):  # settings by layer type
            rope = rope[layer_type]
        kind = rope.get("rope_type", rope.get("type", "default"))
        if kind not in _KINDS or rope.get("partial_rotary_factor", 1) != 1:
            raise CheckpointError(
                f"{name}={dict(rope)!r} in config.json is not supported: RoPE must turn all of a head's channels, "
                f"and be of one of the types {', '.join(_KINDS)}"
            )
        theta = factor(config if rope.get("rope_theta") is None else rope, "rope_theta", 10000.0)
        if kind == "dynamic":  # its factor only acts beyond the model's positions, which are not served
            factor(rope, "factor", 1)
        if kind in ("default", "dynamic"):
            return cls(theta)
        if kind == "linear":
            return cls(theta, LinearScaling(factor(rope, "factor")))
        original = "original_max_position_embeddings"
        context = factor(rope if config.get(original) is None else config, original, max_positions)
        if kind == "longrope":
            # transformers turns to the long factors once the longest text in a batch outgrows the context, and keeps
            # the keys that it has cached. Only the positions before that have one result.
            short, long = (_channel_factors(rope, each, head_dim // 2) for each in ("short_factor", "long_factor"))
            check.number(f"{original} in config.json", context, 2, 2**24)
            growth = math.log(max(factor(rope, "factor", max_positions / context), 1), context)
            limit = int(context) if short != long and context < max_positions else None
            return cls(theta, ChannelScaling(short), factor(rope, "attention_factor", (1 + growth) ** 0.5) ** 2, limit)
        if kind == "yarn":
            if theta <= 1:
                raise check.refuse("rope_theta in config.json", "above 1 for YaRN", theta)
            slower = factor(rope, "factor", max_positions / context)
            turns = factor(rope, "beta_slow", 1), factor(rope, "beta_fast", 32)
            scaling = YarnScaling(slower, *turns, context, flag(rope, "truncate", True))
            return cls(theta, scaling, factor(rope, "attention_factor", _yarn_length(rope, slower)) ** 2)
        slower, low, high = (factor(rope, each) for each in ("factor", "low_freq_factor", "high_freq_factor"))
        if high <= low:
            raise CheckpointError("high_freq_factor in config.json must be above low_freq_factor")
        return cls(theta, Llama3Scaling(slower, low, high, context))

    def positions(self, stated: int) -> int:
        """How many can be served, given the config's number. With YaRN that may be the one from before the scaling."""
        if isinstance(yarn := self.scaling, YarnScaling):
            return max(stated, min(int(yarn.context * yarn.factor), 2**24))
        return self.limit or stated

    def frequencies(self, head_dim: int) -> Tensor:
        channels = torch.arange(0, head_dim, 2, device="cpu").float()
        plain = torch.reciprocal(self.theta ** (channels / head_dim))
        match self.scaling:
            case LinearScaling(slower):
                return plain / slower
            case ChannelScaling(factors):
                return plain / torch.tensor(factors, device="cpu", dtype=torch.float32)
            case Llama3Scaling(slower, low, high, context):
                kept = ((context * plain / math.tau - low) / (high - low)).clamp(0, 1)
                return torch.lerp(plain / slower, plain, kept)
            case YarnScaling(slower, low, high, context, truncate):
                first, last = (head_dim / 2 * math.log(context / turns / math.tau, self.theta) for turns in (high, low))
                if truncate:
                    first, last = math.floor(first), math.ceil(last)
                first, last = max(first, 0), min(last, head_dim - 1)
                return torch.lerp(plain, plain / slower, ((channels / 2 - first) / (last - first or 0.001)).clamp(0, 1))
        return plain


def _channel_factors(rope: Mapping[str, Any], name: str, count: int) -> tuple[float, ...]:
    values, label = rope.get(name), f"longrope's {name} in config.json"
    if not isinstance(values, list | tuple) or len(values) != count:
        raise check.refuse(label, f"a list of {count} numbers", values)
    return tuple(check.number(f"each of {label}", value, 0, 1e30, above=True) for value in values)


def _yarn_length(rope: Mapping[str, Any], slower: float) -> float:
    growth = 0.1 * math.log(max(slower, 1))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return (1 + growth * factor(rope, "mscale")) / (1 + growth * factor(rope, "mscale_all_dim"))
    return 1 + growth
