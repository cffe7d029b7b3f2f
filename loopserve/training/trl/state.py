"""The state that a resumed `Trainer` needs, stored as safetensors and JSON where transformers would pickle it."""

import random
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import Trainer

from loopserve.errors import CheckpointError
from loopserve.training.resuming import read_state, write_state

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
