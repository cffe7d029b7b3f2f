"""The default depth, exit rule and threshold that a checkpoint states in generation_config.json."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from loopserve.checkpoint.layout import ADD_GATE, GENERATION_CONFIG, adapter_loops
from loopserve.config import EngineConfig
from loopserve.errors import CheckpointError, ConfigError
from loopserve.system.jsonfile import read_json

WAY_OUT = 'Pass generation_config="vllm" (--generation-config vllm) to run without the settings of that file'
_NAMES = "exit_rule", "exit_threshold", "max_loops"
_TOKEN_IDS = "bos_token_id", "eos_token_id", "pad_token_id"


@dataclass(frozen=True)
class SavedDefaults:
    exit_rule: str | None = None
    exit_threshold: float | None = None
    max_loops: int | None = None
    predates_gate: bool = False
    """Whether they come from a checkpoint without `add_gate`."""

    def for_model(self, has_added_gate: bool) -> Self:
        """A new gate becomes the model's rule, and must not get a threshold that was chosen for another."""
        kept = replace(self, exit_rule=None, exit_threshold=None) if has_added_gate and self.predates_gate else self
        return replace(kept, predates_gate=False)

    def updated(self, exit_rule: str | None, exit_threshold: float | None, max_loops: int | None) -> Self:
        """Checks the values, and keeps the present one for each None. Another rule does not keep the threshold."""
        given = EngineConfig(exit_rule=exit_rule, exit_threshold=exit_threshold, max_loops=max_loops)
        kept = self if exit_rule in (None, self.exit_rule) else replace(self, exit_threshold=None)
        return replace(kept, **{name: value for name in _NAMES if (value := getattr(given, name)) is not None})

    def written_into(self, generation_config: Mapping[str, Any], config: Mapping[str, Any]) -> bytes:
        """generation_config.json with these defaults in place of its own.

        A new file gets the token ids of `config`, because transformers stops looking there once the file exists.
        """
        others = generation_config or {name: config[name] for name in _TOKEN_IDS if config.get(name) is not None}
        entries = {name: value for name, value in others.items() if name not in _NAMES}
        entries |= {name: value for name in _NAMES if (value := getattr(self, name)) is not None}
        return (json.dumps(entries, indent=2) + "\n").encode()

    def saved_in(self, files: Mapping[str, bytes], config: Mapping[str, Any]) -> Mapping[str, bytes]:
        """A checkpoint's files, by name, with these defaults in place of any that they state."""
        try:
            stated = dict(json.loads(files.get(GENERATION_CONFIG, b"{}")))
        except (ValueError, TypeError) as error:
            raise CheckpointError(f"the {GENERATION_CONFIG} to save is not a JSON object: {error}") from None
        if all(stated.get(name) == getattr(self, name) for name in _NAMES):
            return files
        return {**files, GENERATION_CONFIG: self.written_into(stated, config)}


def read_defaults(folder: Path, base: Path, overrides: Mapping[str, Any]) -> SavedDefaults:
    """An adapter without defaults has its base's. A `num_loops` that was chosen later replaces `max_loops`."""
    config, loops = read_json(base / "config.json"), adapter_loops(folder)
    has_new_depth, has_gate = "num_loops" in overrides, config.get(ADD_GATE) or loops.get(ADD_GATE)
    stated = read_json(path := folder / GENERATION_CONFIG, optional=True)
    if folder != base and all(stated.get(name) is None for name in _NAMES):
        stated = read_json(path := base / GENERATION_CONFIG, optional=True)
        has_new_depth |= "num_loops" in loops and loops["num_loops"] != config.get("num_loops")
        has_gate = config.get(ADD_GATE)
    try:
        saved = SavedDefaults(predates_gate=not has_gate).updated(*map(stated.get, _NAMES))
    except ConfigError as error:
        raise CheckpointError(f"in {path}, {error}. {WAY_OUT}") from None
    return replace(saved, max_loops=None) if has_new_depth else saved
