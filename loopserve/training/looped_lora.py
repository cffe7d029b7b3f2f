"""PEFT's config for an adapter that is trained on a looped range. Importing this module imports PEFT."""

from collections.abc import Mapping
from typing import Any, Self

from peft import LoraConfig

from loopserve.checkpoint.layout import LOOPED_LORA


class LoopedLoraConfig(LoraConfig):  # type: ignore[misc]
    """Plain LoRA in memory. It is saved with its loops, in a form that other engines refuse."""

    loops: Mapping[str, Any]

    @classmethod
    def copy_of(cls, config: LoraConfig, loops: Mapping[str, Any]) -> Self:
        """The caller may use `config` for another model too, so it is not changed."""
        copied = cls()
        copied.__dict__.update(vars(config), loops=loops)
        return copied

    def to_dict(self) -> dict[str, Any]:
        """PEFT refuses an unknown `peft_type`. vLLM does not read that, but needs LoRA's settings at the top level."""
        lora = {name: sorted(value) if isinstance(value, set) else value for name, value in super().to_dict().items()}
        if not self.loops:
            return lora
        base = {name: lora.pop(name) for name in ("base_model_name_or_path", "revision")}
        return {"peft_type": LOOPED_LORA, **base, **self.loops, "lora": lora}
