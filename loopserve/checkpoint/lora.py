"""A PEFT LoRA adapter, merged into the tensors of its base as they are read."""

import re
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from loopserve.checkpoint.config import check
from loopserve.checkpoint.layout import ADAPTER_CONFIG, adapter_files, file_names, lora_settings
from loopserve.checkpoint.tensors import FLOATS, TensorFiles
from loopserve.errors import CheckpointError
from loopserve.system.jsonfile import read_json

if TYPE_CHECKING:
    from torch import Tensor

_UNMERGEABLE = (
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "lora_bias",
    "target_parameters",
    "use_bdlora",
    "use_qalora",
)
_STARTS_THAT_KEEP_THE_BASE = True, False, None, "gaussian", "eva", "orthogonal"
_PART = re.compile(
    r"(.+)\.(?:lora_(A|B|embedding_A|embedding_B|magnitude_vector)(?:\.weight)?|token_adapter\.trainable_(tokens)_delta)"
)


def check_adapter_config(config: Mapping[str, Any], path: Path | str) -> None:
    """Refuses an adapter that is more than a change of its base's weights. `path` names the config in errors."""
    if config.get("peft_type") != "LORA":
        raise CheckpointError(f"peft_type={config.get('peft_type')!r} in {path} is not supported: only LORA is")
    for name in _UNMERGEABLE:
        if config.get(name):
            raise CheckpointError(f"{name}={config[name]!r} in {path} is not supported: only plain LoRA is merged")
    if (start := config.get("init_lora_weights")) not in _STARTS_THAT_KEEP_THE_BASE:
        raise CheckpointError(
            f"init_lora_weights={start!r} in {path} is not supported, because it also changes the base's weights. "
            "Merge the adapter with PEFT, or have PEFT convert it to plain LoRA."
        )


def with_lora(
    weight: "Tensor", a: "Tensor", b: "Tensor", scale: float, magnitude: "Tensor | None", *, embedding: bool
) -> "Tensor":
    """`weight + scale * b @ a`, and with DoRA's `magnitude`, each output's weights scaled to that length.

    The result has at least float32, so that it is rounded once to the model's dtype. The product is taken in float64,
    which neither autocast nor TF32 touches, so a trainer and a weight update get the same bits.
    """
    weight, a, b = _widened(weight), a.double(), b.double() * scale
    merged = weight + (a.T @ b.T if embedding else b @ a).to(weight)
    if magnitude is None:
        return merged
    # As in PEFT, the norm gets no gradient.
    norm: Tensor = merged.detach().double().norm(dim=0 if embedding else 1, keepdim=True)
    return merged * (magnitude.view_as(norm) / norm).to(merged)


def with_rows(weight: "Tensor", indices: Sequence[int], rows: "Tensor") -> "Tensor":
    merged = _widened(weight).clone()
    merged[list(indices)] = rows.to(merged)
    return merged


def _widened(weight: "Tensor") -> "Tensor":
    return weight if weight.element_size() >= 4 else weight.float()


class MergedFiles(TensorFiles):
    """The base's tensors with the adapter's changes. The adapter is held in memory while they are read."""

    def __init__(
        self,
        base: TensorFiles,
        folder: Path,
        tied: Mapping[str, str],
        is_inside: Callable[[str], bool],
        weight_names: Callable[[str], Sequence[str]],
    ) -> None:
        """`tied` maps the head's name to the embedding's, if the base shares one tensor between them.

        `is_inside` is false for the weights of a module beside the model. `weight_names` is the family's.
        """
        self._adapter = TensorFiles(folder, adapter_files(file_names(folder)))
        self._base, self._config = base, lora_settings(read_json(folder / ADAPTER_CONFIG))
        check_adapter_config(self._config, folder / ADAPTER_CONFIG)
        # A TrainableModel runs on merged weights. PEFT notes the class of the model that an adapter was saved from.
        self._trained_merged = "loopserve.training." in str(self._config.get("auto_mapping"))
        self._label = f"the adapter {folder}"
        self.shapes, self.dtypes = dict(base.shapes), dict(base.dtypes)
        # For each weight that changes, the names of the adapter's tensors, by their part in the change.
        self._changes: dict[str, dict[str, str]] = {}
        self._modules: dict[str, str] = {}  # for each weight, the module's name in the adapter's config
        never_run = set()
        for stored in self._adapter.shapes:
            if ".original_module." in stored:  # what a module was before the adapter's copy replaced it
                continue
            name = re.sub(r"\.(base_layer|modules_to_save)\.", ".", stored.removeprefix("base_model.model."))
            match = _PART.fullmatch(name)
            weight, part = (f"{match[1]}.weight", match[2] or match[3]) if match else (name, "whole")
            weight = given = weight.replace(".token_adapter.", ".")
            if not (names := [given] if given in self.shapes else weight_names(given)):
                never_run.add(given)
            elif len(names) == 1:
                (weight,) = names
            self._modules[weight] = given.removesuffix(".weight")
            self._changes.setdefault(weight, {})[part] = stored
        self.beside = [
            name
            for name, parts in self._changes.items()
            if name in never_run or ("whole" in parts and not is_inside(name))
        ]
        """The weights that are left out, such as a value head's or a vision tower's."""
        if len(self.beside) == len(self._changes):  # then the adapter is for another model, and is refused
            self.beside = []
        for name in self.beside:
            del self._changes[name]
        self._copies: dict[str, str] = {}
        for head, embedding in tied.items():
            self._untie(head, embedding)
        for weight, parts in self._changes.items():
            self._check(weight, parts)
        self.packed = {name: source for name, source in base.packed.items() if name not in self._changes}

    def read(self, progress: bool = False, only: Container[str] | None = None) -> Iterator[tuple[str, "Tensor"]]:
        adapter = dict(self._adapter.read())
        wanted = self.shapes if only is None else only
        needed = {
            stored for stored in self._base.shapes if stored in wanted or self._copies.get(stored, stored) in wanted
        }
        for stored, tensor in self._base.read(progress, needed):
            for name in (stored, self._copies[stored]) if stored in self._copies else (stored,):
                if name in wanted:
                    parts = {part: adapter[key] for part, key in self._changes.get(name, {}).items()}
                    yield name, self._merge(name, parts.pop("whole", tensor), parts)

    def _untie(self, head: str, embedding: str) -> None:
        """An adapter on the embedding changes the head too only if it was trained with the two tied.

        Trained rows and a saved base layer always count for both.
        """
        stored_once = not {head, embedding} <= self.shapes.keys()  # or else hf_overrides may have untied them
        stays_tied = self._config.get("ensure_weight_tying") or (self._trained_merged and stored_once)
        if stays_tied and embedding in self._changes and head not in self._changes:
            self._changes[head] = self._changes[embedding]
        elif "tokens" in self._changes.get(embedding, ()):
            self._changes[head] = self._changes[embedding] | self._changes.get(head, {})
        for present, absent in ((embedding, head), (head, embedding)):
            if ".base_layer." in (shared := self._changes.get(present, {}).get("whole", "")):
                self._changes.setdefault(absent, {}).setdefault("whole", shared)
            if self._changes.keys() & {head, embedding} and present in self.shapes and absent not in self.shapes:
                self._copies[present] = absent
                self.shapes[absent], self.dtypes[absent] = self.shapes[present], self.dtypes[present]

    def _check(self, weight: str, parts: Mapping[str, str]) -> None:
        if weight not in self.shapes:
            raise CheckpointError(f"{self._label} has the tensor {min(parts.values())}, but its base has no {weight}")
        if self.dtypes[weight] not in FLOATS or any(self._adapter.dtypes[at] not in FLOATS for at in parts.values()):
            raise CheckpointError(f"{self._label} cannot be merged into {weight}: one of them is quantised")
        found = {part: self._adapter.shapes[stored] for part, stored in parts.items()}
        shape = self.shapes[weight] = found.pop("whole", self.shapes[weight])  # the vocabulary may have grown
        if not found:
            return
        if weight.removesuffix("weight") + "logit_scale" in self.shapes and not self._trained_merged:
            raise CheckpointError(
                f"{self._label} cannot be merged into {weight}: PEFT adds its output after logit_scale, and a merged "
                "weight comes before it. Train the head whole, with modules_to_save, or leave it out."
            )
        rank, rows, columns = self._rank(weight), shape[0], shape[-1]
        wanted: dict[str, tuple[int, ...]]
        if "tokens" in found:
            wanted = {"tokens": (len(self._trained_rows(weight)), columns)}
        elif "embedding_A" in found:
            wanted = {"embedding_A": (rank, rows), "embedding_B": (columns, rank)}
        else:
            wanted = {"A": (rank, columns), "B": (rows, rank)}
        if self._config.get("use_dora") and "tokens" not in found:
            wanted["magnitude_vector"] = (rows if "A" in wanted else columns,)
        if found != wanted or len(shape) != 2:
            raise CheckpointError(
                f"{self._label} does not fit {weight} of its base: it has the shapes {found}, and needs {wanted}"
            )
        self._scale(weight)

    def _merge(self, name: str, weight: "Tensor", parts: Mapping[str, "Tensor"]) -> "Tensor":
        if not parts:
            return weight
        if "tokens" in parts:
            return with_rows(weight, self._trained_rows(name), parts["tokens"])
        a, b = (parts["A"], parts["B"]) if "A" in parts else (parts["embedding_A"], parts["embedding_B"])
        return with_lora(weight, a, b, self._scale(name), parts.get("magnitude_vector"), embedding="A" not in parts)

    def _rank(self, weight: str) -> int:
        return check.integer(f"r in {ADAPTER_CONFIG}", self._setting("r", "rank_pattern", weight), 1)

    def _scale(self, weight: str) -> float:
        stated, rank = self._setting("lora_alpha", "alpha_pattern", weight), self._rank(weight)
        alpha = check.number(f"lora_alpha in {ADAPTER_CONFIG}", stated, -1e30, 1e30)
        return float(alpha / (rank**0.5 if self._config.get("use_rslora") else rank))

    def _setting(self, name: str, exceptions: str, weight: str) -> object:
        """The first exception whose pattern matches the end of the module's name, or else the general value."""
        patterns = self._config.get(exceptions) or {}
        module = self._modules.get(weight, weight.removesuffix(".weight"))
        try:
            matches = [value for key, value in patterns.items() if re.match(rf"(.*\.)?({key})$", module)]
        except (AttributeError, re.error):
            raise check.refuse(f"{exceptions} in {ADAPTER_CONFIG}", "an object of patterns", patterns) from None
        return matches[0] if matches else self._config.get(name, 8)

    def _trained_rows(self, weight: str) -> list[int]:
        name, rows = f"trainable_token_indices in {ADAPTER_CONFIG}", self._config.get("trainable_token_indices")
        if isinstance(rows, dict) and rows:  # by module; a tied head has those of the embedding
            matching = [each for module, each in rows.items() if weight.endswith(f"{module}.weight")]
            rows = (matching or list(rows.values()))[0]
        return [check.integer(name, row, 0, self.shapes[weight][0] - 1) for row in check.items(name, rows)]
