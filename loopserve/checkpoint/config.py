"""Reading `config.json` and `generation_config.json`, with errors that name the entry."""

from collections import ChainMap
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

from loopserve.checkpoint.layout import MODELOPT_CONFIG, adapter_loops
from loopserve.checkpoint.location import base_folder
from loopserve.checkpoint.overrides import with_overrides
from loopserve.checkpoint.quantization import read_quantization
from loopserve.errors import CheckpointError
from loopserve.settings.checks import Checker
from loopserve.system.jsonfile import read_json

MAX_WIDTH = 2**15
MAX_HEAD_DIM = 256
MAX_LAYERS = 1024
MAX_LOOPS = 256

Neutral: TypeAlias = Mapping[str, tuple[object, ...]]
"""Options that change the forward pass, each with the values that loopserve supports."""

_IN_ANY_FAMILY: Neutral = {"is_causal": (True,), "per_layer_config": ({},), "configuration_files": ([],)}

check = Checker(CheckpointError)


def read_config(folder: Path, overrides: Mapping[str, Any] | None = None, base: Path | None = None) -> dict[str, Any]:
    """The contents of `config.json`, with each override in place of a whole top-level entry.

    An adapter has its base's config, with the loops that it was trained on. `base` saves looking for that folder again.
    """
    stated = stated_config(base or base_folder(folder))
    loops = adapter_loops(folder)
    return with_overrides(stated, {**loops, **(overrides or {})} if loops else overrides)


def stated_config(folder: Path, optional: bool = False) -> dict[str, Any]:
    """The contents of `config.json`. If it has no `quantization_config`, modelopt's own file may give that."""
    stated = read_json(folder / "config.json", optional=optional)
    if stated.get("quantization_config") is None and (modelopt := read_json(folder / MODELOPT_CONFIG, optional=True)):
        stated["quantization_config"] = {"quant_method": "modelopt", **modelopt}
    return stated


def eos_token_ids(folder: Path, config: Mapping[str, Any]) -> frozenset[int]:
    """Every end-of-text id that the config or `generation_config.json` names."""
    generation = folder / "generation_config.json"
    return _eos_ids(folder / "config.json", config) | _eos_ids(generation, read_json(generation, optional=True))


def _eos_ids(path: Path, config: Mapping[str, Any]) -> frozenset[int]:
    value = config.get("eos_token_id")
    entries = value if isinstance(value, list | tuple) else [value]
    ids = (check.integer(f"eos_token_id in {path}", entry) for entry in entries if entry is not None)
    return frozenset(id_ for id_ in ids if id_ >= 0)  # some configs write -1 for "none"


def _entry(config: Mapping[str, Any], name: str, default: object) -> tuple[str, Any]:
    return f"{name} in config.json", default if config.get(name) is None else config[name]


def first_stated(config: Mapping[str, Any], *names: str) -> str:
    """The first of these entries that has a value, or else the last. Those after it are not looked up."""
    return next((name for name in names if config.get(name) is not None), names[-1])


def layered(*configs: Mapping[str, Any]) -> Mapping[str, Any]:
    """The first config that has an entry gives it. Unlike a copy, this leaves unread entries unread."""
    return ChainMap(*configs)  # type: ignore[arg-type]


def size(config: Mapping[str, Any], name: str, default: int | None = None, most: int = 2**24) -> int:
    return check.integer(*_entry(config, name, default), 1, most)


def factor(config: Mapping[str, Any], name: str, default: float | None = None) -> float:
    return check.number(*_entry(config, name, default), 0, 1e30, above=True)


def number(config: Mapping[str, Any], name: str, default: float, most: float = 1) -> float:
    return check.number(*_entry(config, name, default), 0, most)


def flag(config: Mapping[str, Any], name: str, default: bool = False) -> bool:
    return check.flag(*_entry(config, name, default))


def refuse_unsupported(config: Mapping[str, Any], neutral: Neutral) -> None:
    read_quantization(config)
    for name, values in {**_IN_ANY_FAMILY, **neutral}.items():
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
