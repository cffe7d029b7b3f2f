"""PEFT's config for an adapter on a `TrainableModel`. Importing this module imports PEFT."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from peft import LoraConfig
from safetensors.torch import load_file, save_file
from torch import Tensor

from loopserve.checkpoint.layout import LOOPED_LORA
from loopserve.errors import CheckpointError
from loopserve.layers.loader import some
from loopserve.models.gate import GATE_MODULE
from loopserve.training.saving import staged

_log = logging.getLogger(__name__)


class CompleteLoraConfig(LoraConfig):  # type: ignore[misc]
    """Plain LoRA in memory. A save also gets what PEFT would leave out: the loops, and the base's changed weights."""

    loops: Mapping[str, Any] = {}
    base_changes: Mapping[str, Tensor] = {}
    """The changed weights, by their names in the `TrainableModel`."""

    @classmethod
    def copy_of(cls, config: LoraConfig) -> Self:
        """The caller may use `config` for another model too, so it is not changed."""
        copied = cls()
        copied.__dict__.update(vars(config))
        return copied

    def to_dict(self) -> dict[str, Any]:
        """An adapter with loops or an added gate gets a form that other engines refuse.

        PEFT refuses an unknown `peft_type`. vLLM does not read that, but needs LoRA's settings at the top level.
        """
        lora = {name: sorted(value) if isinstance(value, set) else value for name, value in super().to_dict().items()}
        if not self.loops:
            return lora
        base = {name: lora.pop(name) for name in ("base_model_name_or_path", "revision")}
        return {"peft_type": LOOPED_LORA, **base, **self.loops, "lora": lora}

    def save_pretrained(self, save_directory: str, **options: Any) -> None:
        """`PeftModel.save_pretrained` calls this with `auto_mapping_dict`, once it has written the adapter."""
        if self.base_changes and "auto_mapping_dict" in options:
            self._add_base_changes(Path(save_directory, "adapter_model.safetensors"))
        super().save_pretrained(save_directory, **options)

    def _add_base_changes(self, path: Path) -> None:
        if not path.exists() or path.with_suffix(".bin").exists():
            raise CheckpointError(
                f"adapter_model.bin in {path.parent} lacks the base's changed weights {some(self.base_changes)}. "
                "Save to another folder, without safe_serialization=False"
            )
        if others := [name for name in self.base_changes if not name.startswith(GATE_MODULE)]:
            _log.warning("Weights are new, unfrozen or changed, so the adapter holds them whole: %s", some(others))
        whole = {f"base_model.model.{name}": weight.cpu().contiguous() for name, weight in self.base_changes.items()}
        with staged(path.parent) as staging:
            save_file(load_file(path) | whole, staging / path.name, metadata={"format": "pt"})
