"""Model families, one file each, and their registry. Nothing in the engine asks which family it runs."""

from collections.abc import Mapping
from importlib.metadata import entry_points
from typing import Any

from loopserve.errors import CheckpointError
from loopserve.models.base import Model
from loopserve.models.granite import GraniteHybrid
from loopserve.models.huginn import Huginn
from loopserve.models.llama import Llama
from loopserve.models.nanbeige import Nanbeige
from loopserve.models.ouro import Ouro
from loopserve.models.qwen import Qwen2, Qwen3

ENTRY_POINT_GROUP = "loopserve.models"
"""Another package adds a family here, under the name of its `model_type`. It cannot replace a built-in one."""

_BUILT_IN: dict[str, type[Model]] = {
    "granitemoehybrid": GraniteHybrid,
    "huginn_raven": Huginn,
    "llama": Llama,
    "nanbeige": Nanbeige,
    "ouro": Ouro,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
}


def model_from_config(config: Mapping[str, Any]) -> Model:
    """The model that config.json describes, without weights yet."""
    kind = config.get("model_type")
    if isinstance(kind, str) and kind in _BUILT_IN:
        return _BUILT_IN[kind](config)
    installed = {entry.name: entry for entry in entry_points(group=ENTRY_POINT_GROUP)}
    if not isinstance(kind, str) or kind not in installed:
        raise CheckpointError(f"model_type {kind!r} is not supported. Supported: {', '.join(_BUILT_IN | installed)}")
    plug_in = f"the plug-in {installed[kind].value} for model_type {kind!r}"
    try:
        family = installed[kind].load()
    except Exception as error:
        raise CheckpointError(f"{plug_in} failed to load: {error!r}") from error
    if not (isinstance(family, type) and issubclass(family, Model)):
        raise CheckpointError(f"{plug_in} is not a subclass of loopserve.models.base.Model")
    return family(config)
