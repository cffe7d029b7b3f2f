"""Tells whether a model's weights have changed, apart from any adapter on them."""

import copy
import hashlib
import re
from collections.abc import Container

import torch
from torch import Tensor, nn

_PEFT_PART = re.compile(r"\.(base_layer|original_module|token_adapter)\b")  # under which PEFT keeps the base's weights
_ADAPTERS_OWN = re.compile(r"\.(lora_\w+|modules_to_save|trainable_tokens_\w+)\.")
_ROWS_AT_ONCE = 1024


def weights_digest(module: nn.Module, names: Container[str]) -> str:
    """One digest of the weights that have these names in the checkpoint."""
    digest = hashlib.sha256()
    for path in _paths(module, names).values():
        digest.update(_bit_sums(module.get_parameter(path)))
    return digest.hexdigest()


def unfreeze(module: nn.Module, names: Container[str]) -> None:
    """Trains the weights that have these names in the checkpoint, unless an adapter has its own copy."""
    for path in _paths(module, names).values():
        module.get_parameter(path).requires_grad_(".original_module." not in path)


class BaseChanges:
    """Follows the base's weights from the moment when an adapter is put on them."""

    def __init__(self, module: nn.Module, names: Container[str]) -> None:
        self._sums = {name: _bit_sums(module.get_parameter(path)) for name, path in _paths(module, names).items()}
        self._unfrozen: set[str] = set()

    def note_unfrozen(self, module: nn.Module) -> None:
        """A weight that has been unfrozen counts as changed, since small steps may not show in its sums."""
        self._unfrozen |= {_PEFT_PART.sub("", path) for path, each in module.named_parameters() if each.requires_grad}

    def weights(self, module: nn.Module) -> dict[str, Tensor]:
        """The changed weights, and those that the base does not have, by their paths in `module`."""
        changed = {}
        for name, path in _paths(module).items():
            if ".original_module." in path:  # the adapter's own copy is used in its place
                continue
            weight = _unmerged(module, path)
            if name in self._unfrozen or name not in self._sums or _bit_sums(weight) != self._sums[name]:
                changed[path] = weight.detach()
        return changed


def _paths(module: nn.Module, names: Container[str] | None = None) -> dict[str, str]:
    """From a weight's name in the checkpoint to its path in `module`, in the order of the names.

    Without `names`, it has all weights but the adapters' own.
    """
    paths = {_PEFT_PART.sub("", path): path for path, _ in module.named_parameters() if not _ADAPTERS_OWN.search(path)}
    return {name: paths[name] for name in sorted(paths) if names is None or name in names}


def _unmerged(module: nn.Module, path: str) -> Tensor:
    """The weight without any adapter that `merge_adapter` has added to it."""
    owner, is_adapted, leaf = path.rpartition(".base_layer.")
    if is_adapted and (layer := module.get_submodule(owner)).merged:
        (unmerged := copy.deepcopy(layer)).unmerge()  # type: ignore[operator]
        return unmerged.get_parameter(f"base_layer.{leaf}")
    return module.get_parameter(path)


@torch.no_grad()
def _bit_sums(weight: Tensor) -> bytes:
    """Sums the bits of each row and column in bfloat16, on the weight's device.

    So it is quick, and the same for a float32 model and its bfloat16 copy.
    """
    blocks = (block.bfloat16().view(torch.int16).int() for block in torch.atleast_2d(weight).split(_ROWS_AT_ONCE))
    sums = [bits.sum(axis, dtype=torch.int32).flatten() for bits in blocks for axis in (0, -1)]
    return torch.cat(sums).cpu().numpy().tobytes()
