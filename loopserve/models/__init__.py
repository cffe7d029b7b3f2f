"""Model families, one file each, and their registry. Nothing in the engine asks which family it runs."""

from collections.abc import Callable, Iterator, Mapping
from importlib.metadata import EntryPoint, entry_points
from typing import Any, TypeVar

from loopserve.checkpoint.overrides import refuse_unread_overrides
from loopserve.errors import CheckpointError
from loopserve.models.base import Model
from loopserve.models.dory import Dory
from loopserve.models.gate import with_added_gate
from loopserve.models.granite import GraniteHybrid
from loopserve.models.hrm_text import HrmText
from loopserve.models.huginn import Huginn
from loopserve.models.inkling import Inkling
from loopserve.models.llama import Llama
from loopserve.models.looped_range import LOOPED, LoopedRange
from loopserve.models.mistral import Mistral
from loopserve.models.nanbeige import Nanbeige
from loopserve.models.ouro import Ouro
from loopserve.models.qwen import Qwen2, Qwen3

ENTRY_POINT_GROUP = "loopserve.models"
"""Another package adds a family here, under the name of its `model_type`. It cannot replace a built-in one.

A family whose checkpoints state another's `model_type` is a variant, and is named `<model_type>.<variant>`.
"""

_BUILT_IN: dict[str, type[Model]] = {
    "dory": Dory,
    "granitemoehybrid": GraniteHybrid,
    "hrm_text": HrmText,
    "huginn_raven": Huginn,
    "inkling2_loop": Inkling,
    "inkling2_loop_text": Inkling,
    "llama": Llama,
    "mistral": Mistral,
    "nanbeige": Nanbeige,
    "ouro": Ouro,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
}
_BUILT_IN |= {LOOPED + name: family for name, family in _BUILT_IN.items() if issubclass(family, LoopedRange)}

T = TypeVar("T")


def model_from_config(config: Mapping[str, Any]) -> Model:
    """The model that config.json describes, without weights yet."""
    return try_families(config, lambda _, family: family(config))


def try_families(config: Mapping[str, Any], attempt: Callable[[str, type[Model]], T]) -> T:
    """Calls `attempt` with the name and class of the config's family, then of each variant, until one succeeds."""
    refusals: dict[str, CheckpointError] = {}
    for name, family in _families(config.get("model_type")):
        try:
            family = with_added_gate(family, config)
            refuse_unread_overrides(config, family)
            return attempt(name, family)
        except CheckpointError as error:
            refusals[name] = error
    (_, first), *others = refusals.items()
    if more := [f"The plug-in {name} refuses it: {error}" for name, error in others if error.args != first.args]:
        raise CheckpointError("\n".join([str(first), *more])) from first
    raise first


def has_variants(model_type: str) -> bool:
    return any(name.startswith(f"{model_type}.") for name in _plug_ins())


def _families(kind: object) -> Iterator[tuple[str, type[Model]]]:
    """A plug-in is imported only when its turn comes."""
    if built_in := isinstance(kind, str) and kind in _BUILT_IN:
        yield str(kind), _BUILT_IN[str(kind)]
    installed = _plug_ins()
    names = sorted(name for name in installed if kind in (name, name.rpartition(".")[0] or name))
    if not (built_in or names):
        raise CheckpointError(f"model_type {kind!r} is not supported. Supported: {', '.join(_BUILT_IN | installed)}")
    for name in names:
        yield name, _load(installed[name])


def _plug_ins() -> dict[str, EntryPoint]:
    return {entry.name: entry for entry in entry_points(group=ENTRY_POINT_GROUP) if entry.name not in _BUILT_IN}


def _load(entry: EntryPoint) -> type[Model]:
    plug_in = f"the plug-in {entry.value} for model_type {entry.name!r}"
    try:
        family = entry.load()
    except Exception as error:
        raise CheckpointError(f"{plug_in} failed to load: {error!r}") from error
    if not (isinstance(family, type) and issubclass(family, Model)):
        raise CheckpointError(f"{plug_in} is not a subclass of loopserve.models.base.Model")
    return family
