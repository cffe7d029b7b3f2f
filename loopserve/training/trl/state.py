"""The state that a resumed `Trainer` needs, stored as safetensors and JSON where transformers would pickle it."""

import json
import random
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import Trainer

from loopserve.errors import CheckpointError

_FOLDER = "state"  # loaders take the safetensors files at a checkpoint's top level for weights
_PICKLES = ("optimizer.pt", "pytorch_model*.bin", "adapter_model.bin", "*/adapter_model.bin")


class SafetensorsTrainer(Trainer):  # type: ignore[misc]
    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        folder = Path(resume_from_checkpoint)
        if pickles := [path for pattern in _PICKLES for path in folder.glob(pattern)]:
            raise CheckpointError(f"{pickles[0]} is a pickle, and loopserve reads none. Move it away to go on without")
        super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if self.args.should_save:
            _write(output_dir, "optimizer", self.optimizer.state_dict())
            _write(output_dir, "scheduler", self.lr_scheduler.state_dict())

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        for name, owner in (("optimizer", self.optimizer), ("scheduler", self.lr_scheduler)):
            if (state := _read(checkpoint, name)) is not None:
                owner.load_state_dict(state)

    def _save_scaler(self, output_dir: str) -> None:
        if self.args.should_save and self.accelerator.scaler is not None:
            _write(output_dir, "scaler", self.accelerator.scaler.state_dict())

    def _load_scaler(self, checkpoint: str | None) -> None:
        if self.accelerator.scaler is not None and (state := _read(checkpoint, "scaler")) is not None:
            self.accelerator.scaler.load_state_dict(state)

    def _save_rng_state(self, output_dir: str) -> None:
        state = {"python": random.getstate(), "numpy": np.random.get_state(), "cpu": torch.get_rng_state()}
        if self.args.device.type == "cuda":
            state["cuda"] = torch.cuda.get_rng_state(self.args.device)
        _write(output_dir, f"rng_{self.args.process_index}", state)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if (state := _read(checkpoint, f"rng_{self.args.process_index}")) is None:
            return
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
        torch.set_rng_state(state["cpu"])
        if self.args.device.type == "cuda" and "cuda" in state:
            torch.cuda.set_rng_state(state["cuda"], self.args.device)


def _write(checkpoint: str, name: str, state: object) -> None:
    """The file's metadata holds the rest as JSON, with each container's type, since JSON has no tuples or int keys."""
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
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(tensors, path, metadata={"state": text})


def _read(checkpoint: str | None, name: str) -> Any:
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


def _path(checkpoint: str, name: str) -> Path:
    return Path(checkpoint, _FOLDER, f"{name}.safetensors")
