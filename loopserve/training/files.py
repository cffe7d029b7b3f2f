"""Reading a checkpoint into a module, and writing one from it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import nn

from loopserve.checkpoint import TensorFiles, base_folder, tokenizer_folder
from loopserve.checkpoint.adapters import merged_weights
from loopserve.jsonfile import read_text
from loopserve.layers.loader import WeightLoader
from loopserve.layers.weights import Target
from loopserve.text.tokenizer_files import read_tokenizer

_TEXT_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)


def read_text_files(folder: Path) -> dict[str, str]:
    """The tokenizer, chat template and stop tokens, by file name. Their folder may be gone by the time of a save."""
    text = tokenizer_folder(folder)
    names = _TEXT_FILES if (text / "tokenizer.json").exists() else (*_TEXT_FILES, "vocab.json", "merges.txt")
    paths = [text / name for name in names] + [base_folder(folder) / "generation_config.json"]
    texts = {path.name: read_text(path) for path in paths if path.exists()}
    if not texts.keys() & {"tokenizer.json", "vocab.json"} and (converted := read_tokenizer(text)):
        texts["tokenizer.json"] = converted[0].to_str()  # from a SentencePiece model
    return texts


def read_weights(files: TensorFiles, module: nn.Module, aliases: Mapping[str, str]) -> None:
    targets = {name: Target(tuple(weight.shape), weight.detach()) for name, weight in module.named_parameters()}
    weights = WeightLoader(targets, aliases)
    written: set[str] = set()
    for name, tensor in files.read(progress=True):
        weights.write(name, tensor, written)


def write_checkpoint(folder: Path, module: nn.Module, config: Mapping[str, Any], texts: Mapping[str, str]) -> None:
    tensors = {name: weight.detach().cpu().contiguous() for name, weight in merged_weights(module)}
    dtype = str(next(iter(tensors.values())).dtype).removeprefix("torch.")
    settings = json.dumps({**config, "dtype": dtype, "torch_dtype": dtype}, indent=2) + "\n"
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    for name, text in {**texts, "config.json": settings}.items():
        (folder / name).write_text(text, encoding="utf-8", newline="")
