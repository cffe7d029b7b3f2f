"""Fits loop defaults to a model. The engine's options win over the checkpoint's, and those over the family's."""

import os
from dataclasses import replace
from pathlib import Path

import torch

from loopserve.checkpoint import base_folder, read_config
from loopserve.checkpoint.layout import GENERATION_CONFIG
from loopserve.checkpoint.location import hub_id
from loopserve.checkpoint.saved_defaults import WAY_OUT, SavedDefaults, read_defaults
from loopserve.config import EngineConfig
from loopserve.errors import CheckpointError, ConfigError, InvalidRequestError
from loopserve.layers.weights import WeightMap, on_meta
from loopserve.models.base import Model
from loopserve.models.loading import outline
from loopserve.planning.loop_defaults import LoopDefaults
from loopserve.planning.shapes import FIXED_LOOPS, ModelShape
from loopserve.system.jsonfile import read_json


def fit_defaults(model: Model, saved: SavedDefaults, options: EngineConfig) -> tuple[LoopDefaults, ModelShape]:
    """The defaults, and the model's shape with its loop limit. A saved `max_loops` raises the default limit."""
    try:
        defaults = checked_defaults(model, saved.for_model(model.has_added_gate))
    except ConfigError as error:
        raise CheckpointError(f"in the checkpoint's {GENERATION_CONFIG}, {error}. {WAY_OUT}") from None
    shape = model.shape
    limit = options.loop_limit or max(shape.loop_limit, defaults.max_loops)
    if limit < shape.num_loops:
        raise ConfigError(f"loop_limit ({limit}) is below the model's {shape.num_loops} loops: use max_loops for fewer")
    _require_loops(shape, "loop_limit", limit)
    _require_loops(shape, "max_loops", max_loops := options.max_loops or min(defaults.max_loops, limit))
    if max_loops > limit:
        raise ConfigError(
            f"max_loops ({max_loops}) is above the model's number of loops ({limit} at most). "
            "The option loop_limit (--loop-limit) allows more"
        )
    defaults = _with_exit(defaults, options.exit_rule, options.exit_threshold)
    return replace(defaults, max_loops=max_loops), replace(shape, extra_loops=limit - shape.num_loops)


def checked_defaults(model: Model, saved: SavedDefaults) -> LoopDefaults:
    """What a checkpoint with these entries gives. It refuses those that the model cannot follow."""
    spec = model.build(WeightMap(on_meta, torch.float32))
    rule, rules = spec.exit_rule.name.lower(), tuple(each.name.lower() for each in spec.exit_rules)
    _require_loops(model.shape, "max_loops", max_loops := saved.max_loops or model.shape.num_loops)
    defaults = LoopDefaults(max_loops, rule, {rule: model.exit_threshold}, rules, model.shape.exits_early)
    return _with_exit(defaults, saved.exit_rule, saved.exit_threshold)


def save_defaults(
    folder: Path, exit_rule: str | None, exit_threshold: float | None, max_loops: int | None
) -> LoopDefaults:
    """Writes those that are not None into a checkpoint or an adapter, and returns what it gives from now on."""
    folder = folder.expanduser()
    if not folder.is_dir() or hub_id(folder):
        raise CheckpointError(
            f"{folder} is not a checkpoint's folder that can be changed. For the demo or a model from the Hub, "
            "copy it first, or give the same flags to `loopserve serve`"
        )
    model = outline(EngineConfig(model=folder))
    old = read_defaults(folder, base_folder(folder), {}).for_model(model.has_added_gate)
    new = old.updated(exit_rule, exit_threshold, max_loops)
    defaults = checked_defaults(model, new)
    if new != old:
        path, draft = folder / GENERATION_CONFIG, folder / f".{GENERATION_CONFIG}.{os.getpid()}"
        try:
            draft.write_bytes(new.written_into(read_json(path, optional=True), read_config(folder)))
            draft.replace(path)
        except OSError as error:
            draft.unlink(missing_ok=True)
            raise CheckpointError(f"{path} cannot be written: {error.strerror}") from error
    return defaults


def _with_exit(defaults: LoopDefaults, rule: str | None, threshold: float | None) -> LoopDefaults:
    if threshold not in (None, 1) and defaults.exits_early and not defaults.exit_rules:
        raise ConfigError("exit_threshold needs a looped model, and this one runs its layers once")
    try:
        return defaults.with_exit(rule, threshold)
    except InvalidRequestError as error:
        raise ConfigError(error) from None


def _require_loops(shape: ModelShape, name: str, loops: int) -> None:
    if shape.has_fixed_loops and loops != shape.num_loops:
        raise ConfigError(f"{name} ({loops}) is not possible, because {FIXED_LOOPS.format(shape.num_loops)}")
    if loops > 1 == shape.loop_limit:
        raise ConfigError(f"{name} ({loops}) needs a looped model, and this one runs its layers once")
