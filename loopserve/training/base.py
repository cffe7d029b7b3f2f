"""What the trainable models share: their results, and loading and saving."""

import copy
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from loopserve.checkpoint import base_folder, locate, read_config
from loopserve.checkpoint.layout import MERGED_MARK, lora_settings
from loopserve.checkpoint.location import has_adapter, hub_id
from loopserve.checkpoint.lora import check_adapter_config
from loopserve.checks import Checker
from loopserve.errors import CheckpointError, ConfigError
from loopserve.models import model_from_config
from loopserve.models.base import Model
from loopserve.models.loading import open_checkpoint, weight_targets
from loopserve.models.looped_range import loop_options
from loopserve.training import files
from loopserve.training.source import Source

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
        self._shape, self._targets = self._family.shape, weight_targets(self._family)
        self.checkpoint_config = copy.deepcopy(dict(config))
        """What a save writes as config.json. `update_weights` checks it against the engine's."""
        self._source: Source | None = None
        self._tokenizer_files: dict[str, bytes] = {}
        self._code_files: dict[str, bytes] = {}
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
        dtype: torch.dtype | str,
        revision: str | None,
        hf_overrides: Mapping[str, Any] | None,
    ) -> Self:
        wanted = None if dtype == "auto" else read_dtype("dtype", dtype)
        folder = locate(
            model, revision=revision, accept=lambda folder, base: cls._describe(read_config(folder, hf_overrides, base))
        )
        config, tensors = open_checkpoint(folder, stated := read_config(folder, hf_overrides))
        with torch.device("meta"):
            loaded = make(config)
        loaded.checkpoint_config["model_type"] = stated["model_type"]  # only loopserve knows a variant's name
        loaded.to(wanted or read_dtype("dtype", stated.get("dtype") or stated.get("torch_dtype") or "float32"))
        files.read_weights(tensors, loaded.to_empty(device=device), loaded._family.aliases)  # noqa: SLF001
        loaded._note_source(folder)  # noqa: SLF001
        # A Hub id alone would name another revision's weights, and PEFT would look for "demo" on the Hub.
        is_hub_id = model != "demo" and isinstance(model, str) and not os.path.lexists(os.path.expanduser(model))
        loaded.name_or_path = os.fspath(model if is_hub_id and revision is None else folder)
        return loaded

    def _note_source(self, folder: Path) -> None:
        base, digest = base_folder(folder), self.weights_digest()
        self._source = Source(folder, has_adapter(folder), dict(read_config(base)), digest)
        self._tokenizer_files = files.read_tokenizer_files(folder, base)
        self._code_files = files.read_code_files(base, self.checkpoint_config)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "peft_config":  # PEFT sets it on the model that it has just adapted
            self._check_adapters(value)
            self._describe_base(value)
        super().__setattr__(name, value)

    def _check_adapters(self, configs: Mapping[str, Any]) -> None:
        """Refuses adapters that would not load back as the function that they train."""
        for config in configs.values():
            check_adapter_config(lora_settings(config.to_dict()), "PEFT's config")
            self._refuse_tied_head(config)
        if self._source is not None:
            self._source.check_as_base(self.checkpoint_config, self.weights_digest())

    def _refuse_tied_head(self, config: Any) -> None:
        """It has no module, so PEFT would pass over its name and leave it untrained."""
        lists = (each for each in (config.target_modules, config.modules_to_save) if each and not isinstance(each, str))
        named = {name.rpartition(".")[2] for each in lists for name in each}
        for pair in self._family.aliases.items():
            head, embedding = (name.split(".")[-2] for name in pair)
            if head in named and embedding not in named:
                raise CheckpointError(
                    f"PEFT's config names {head}, which in this model is tied to the embedding. "
                    f"Name {embedding} to train both, or leave it out."
                )

    def _describe_base(self, configs: dict[str, Any]) -> None:
        """Puts into PEFT's configs what a saved adapter needs to load on the same base, in the same way."""
        embeddings = (self.get_submodule(name.removesuffix(".weight")) for name in self._family.aliases.values())
        changes_tied_pair = any(type(module) is not nn.Embedding for module in embeddings)
        loops = loop_options(self.checkpoint_config)
        for name, config in configs.items():
            if getattr(config, "loops", {}) != loops:
                from loopserve.training.looped_lora import LoopedLoraConfig  # PEFT is optional

                configs[name] = LoopedLoraConfig.copy_of(config, loops)
        for config in configs.values():
            if changes_tied_pair:
                config.ensure_weight_tying = True
            if self._source is not None and (repo := hub_id(self._source.folder)):
                config.base_model_name_or_path, config.revision = repo, self._source.folder.name

    def weights_digest(self) -> str:
        """Tells one base from another: it covers the checkpoint's weights, without adapters."""
        return files.weights_digest(self, self._targets)

    def save_pretrained(
        self, folder: str | os.PathLike[str], *, tokenizer: str | os.PathLike[str] | None = None
    ) -> None:
        """Write a folder that `LLM` loads, with the tokenizer of the checkpoint `tokenizer`, or else the loaded one."""
        path, tokenizer_files = Path(folder).expanduser(), self._tokenizer_files
        if tokenizer is not None:
            tokenizer_files = files.read_tokenizer_files(found := locate(tokenizer, weights=False), base_folder(found))
            if "tokenizer.json" not in tokenizer_files:
                raise CheckpointError(f"{tokenizer} has no tokenizer.json")
        config = dict(self._family.config_to_save(self.checkpoint_config))
        config.pop(MERGED_MARK, None)
        if hasattr(self, "peft_config"):
            if self._source is not None and path.resolve() == self._source.folder.resolve():
                raise CheckpointError(
                    f"{folder} is the adapter's base, so a saved adapter would be added twice. Save to another folder"
                )
            config[MERGED_MARK] = True
        files.write_checkpoint(path, self, config, self._code_files | tokenizer_files, self._targets)


def read_dtype(name: str, dtype: object) -> torch.dtype:
    """A dtype, or its name as in "bfloat16"."""
    for each in DTYPES:
        if dtype in (each, str(each), str(each).removeprefix("torch.")):
            return each
    raise Checker(ConfigError).refuse(name, "one of " + ", ".join(map(str, DTYPES)), dtype)
