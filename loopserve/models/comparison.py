"""Whether two configs make the same function of the same weights, however each spells its entries."""

import reprlib
from collections.abc import Mapping
from dataclasses import replace
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from loopserve.errors import CheckpointError
from loopserve.layers.weights import WeightMap, on_meta
from loopserve.models import model_from_config


def config_difference(config: Mapping[str, Any], reference: Mapping[str, Any]) -> str | None:
    """The entries that make `config` another model, for a message, or None if it is the same one.

    The number of positions and the tying of the head do not count, since neither changes what given weights compute.
    """
    if config == reference or _computation(config) == (wanted := _computation(reference)):
        return None

    def matters(name: str) -> bool:
        try:
            return _computation({**reference, name: config.get(name)}) != wanted
        except CheckpointError:
            return True

    changed = sorted(name for name in {*config, *reference} if config.get(name) != reference.get(name))
    return ", ".join(
        f"{name}={reprlib.repr(config.get(name))} instead of {reprlib.repr(reference.get(name))}"
        for name in list(filter(matters, changed)) or changed
    )


def _computation(config: Mapping[str, Any]) -> object:
    model = model_from_config(config)
    spec = model.build(WeightMap(on_meta, torch.float32))
    return _comparable(replace(spec, shape=replace(spec.shape, max_positions=1))), model.exit_threshold


def _comparable(value: object) -> object:
    """A weight, which is on the meta device, counts by its shape. A table such as RoPE's counts by its values."""
    if isinstance(value, Tensor):
        return value.shape if value.is_meta else value.tolist()
    if hasattr(value, "__dict__") and not isinstance(value, Enum) and not callable(value):  # a layer, or a shape
        return type(value), {name: _comparable(field) for name, field in vars(value).items()}
    return [_comparable(item) for item in value] if isinstance(value, list | tuple) else value
