"""Opens a checkpoint's weights as transformers would, and corrects its config where the tensors say otherwise."""

import logging
from collections.abc import Callable, Collection, Container, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from loopserve.checkpoint import TensorFiles, locate, read_config
from loopserve.checkpoint.layout import ADAPTER_CONFIG, ADD_GATE, MERGED_MARK
from loopserve.checkpoint.location import base_at_hand, base_folder, has_adapter
from loopserve.checkpoint.lora import MergedFiles
from loopserve.checkpoint.packed_weight import PackedWeight
from loopserve.checkpoint.quantized_files import QuantizedFiles
from loopserve.checkpoint.tensors import PackedSource
from loopserve.config import EngineConfig
from loopserve.errors import CheckpointError
from loopserve.layers.loader import WeightLoader, some
from loopserve.layers.weights import Target, WeightMap, on_meta
from loopserve.models import has_variants, model_from_config, try_families
from loopserve.models.base import Model
from loopserve.models.gate import GATE_WEIGHTS, WithNewGate
from loopserve.models.names import TensorNames, divided
from loopserve.system.jsonfile import read_json

_log = logging.getLogger(__name__)


def outline(config: EngineConfig) -> Model:
    """The model that an engine would build."""
    return model_from_config(outline_config(config))


def outline_config(config: EngineConfig) -> dict[str, Any]:
    """What `outline` builds the model from. The weights are fetched only if they may decide between families."""
    find = partial(locate, config.model, revision=config.revision, download_dir=config.download_dir)
    base = base_folder(folder := find(weights=False), download_dir=config.download_dir)
    stated = read_config(folder, config.overrides, base)
    model_from_config(stated)  # a bad config is refused before any weight is fetched
    if config.load_format == "dummy" or not has_variants(stated["model_type"]):
        return stated
    return open_checkpoint(find(), stated, base)[0]


def warn_of_unused(names: Collection[str]) -> None:
    if names:
        _log.warning("Tensors that are no part of the language model are not loaded: %s", some(names))


def open_checkpoint(
    folder: Path,
    config: Mapping[str, Any],
    base: Path | None = None,
    on_unused: Callable[[Collection[str]], None] = warn_of_unused,
) -> tuple[dict[str, Any], TensorFiles]:
    """The config to build the model from, and a tensor for each of its weights.

    `folder` may hold a LoRA adapter. It is merged into `base`, or else into the checkpoint that it names.
    `on_unused` gets the names of the tensors that are left out, such as a value head's.
    """
    return try_families(
        config, lambda name, family: _open(family, folder, {**config, "model_type": name}, base, on_unused)
    )


def _open(
    family: type[Model],
    folder: Path,
    config: dict[str, Any],
    base: Path | None,
    on_unused: Callable[[Collection[str]], None],
) -> tuple[dict[str, Any], TensorFiles]:
    model, base = family(config), base or base_folder(folder, weights=True)
    names = tensor_names(model)
    renamed = RenamedFiles(QuantizedFiles(TensorFiles(base), config), names)
    on_unused(renamed.unused)
    files: TensorFiles = renamed
    config.pop("quantization_config", None)  # from here on, `files` says how each weight is stored
    model.check_tensors(files.shapes.keys())
    if not model.has_added_gate:
        config.pop(ADD_GATE, None)
    elif not read_json(base / "config.json").get(ADD_GATE) and files.shapes.keys().isdisjoint(GATE_WEIGHTS):
        files = WithNewGate(files, model.shape)
    if _head_differs(files, model):
        _log.warning("config.json sets %s, but the head has its own weights, which are used.", model.tie_option)
        config[model.tie_option] = False
        model = family(config)
    if base != folder or has_adapter(folder):
        if base == folder:
            _refuse_other_base(folder, config)
        before, files = files.shapes, MergedFiles(files, folder, model.aliases, names.is_inside, model.weight_names)
        on_unused(files.beside)
        if merged := renamed.packed.keys() - files.packed.keys():
            _log.warning("The adapter changes packed weights, which are widened to merge it: %s", some(merged))
        if resized := {name for name in before if files.shapes[name] != before[name]}:  # the adapter has more tokens
            rows = files.shapes[min(resized)][:1]
            if files.shapes.get("lm_head.weight", ())[:1] != rows or len(resized) < (1 if model.aliases else 2):
                raise CheckpointError(
                    f"the adapter {folder} changes the size of {some(resized)}. Only the vocabulary may change, "
                    "and the adapter must then hold both the embedding and the head."
                )
            config[model.vocab_option] = rows[0]
        if _head_differs(files, model):
            config[model.tie_option] = False
    elif (folder / ADAPTER_CONFIG).exists():
        if (named := base_at_hand(folder, folder)) is not None and same_weights(named, folder):
            raise CheckpointError(
                f"{folder} has an {ADAPTER_CONFIG} and its base, but no adapter_model.safetensors. "
                f"Add that file, or remove {ADAPTER_CONFIG} to load the base."
            )
        _log.warning("%s has no weights, so the whole model beside it is taken as merged.", folder / ADAPTER_CONFIG)
    model = family(config)
    if model.rope is not None and model.rope.limit is not None:
        _log.warning(
            "LongRoPE changes its factors after %d positions, so texts end there. For longer ones, "
            "set short_factor to the values of long_factor in config.json.",
            model.shape.max_positions,
        )
    WeightLoader(weight_targets(model), model.aliases).check_files(files, whole=True)
    return config, files


def _refuse_other_base(folder: Path, config: Mapping[str, Any]) -> None:
    """The whole model beside an adapter must be its base. A merged one would get the adapter twice."""
    named = base_at_hand(folder, folder)
    if config.get(MERGED_MARK) if named is None else not same_weights(named, folder):
        raise CheckpointError(
            f"{folder} holds an adapter, and a whole model that is not the adapter's base. "
            "Move the adapter_* files to another folder, and load the one that you mean."
        )


def same_weights(first: Path, second: Path) -> bool:
    """Whether two folders are one, or hold the same tensors. False if either cannot be read."""
    if first.resolve() == second.resolve():
        return True
    try:
        files, others = TensorFiles(first), TensorFiles(second)
        return files.shapes == others.shapes and all(
            torch.equal(tensor.float(), dict(others.read(only=[name]))[name].float()) for name, tensor in files.read()
        )
    except CheckpointError:
        return False


def tensor_names(model: Model) -> TensorNames:
    return TensorNames(model, weight_targets(model))


def weight_targets(model: Model) -> dict[str, Target]:
    model.build(weights := WeightMap(on_meta, torch.float32))
    return weights.targets


def _head_differs(files: TensorFiles, model: Model) -> bool:
    """Whether the files hold other values for the head than for the embedding that the model ties it to."""
    stored = (pair for pair in model.aliases.items() if set(pair) <= files.shapes.keys())
    return any(not torch.equal(*dict(files.read(only=pair)).values()) for pair in stored)


def _packed_share(source: PackedSource, index: int, count: int) -> PackedWeight:
    return source.read().with_rows(lambda rows: rows.tensor_split(count)[index])


class RenamedFiles(TensorFiles):
    """The tensors under the model's names.

    Modules beside the model, such as a value head, are left out. An unknown tensor within it stays, to be refused.
    """

    def __init__(self, files: TensorFiles, names: TensorNames, keeps_others: bool = False) -> None:
        self._files, self._names, taken = files, dict[str, list[str]](), set(files.shapes)
        for stored in files.shapes if keeps_others else filter(names.is_inside, files.shapes):
            self._names[stored] = renamed if taken.isdisjoint(renamed := names.in_model(stored)) else [stored]
            taken.update(renamed)
        if not self._names:  # the refusal then shows what the names are
            self._names = {name: [name] for name in files.shapes}
        self.unused = [name for name in files.shapes.keys() - self._names.keys() if not name.endswith("freqs_cis")]
        self.shapes, self.dtypes = {}, {}
        self.packed = {
            name: PackedSource(source.packing, partial(_packed_share, source, index, len(self._names[stored])))
            for stored, source in files.packed.items()
            for index, name in enumerate(self._names.get(stored, ()))
        }
        for stored, renamed in self._names.items():
            for name, share in divided(torch.empty(files.shapes[stored], device="meta"), renamed):
                self.shapes[name], self.dtypes[name] = tuple(share.shape), files.dtypes[stored]

    def read(self, progress: bool = False, only: Container[str] | None = None) -> Iterator[tuple[str, Tensor]]:
        wanted = {name for name in self.shapes if only is None or name in only}
        stored = {stored for stored, renamed in self._names.items() if not wanted.isdisjoint(renamed)}
        for name, tensor in self._files.read(progress, stored):
            yield from (pair for pair in divided(tensor, self._names[name]) if pair[0] in wanted)
