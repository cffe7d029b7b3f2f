"""Reading the entries of config.json that families share."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from loopserve.checks import Checker
from loopserve.errors import CheckpointError

MAX_WIDTH = 2**15
MAX_HEAD_DIM = 256
MAX_LAYERS = 1024
MAX_LOOPS = 256

Neutral: TypeAlias = Mapping[str, tuple[object, ...]]
"""Options that change the forward pass, each with the values that leave it as it is built here."""

check = Checker(CheckpointError)


def _entry(config: Mapping[str, Any], name: str, default: object) -> tuple[str, Any]:
    return f"{name} in config.json", default if config.get(name) is None else config[name]


def size(config: Mapping[str, Any], name: str, default: int | None = None, most: int = 2**24) -> int:
    return check.integer(*_entry(config, name, default), 1, most)


def factor(config: Mapping[str, Any], name: str, default: float | None = None) -> float:
    return check.number(*_entry(config, name, default), 0, 1e30, above=True)


def number(config: Mapping[str, Any], name: str, default: float, most: float = 1) -> float:
    return check.number(*_entry(config, name, default), 0, most)


def flag(config: Mapping[str, Any], name: str, default: bool = False) -> bool:
    return check.flag(*_entry(config, name, default))


def refuse_unsupported(config: Mapping[str, Any], neutral: Neutral) -> None:
    for name, values in {**neutral, "quantization_config": ()}.items():
        if config.get(name) is not None and config[name] not in values:
            raise CheckpointError(f"{name}={config[name]!r} in config.json is not supported")


def attention_heads(config: Mapping[str, Any], heads: int, head_dim: int) -> dict[str, int]:
    """Fields of a `ModelShape`, given the number of query heads and the head size to assume."""
    kv_heads, head_dim = size(config, "num_key_value_heads", heads), size(config, "head_dim", head_dim, MAX_HEAD_DIM)
    if heads % kv_heads:
        raise CheckpointError(f"num_key_value_heads ({kv_heads}) does not divide num_attention_heads ({heads})")
    if head_dim % 2:
        raise CheckpointError(f"head_dim ({head_dim}) must be even for RoPE")
    return {"num_heads": heads, "num_kv_heads": kv_heads, "head_dim": head_dim}
