"""A checkpoint's `config.json` and `generation_config.json`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from loopserve.checks import Checker
from loopserve.errors import CheckpointError, ConfigError
from loopserve.jsonfile import read_json


def read_config(folder: Path, overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The contents of `config.json`. Each override replaces a whole top-level entry."""
    if overrides is not None and not isinstance(overrides, Mapping):
        raise Checker(ConfigError).refuse("hf_overrides", "a mapping of config names to values", overrides)
    return {**read_json(folder / "config.json"), **(overrides or {})}


def eos_token_ids(folder: Path, config: Mapping[str, Any]) -> frozenset[int]:
    """Every end-of-text id that the config or `generation_config.json` names."""
    generation = folder / "generation_config.json"
    return _eos_ids(folder / "config.json", config) | _eos_ids(generation, read_json(generation, optional=True))


def _eos_ids(path: Path, config: Mapping[str, Any]) -> frozenset[int]:
    value = config.get("eos_token_id")
    entries = value if isinstance(value, list | tuple) else [value]
    check = Checker(CheckpointError)
    ids = (check.integer(f"eos_token_id in {path}", entry) for entry in entries if entry is not None)
    return frozenset(id_ for id_ in ids if id_ >= 0)  # some configs write -1 for "none"
