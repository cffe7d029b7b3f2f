"""Opens what `update_weights` is given, and refuses weights that belong to another model or another base."""

import filecmp
import os
from collections.abc import Container, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from loopserve.checkpoint import TensorFiles, eos_token_ids, locate
from loopserve.checkpoint.adapters import merged_weights
from loopserve.checkpoint.config import stated_config
from loopserve.checkpoint.layout import ADAPTER_CONFIG, adapter_loops, file_names, is_adapter, named_base
from loopserve.checkpoint.location import base_at_hand, has_adapter, hub_id
from loopserve.checkpoint.overrides import with_overrides
from loopserve.checkpoint.quantized_files import QuantizedFiles
from loopserve.config import EngineConfig
from loopserve.engine.protocol import NamedTensors
from loopserve.errors import CheckpointError
from loopserve.models import model_from_config
from loopserve.models.comparison import config_difference
from loopserve.models.loading import RenamedFiles, open_checkpoint, same_weights, tensor_names
from loopserve.models.looped_range import loop_options
from loopserve.models.names import without_wrappers
from loopserve.settings.checks import Checker
from loopserve.system.jsonfile import read_json
from loopserve.text.tokenizer import Tokenizer
from loopserve.text.tokenizer_files import read_tokenizer

_ONLY_WEIGHTS = "An update changes only weights, so start a new engine for this model."


class Loaded(NamedTuple):
    """The checkpoint that an engine started from. For an adapter, that is its base."""

    folder: Path
    config: Mapping[str, Any]
    tokenizer_folder: Path
    """The adapter's folder, if that has a tokenizer."""
    eos: frozenset[int]
    """The ids that end a text, apart from those that the tokenizer adds."""


class ModuleWeights:
    """A module's weights. Adapters are merged anew on each pass, so that no second copy of the model is held."""

    def __init__(self, module: nn.Module, aliases: Mapping[str, str]) -> None:
        self._module, self._aliases = module, aliases

    @torch.no_grad()
    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        """A tied pair comes under both names, since the engine may store the two apart."""
        tied, found = (*self._aliases, *self._aliases.values()), {}
        for name, weight in merged_weights(self._module):
            if (bare := without_wrappers(name)) in tied:
                found[bare] = weight
            yield name, weight
        for present, absent in _absent_partners(self._aliases, found).items():
            yield absent, found[present]


class _BothOfAPair(TensorFiles):
    """Gives a tied pair under both names, since the engine may store the two apart."""

    def __init__(self, files: TensorFiles, aliases: Mapping[str, str]) -> None:
        self._files, self._copies = files, _absent_partners(aliases, files.shapes)
        self.shapes = files.shapes | {absent: files.shapes[present] for present, absent in self._copies.items()}
        self.dtypes = files.dtypes | {absent: files.dtypes[present] for present, absent in self._copies.items()}
        self.packed = files.packed

    def read(self, progress: bool = False, only: Container[str] | None = None) -> Iterator[tuple[str, Tensor]]:
        needed = None if only is None else {*self._copies, *(name for name in self.shapes if name in only)}
        for stored, tensor in self._files.read(progress, needed):
            names = (stored, self._copies[stored]) if stored in self._copies else (stored,)
            yield from ((name, tensor) for name in names if only is None or name in only)


def _absent_partners(aliases: Mapping[str, str], names: Container[str]) -> dict[str, str]:
    """For each tied pair of which `names` has one, maps that one to the other."""
    pairs = [*aliases.items(), *((embedding, head) for head, embedding in aliases.items())]
    return {present: absent for present, absent in pairs if present in names and absent not in names}


def open_weights(source: NamedTensors, options: EngineConfig, loaded: Loaded) -> TensorFiles | Iterable[Any]:
    """The files of a folder, or else the entries that the caller gave."""
    if isinstance(source, nn.Module):
        if (stated := module_config(source)) is None:
            return ModuleWeights(source, {})
        loops = loop_options(stated)
        if not loops and any("checkpoint_config" in vars(each) for each in source.modules()):
            loops = dict.fromkeys(loop_options(loaded.config))  # a TrainableModel must score as the engine generates
        config = _checked(stated, loops, "the module", options, loaded)
        return ModuleWeights(source, model_from_config(config).aliases)
    if isinstance(source, str | os.PathLike):
        if not Path(source).is_dir():
            raise CheckpointError(f"{source} is not a folder")
        return _open_folder(Path(source), options, loaded)
    if not isinstance(source, Iterable):
        wanted = "a module, (name, tensor) pairs, a mapping or a folder"
        raise Checker(CheckpointError).refuse("the weights", wanted, source)
    return source.items() if isinstance(source, Mapping) else source


def _open_folder(folder: Path, options: EngineConfig, loaded: Loaded) -> TensorFiles:
    base, adapted = folder, has_adapter(folder)
    if is_adapter(file_names(folder)) or (adapted and hub_id(folder)):
        base, adapted = _checked_base(folder, options, loaded), True
    stated = stated_config(base, optional=not adapted)
    if "model_type" not in stated:  # only tensors, which are judged by their names and shapes
        return QuantizedFiles(TensorFiles(folder), stated)
    if loops := adapter_loops(folder):
        config = _checked(stated, loops, f"the adapter {folder}", options, loaded)
    else:  # the engine's options may have replaced the loops of the checkpoint that it started from
        loops = {} if base.resolve() == loaded.folder.resolve() else loop_options(stated)
        config = _checked(stated, loops, f"config.json in {base}", options, loaded)
    _check_eos(base, config, loaded)
    _check_vocabulary(folder, loaded)
    model = model_from_config(config)
    if adapted:
        return _BothOfAPair(open_checkpoint(folder, config, base)[1], model.aliases)
    files = RenamedFiles(QuantizedFiles(TensorFiles(folder), stated), tensor_names(model), keeps_others=True)
    return _BothOfAPair(files, model.aliases)


def module_config(module: nn.Module) -> Mapping[str, Any] | None:
    """The config of the outermost loopserve or transformers model within any wrappers."""
    for each in module.modules():
        if isinstance(config := vars(each).get("checkpoint_config"), Mapping):
            return config
        config = vars(each).get("config")
        if getattr(config, "model_type", None) and (to_dict := getattr(config, "to_dict", None)):
            return dict(to_dict())
    return None


def _checked(
    stated: Mapping[str, Any], loops: Mapping[str, Any], label: str, options: EngineConfig, loaded: Loaded
) -> dict[str, Any]:
    """The config that the engine's options would make of `stated`. It must describe the model that is running.

    `loops` is the looped range that the weights were trained on. Weights without one get the engine's.
    """
    config = {**with_overrides(stated, options.overrides), **(loops or loop_options(loaded.config))}
    if loaded.config["model_type"].startswith(f"{config['model_type']}."):  # a plug-in's variant of that family
        config["model_type"] = loaded.config["model_type"]
    running = model_from_config(loaded.config)
    vocabulary = {running.vocab_option: running.shape.vocab_size}  # an adapter may grow it, so the tensors decide
    if difference := config_difference(config | vocabulary, {**loaded.config, **vocabulary}):
        raise CheckpointError(
            f"{label} describes another model than the engine's: it has {difference}. " + _ONLY_WEIGHTS
        )
    return config


def _check_eos(folder: Path, config: Mapping[str, Any], loaded: Loaded) -> None:
    """The tokenizer's EOS and the end of a turn count too, since trainers copy them into the configs."""
    unknown = eos_token_ids(folder, config) - loaded.eos
    if unknown and (tokenizer := Tokenizer.load(loaded.tokenizer_folder)):
        unknown -= tokenizer.eos_token_ids | tokenizer.end_of_turn_ids
    if unknown:
        raise CheckpointError(
            f"{folder} has the eos_token_id {min(unknown)}, at which the engine does not stop. {_ONLY_WEIGHTS}"
        )


def _check_vocabulary(folder: Path, loaded: Loaded) -> None:
    """The engine keeps its tokenizer, so the ids must mean the same.

    A trainer may have added a token to pad with, and transformers adds one for unknown text where its class names one.
    """
    paths = folder / "tokenizer.json", loaded.tokenizer_folder / "tokenizer.json"
    if not all(path.is_file() for path in paths) or filecmp.cmp(*paths, shallow=False):
        return
    new, old = (read_tokenizer(path.parent) for path in paths)
    assert new is not None and old is not None
    differing = {text for text, _ in new[0].get_vocab().items() ^ old[0].get_vocab().items()}
    if differing := differing - {each[2].get(name) for each in (new, old) for name in ("pad_token", "unk_token")}:
        raise CheckpointError(
            f"the tokenizer in {folder} differs from the engine's in the token {min(differing)!r}. {_ONLY_WEIGHTS}"
        )


def _checked_base(adapter: Path, options: EngineConfig, loaded: Loaded) -> Path:
    """The folder to merge an adapter into: the engine's checkpoint, since its weights may hold an adapter already.

    The base that the adapter names is only compared with it, and never downloaded or served.
    """
    base = loaded.folder
    if not base.is_dir() and (repo := hub_id(base)):  # replicas on other machines have loaded it
        base = locate(repo, revision=base.name, download_dir=options.download_dir)
    if (name := named_base(adapter)[0]) is None:
        return base
    if (named := base_at_hand(adapter, base)) is None:
        raise CheckpointError(
            f"the adapter {adapter} was trained on {name}, which is not on this machine. If that is the engine's "
            f"checkpoint, set base_model_name_or_path in its {ADAPTER_CONFIG} to {loaded.folder}."
        )
    if not same_weights(named, base) or config_difference(*(read_json(each / "config.json") for each in (named, base))):
        raise CheckpointError(
            f"the adapter {adapter} was trained on {name}, and the engine was loaded from {loaded.folder}, which "
            "differs. Pass the PEFT model itself or a merged checkpoint, or start a new engine from the adapter."
        )
    return base
