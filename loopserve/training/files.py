"""Reading a checkpoint into a module, and writing one from it."""

import json
import logging
import re
from collections.abc import Collection, Mapping, Set
from itertools import chain
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from loopserve.checkpoint import TensorFiles, tokenizer_folder
from loopserve.checkpoint.adapters import merged_weights
from loopserve.checkpoint.layout import GENERATION_CONFIG, TOKENIZER_FILES
from loopserve.checkpoint.location import has_adapter, hub_id
from loopserve.errors import CheckpointError
from loopserve.layers.loader import WeightLoader, some
from loopserve.layers.weights import Target
from loopserve.system.jsonfile import read_json, read_text
from loopserve.text.tokenizer_files import read_tokenizer
from loopserve.training.saving import staged

_NAMED_CLASS = re.compile(r'"([\w-]+)\.\w+"')  # "module.Class" in an auto_map; another repository's has a slash
_RELATIVE_IMPORT = re.compile(r"^\s*(?:from\s+\.\s+import\s+([\w ,]+)|from\s+\.(\w+)\s+import)", re.MULTILINE)

_log = logging.getLogger(__name__)


def read_tokenizer_files(folder: Path, base: Path) -> dict[str, bytes]:
    """The tokenizer, chat templates and stop tokens, by file name. Their folder may be gone by the time of a save."""
    source = tokenizer_folder(folder, base)
    paths = {name: source / name for name in TOKENIZER_FILES} | {GENERATION_CONFIG: base / GENERATION_CONFIG}
    found = {name: path.read_bytes() for name, path in paths.items() if path.is_file()}
    if not found.keys() & {"tokenizer.json", "vocab.json"} and (converted := read_tokenizer(source)):
        found["tokenizer.json"] = converted[0].to_str().encode()  # from a SentencePiece model
    return found | read_code_files(source, read_json(source / "tokenizer_config.json", optional=True))


def read_code_files(folder: Path, config: Mapping[str, Any]) -> dict[str, bytes]:
    """The Python files that the config's `auto_map` names, and those that they import. They are copied, never run."""
    found: dict[str, bytes] = {}
    modules = _NAMED_CLASS.findall(json.dumps(config.get("auto_map")))
    for module in modules:  # grows with each file's imports
        name = f"{module}.py"
        try:
            if not (folder / name).exists() and (repo := hub_id(folder)):
                from loopserve.checkpoint import hub  # slow to import

                hub.fetch_file(repo, folder, name)
            text = read_text(folder / name)
        except CheckpointError as error:
            _log.warning("A saved copy will lack %s, which transformers needs for its auto_map: %s", name, error)
            continue
        found[name] = text.encode()
        imported = re.findall(r"\w+", " ".join(map(" ".join, _RELATIVE_IMPORT.findall(text))))
        modules += sorted(set(imported).difference(modules))
    return found


def allocate(module: nn.Module, device: torch.device) -> set[str]:
    """Moves it to `device`. Returns the names of the tensors that were on the meta device, and so have no values."""
    before = dict(chain(module.named_parameters(), module.named_buffers()))
    values = {name: tensor.detach().clone() for name, tensor in before.items() if not tensor.is_meta}
    module.to_empty(device=device)
    for name, value in values.items():
        _tensor(module, name).copy_(value)
    return before.keys() - values.keys()


def read_own_weights(folder: Path, module: nn.Module, stored: Collection[str], empty: Set[str]) -> set[str]:
    """Reads those of the `stored` tensors that a subclass has, such as a value head's, and returns their names.

    `empty` names the subclass's tensors that have no values, because it has made them from the model's weights.
    """
    shapes = {name: tuple(weight.shape) for name, weight in module.named_parameters() if name in stored}
    found: set[str] = set()
    if shapes and not has_adapter(folder):  # an adapter may have changed them, and PEFT restores those
        files = TensorFiles(folder)
        found = {name for name, shape in shapes.items() if files.shapes[name] == shape}
        for name, tensor in files.read(only=found):
            _tensor(module, name).copy_(tensor)
    if unset := empty - found:
        _log.warning("The model's weights are read after __init__, so these start as zeros: %s", some(unset))
        for name in unset:
            _tensor(module, name).zero_()
    return found


def _tensor(module: nn.Module, name: str) -> Tensor:
    tensor: Tensor = attrgetter(name)(module)
    return tensor.detach()


def read_weights(files: TensorFiles, module: nn.Module, aliases: Mapping[str, str]) -> None:
    targets = {name: Target(tuple(weight.shape), weight.detach()) for name, weight in module.named_parameters()}
    weights = WeightLoader(targets, aliases)
    written: set[str] = set()
    for name, tensor in files.read(progress=True):
        weights.write(name, tensor, written)


def write_checkpoint(
    folder: Path,
    module: nn.Module,
    config: Mapping[str, Any],
    others: Mapping[str, bytes],
    targets: Mapping[str, Target],
) -> None:
    """`others` are further files, by name. `targets` are the weights that the folder must have."""
    with torch.no_grad():
        tensors = {name: weight.detach().cpu().contiguous() for name, weight in merged_weights(module)}
    for name, target in targets.items():
        if name not in tensors or tensors[name].shape != target.shape:
            raise CheckpointError(f"the model cannot be saved: its config needs {name} of shape {list(target.shape)}")
    dtype = str(next(iter(tensors.values())).dtype).removeprefix("torch.")
    settings = {**config, "dtype": dtype, "torch_dtype": dtype}
    settings.pop("transformers_weights", None)  # it names the file that the weights were loaded from
    with staged(folder) as staging:
        save_file(tensors, staging / "model.safetensors", metadata={"format": "pt"})
        for name, data in {**others, "config.json": (json.dumps(settings, indent=2) + "\n").encode()}.items():
            (staging / name).parent.mkdir(exist_ok=True)
            (staging / name).write_bytes(data)
