"""Model families, one file each. Nothing above this package asks which family it runs."""

from collections.abc import Mapping
from typing import Any

from loopserve.errors import CheckpointError
from loopserve.models.base import Model
from loopserve.models.granite import GraniteHybrid
from loopserve.models.huginn import Huginn
from loopserve.models.llama import Llama
from loopserve.models.nanbeige import Nanbeige
from loopserve.models.ouro import Ouro
from loopserve.models.qwen2 import Qwen2
from loopserve.models.qwen3 import Qwen3

_FAMILIES: dict[str, type[Model]] = {
    "granitemoehybrid": GraniteHybrid,
    "huginn_raven": Huginn,
    "llama": Llama,
    "nanbeige": Nanbeige,
    "ouro": Ouro,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
}


def describe(config: Mapping[str, Any]) -> Model:
    """The model that config.json describes, without weights yet."""
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in _FAMILIES:
        raise CheckpointError(f"model_type {kind!r} is not supported. Supported: {', '.join(_FAMILIES)}")
    return _FAMILIES[kind](config)
