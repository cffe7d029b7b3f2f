"""The sampling settings that a checkpoint recommends in generation_config.json."""

import logging
from pathlib import Path
from typing import Any

from loopserve.errors import CheckpointError, InvalidRequestError
from loopserve.jsonfile import read_json
from loopserve.params import SamplingParams

_NAMES = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")

_log = logging.getLogger("loopserve.engine")


def sampling_defaults(folder: Path, mode: str) -> dict[str, Any]:
    """Those that differ from loopserve's own. Unless `mode` is "auto" they are only logged."""
    stated = read_json(path := folder / "generation_config.json", optional=True)
    found = {name: stated[name] for name in _NAMES if stated.get(name) not in (None, getattr(SamplingParams, name))}
    if mode != "auto":
        if found:
            _log.info('The checkpoint recommends %r. Pass generation_config="auto" to make these the defaults.', found)
        return {}
    try:
        SamplingParams(**found)
    except InvalidRequestError as error:
        raise CheckpointError(f"in {path}, {error}") from None
    return found
