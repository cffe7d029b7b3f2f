"""Maps the name under which a tensor was saved or sent to the model's name for it."""

from collections.abc import Iterable, Sequence

from torch import Tensor

from loopserve.models.base import Model

_WRAPPERS = "module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"
"""What DDP, `torch.compile`, FSDP and activation checkpointing put into a name, at any level."""


class TensorNames:
    def __init__(self, model: Model, weights: Iterable[str]) -> None:
        known = sorted({*weights, *model.aliases})
        roots = {name.partition(".")[0] for name in known}
        # transformers saves a model without its head with one prefix less, and a wrapped one with one more.
        bare = {inner: name for name in known if "." in (inner := name.partition(".")[2]) or name.startswith("model.")}
        nested = {f"{root}.{name}": name for root in roots for name in known}
        self._model, self._forms = model, nested | bare | {name: name for name in known}
        self._first_parts = {name.partition(".")[0] for name in self._forms}

    def in_model(self, name: str) -> list[str]:
        """The model's names for a tensor. Several names divide its rows equally. An unknown name is kept."""
        if not isinstance(name, str):
            return [name]
        found = [self._forms.get(each, "") for each in self._converted(name)]
        return found if all(found) else [name]

    def is_inside(self, name: str) -> bool:
        """False for a tensor of a module beside the model, such as a value head."""
        return any(first.partition(".")[0] in self._first_parts for first in self._converted(name)[:1])

    def _converted(self, name: str) -> Sequence[str]:
        if name in self._forms:
            return [name]
        return self._model.weight_names(without_wrappers(name))


def without_wrappers(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def divided(tensor: Tensor, names: Sequence[str]) -> Iterable[tuple[str, Tensor]]:
    """Each name with its share of the rows. A tensor of the wrong shape gives shares of the wrong shape."""
    return zip(names, tensor.tensor_split(len(names)) if tensor.ndim and len(names) > 1 else [tensor], strict=False)
