"""Stores what a resumed run needs, such as its optimizer, without a pickle, and refuses to resume another run."""

import hashlib
import json
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from loopserve.errors import CheckpointError, ConfigError
from loopserve.training.saving import staged

_FOLDER = "state"  # loaders take the safetensors files at a checkpoint's top level for weights


def refuse_other_run(checkpoint: str | Path, saved: Mapping[str, Any], run: Mapping[str, Any]) -> None:
    """`saved` and `run` hold what decides a run's result, by name. Only the names in both are compared."""
    for name, before in saved.items():
        if name in run and run[name] != before:
            raise ConfigError(
                f"cannot resume {checkpoint} with a change of {name}: it was {reprlib.repr(before)}, and is now "
                f"{reprlib.repr(run[name])}. To start another run from its weights, pass the checkpoint as the model"
            )


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def write_state(checkpoint: str | Path, name: str, state: object) -> None:
    """Tensors go into a safetensors file, and all else into its metadata, as JSON that names each container's type."""
    tensors: dict[str, Tensor] = {}

    def encode(value: Any) -> Any:
        if isinstance(value, Tensor):
            # Safetensors refuses tensors that share memory.
            tensors[key := str(len(tensors))] = value.detach().to("cpu", copy=True).contiguous()
            return {"tensor": key}
        if isinstance(value, dict):
            return {"dict": [[encode(key), encode(item)] for key, item in value.items()]}
        if isinstance(value, list | tuple):
            return {"list" if isinstance(value, list) else "tuple": [encode(item) for item in value]}
        if isinstance(value, np.ndarray | np.generic):
            return encode(value.tolist())
        if value is None or isinstance(value, str | int | float):
            return value
        raise CheckpointError(f"the {name}'s state holds a {type(value).__name__}, which only a pickle could store")

    text, path = json.dumps(encode(state)), _path(checkpoint, name)
    with staged(path.parent) as staging:
        save_file(tensors, staging / path.name, metadata={"state": text})


def read_state(checkpoint: str | Path | None, name: str) -> Any:
    """None if there is no such file, as after `save_only_model`."""
    if checkpoint is None or not (path := _path(checkpoint, name)).exists():
        return None

    def decode(value: dict[str, Any]) -> Any:
        ((kind, content),) = value.items()
        return (
            file.get_tensor(content)
            if kind == "tensor"
            else {"dict": dict, "list": list, "tuple": tuple}[kind](content)
        )

    try:
        with safe_open(path, "pt") as file:
            return json.loads(file.metadata()["state"], object_hook=decode)
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise CheckpointError(f"{path} is damaged: {error}") from error


def _path(checkpoint: str | Path, name: str) -> Path:
    return Path(checkpoint, _FOLDER, f"{name}.safetensors")
