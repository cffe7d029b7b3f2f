"""Which of a checkpoint's files hold its weights. Folders and Hub repositories follow the same rule."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

from loopserve.errors import CheckpointError
from loopserve.system.jsonfile import read_json

INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
MERGED_MARK = "merged_adapter"
"""An entry of config.json, which says that the weights were saved with an adapter merged in."""
LOOPED_LORA = "LOOPED_LORA"
"""The `peft_type` of an adapter with a looped range or an added gate. Its LoRA settings are in the entry `lora`."""
LOOP_OPTIONS = "loop_layers", "num_loops", "loop_step"
ADD_GATE = "add_gate"
OLDER_VOCABULARY = "vocab.json", "merges.txt", "tokenizer.model"
"""These are read only where there is no tokenizer.json."""
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
)
GENERATION_CONFIG = "generation_config.json"
MODELOPT_CONFIG = "hf_quant_config.json"
_ADAPTER_PREFIX = "adapter_model."
_SINGLE = "model.safetensors"
_PICKLES = (".bin", ".pt", ".pth", ".ckpt")
_ONE_OF_SEVERAL = re.compile(r"-of-(?!0*1\.)\d+\.safetensors$")


def file_names(folder: Path) -> list[str]:
    try:
        return [path.name for path in folder.iterdir()]
    except OSError as error:
        raise CheckpointError(f"the folder {folder} cannot be read: {error.strerror}") from error


def is_adapter(names: Collection[str]) -> bool:
    """Whether these top-level files are a PEFT adapter's, with no whole model beside it."""
    return ADAPTER_CONFIG in names and not whole_model_files(names)


def whole_model_files(names: Collection[str]) -> list[str]:
    """The top-level files that hold or list weights other than an adapter's."""
    return [name for name in names if name.endswith((".safetensors", INDEX)) and not name.startswith(_ADAPTER_PREFIX)]


def adapter_files(names: Collection[str]) -> list[str]:
    """The top-level files that make up a PEFT adapter. Empty unless it has both its config and weights."""
    weights = [name for name in names if name.startswith(_ADAPTER_PREFIX) and name.endswith((".safetensors", ".bin"))]
    return [ADAPTER_CONFIG, *weights] if weights and ADAPTER_CONFIG in names else []


def named_base(adapter: Path) -> tuple[str | None, str | None]:
    """The folder or Hub id that an adapter gives as its base, and the revision."""
    config = read_json(adapter / ADAPTER_CONFIG)
    name = config.get("base_model_name_or_path")
    return name if isinstance(name, str) and name else None, config.get("revision")


def adapter_loops(folder: Path) -> dict[str, Any]:
    """The looped range and added gate that this folder's adapter was trained with. Empty for a plain one, or none."""
    config = read_json(folder / ADAPTER_CONFIG, optional=True)
    if config.get("peft_type") != LOOPED_LORA:
        return {}
    options = {name: config[name] for name in (*LOOP_OPTIONS, ADD_GATE) if config.get(name) is not None}
    is_whole = options.keys() == {ADD_GATE} or options.keys() >= set(LOOP_OPTIONS)
    if not is_whole or not isinstance(config.get("lora"), dict):
        raise CheckpointError(f"{folder / ADAPTER_CONFIG} is damaged: it needs {', '.join(LOOP_OPTIONS)} and lora")
    return options


def lora_settings(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """An adapter's config as PEFT lays it out, whether or not the adapter has loops."""
    return (
        {**config["lora"], "auto_mapping": config.get("auto_mapping")}
        if config.get("peft_type") == LOOPED_LORA
        else config
    )


def weight_files(folder: Path, names: Collection[str], label: str) -> dict[str, list[str] | None]:
    """Maps each weight file's name to the tensors to take from it, or to None for all.

    `names` lists the top-level files of the checkpoint that errors call `label`.
    Only the JSON files must be in `folder`.
    """
    if not is_adapter(names):
        if stated := stated_weights(folder, names):
            return {stated: None} if _is_shard_name(stated) else {**_read_index(folder / stated)}
        names = set(names).difference(adapter_files(names))
    if _SINGLE in names:  # as in transformers, which can leave an index behind when it saves over a sharded model
        return {_SINGLE: None}
    if INDEX in names:
        return {**_read_index(folder / INDEX)}
    found = sorted(name for name in names if name.endswith(".safetensors") and not name.startswith("."))
    if len(found) == 1 and not _ONE_OF_SEVERAL.search(found[0]):
        return {found[0]: None}
    if found:
        raise CheckpointError(f"{label} has shards, such as {found[0]}, but no {INDEX} that lists them")
    if pickles := sorted(name for name in names if name.endswith(_PICKLES)):
        raise CheckpointError(
            f"{label} has no safetensors file, and {pickles[0]} is not loaded because a pickle can run code. "
            "Convert the weights to safetensors."
        )
    raise CheckpointError(f"{label} has no weights: it needs {_SINGLE}, or {INDEX} and its shards")


def stated_weights(folder: Path, names: Collection[str]) -> str | None:
    """The file or index that config.json names in place of the usual ones."""
    stated = read_json(folder / "config.json", optional=True).get("transformers_weights")
    if stated is None:
        return None
    if not (isinstance(stated, str) and stated in names and _is_shard_name(stated.removesuffix(".index.json"))):
        raise CheckpointError(f"transformers_weights={stated!r} in config.json is not a safetensors file in its folder")
    return stated


def _read_index(path: Path) -> dict[str, list[str]]:
    weight_map = read_json(path).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise CheckpointError(f"{path} has no weight_map of tensor names to files")
    shards: dict[str, list[str]] = {}
    for tensor, name in weight_map.items():
        if not _is_shard_name(name):
            raise CheckpointError(f"{path} puts {tensor} in {name!r}, which is not a safetensors file in its folder")
        shards.setdefault(name, []).append(tensor)
    return dict(sorted(shards.items()))


def _is_shard_name(name: object) -> bool:
    """Checks the name and not the resolved path, since files in the Hub's cache are links that leave their folder."""
    if not isinstance(name, str) or not name.isprintable():
        return False
    return name.endswith(".safetensors") and PureWindowsPath(name).name == name  # splits at both kinds of slash
