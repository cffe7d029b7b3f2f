"""The state that a resumed `Trainer` needs, stored as safetensors and JSON where transformers would pickle it."""

import json
import random
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import Trainer

from loopserve.errors import CheckpointError
from loopserve.training.saving import staged

_FOLDER = "state"  # loaders take the safetensors files at a checkpoint's top level for weights
_PICKLES = ("optimizer.pt", "pytorch_model*.bin", "adapter_model.bin", "*/adapter_model.bin")


class SafetensorsTrainer(Trainer):  # type: ignore[misc]
    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        """Half a checkpoint is deleted, since a resume would take it for the latest."""
        folder = Path(self._get_output_dir(trial=trial), f"checkpoint-{self.state.global_step}")
        is_new = not folder.exists()
        try:
            super()._save_checkpoint(model, trial)
        except BaseException:
            if is_new and self.args.should_save and not (folder / "trainer_state.json").exists():
                shutil.rmtree(folder, ignore_errors=True)
            raise

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        folder = Path(resume_from_checkpoint)
        if pickles := [path for pattern in _PICKLES for path in folder.glob(pattern)]:
            raise CheckpointError(f"{pickles[0]} is a pickle, and loopserve reads none. Move it away to go on without")
        super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if self.args.should_save:
            write_state(output_dir, "optimizer", self.optimizer.state_dict())
            write_state(output_dir, "scheduler", self.lr_scheduler.state_dict())

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        for name, owner in (("optimizer", self.optimizer), ("scheduler", self.lr_scheduler)):
            if (state := read_state(checkpoint, name)) is not None:
                owner.load_state_dict(state)

    def _save_scaler(self, output_dir: str) -> None:
        if self.args.should_save and self.accelerator.scaler is not None:
            write_state(output_dir, "scaler", self.accelerator.scaler.state_dict())

    def _load_scaler(self, checkpoint: str | None) -> None:
        if self.accelerator.scaler is not None and (state := read_state(checkpoint, "scaler")) is not None:
            self.accelerator.scaler.load_state_dict(state)

    def _save_rng_state(self, output_dir: str) -> None:
        state = {"python": random.getstate(), "numpy": np.random.get_state(), "cpu": torch.get_rng_state()}
        if self.args.device.type == "cuda":
            state["cuda"] = torch.cuda.get_rng_state(self.args.device)
        write_state(output_dir, f"rng_{self.args.process_index}", state)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if (state := read_state(checkpoint, f"rng_{self.args.process_index}")) is None:
            return
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
        torch.set_rng_state(state["cpu"])
        if self.args.device.type == "cuda" and "cuda" in state:
            torch.cuda.set_rng_state(state["cuda"], self.args.device)


def write_state(checkpoint: str, name: str, state: object) -> None:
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
    with staged(path.parent) as staging:
        save_file(tensors, staging / path.name, metadata={"state": text})


def read_state(checkpoint: str | None, name: str) -> Any:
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
