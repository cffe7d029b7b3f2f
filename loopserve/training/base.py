"""What the trainable models share: their results, and loading and saving."""

import copy
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from loopserve.checkpoint import locate, read_config
from loopserve.checks import Checker
from loopserve.errors import CheckpointError, ConfigError
from loopserve.models import model_from_config
from loopserve.models.base import Model
from loopserve.models.loading import open_checkpoint
from loopserve.training import files

DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
INITIAL_STD = 0.02


class Scores(NamedTuple):
    logprobs: Tensor
    """[sample, completion token], in at least float32, and 0 past a completion's end."""
    mask: Tensor
    """True where there is a token."""


class Unrolled(NamedTuple):
    logits: Tensor
    """[sample, position, loop, vocabulary]: the next token's logits, if the position exited after that loop."""
    gate_logits: Tensor
    """[sample, position, loop]. The sigmoid is the chance to exit after that loop, having come so far.

    A model without a gate has no entries along the last dimension.
    """
    depths: Tensor
    """[sample, position]: the loop whose KV later positions saw from there on, counted from 1."""


class Trainable(nn.Module):
    """Parameters have the checkpoint's names, so `engine.update_weights` takes them."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        self._family = self._describe(config)
        self._config, self._shape = copy.deepcopy(dict(config)), self._family.shape
        self._texts: dict[str, str] = {}
        self.name_or_path = ""
        """The checkpoint that was loaded. PEFT writes it into a saved adapter, as its base."""

    @classmethod
    def _describe(cls, config: object) -> Model:
        """Refuses a model that this class cannot train."""
        if not isinstance(config, Mapping):
            wanted = "a mapping (from_pretrained takes a checkpoint's name)"
            raise Checker(CheckpointError).refuse("config", wanted, config)
        return model_from_config(config)

    @classmethod
    def _load(
        cls,
        make: Callable[[Mapping[str, Any]], Self],
        model: str | os.PathLike[str],
        device: str | torch.device,
        dtype: torch.dtype,
        revision: str | None,
        hf_overrides: Mapping[str, Any] | None,
    ) -> Self:
        check_dtype("dtype", dtype)
        folder = locate(
            model, revision=revision, accept=lambda folder: cls._describe(read_config(folder, hf_overrides))
        )
        config, tensors = open_checkpoint(folder, stated := read_config(folder, hf_overrides))
        with torch.device("meta"):
            loaded = make(config)
        loaded._config["model_type"] = stated["model_type"]  # noqa: SLF001  (only loopserve knows a variant's name)
        loaded.to(dtype).to_empty(device=device)
        files.read_weights(tensors, loaded, loaded._family.aliases)  # noqa: SLF001
        loaded._texts = files.read_text_files(folder)  # noqa: SLF001
        # A Hub id alone would name another revision's weights, and PEFT would look for "demo" on the Hub.
        is_hub_id = model != "demo" and isinstance(model, str) and not os.path.lexists(os.path.expanduser(model))
        loaded.name_or_path = os.fspath(model if is_hub_id and revision is None else folder)
        return loaded

    def save_pretrained(
        self, folder: str | os.PathLike[str], *, tokenizer: str | os.PathLike[str] | None = None
    ) -> None:
        """Write a folder that `LLM` loads, with the tokenizer of the checkpoint `tokenizer`, or else the loaded one."""
        texts = self._texts
        if tokenizer is not None:
            texts = files.read_text_files(locate(tokenizer, weights=False))
            if "tokenizer.json" not in texts:
                raise CheckpointError(f"{tokenizer} has no tokenizer.json")
        files.write_checkpoint(Path(folder).expanduser(), self, self._config, texts)


def check_dtype(name: str, dtype: object) -> None:
    if dtype not in DTYPES:
        raise Checker(ConfigError).refuse(name, "one of " + ", ".join(map(str, DTYPES)), dtype)
