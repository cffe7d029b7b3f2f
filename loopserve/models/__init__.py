"""Model families, one file each. Nothing above this package asks which family it runs."""

from collections.abc import Mapping
from typing import Any

from loopserve.errors import CheckpointError
from loopserve.models.base import Model
from loopserve.models.llama import Llama
from loopserve.models.ouro import Ouro

_FAMILIES: dict[str, type[Model]] = {"llama": Llama, "ouro": Ouro}


def describe(config: Mapping[str, Any]) -> Model:
    """The model that config.json describes, without weights yet."""
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in _FAMILIES:
        raise CheckpointError(f"model_type {kind!r} is not supported. Supported: {', '.join(_FAMILIES)}")
    return _FAMILIES[kind](config)
