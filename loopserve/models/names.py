"""A model's own name for a tensor that was saved or sent under another."""

from collections.abc import Iterable

_WRAPPERS = "module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"
"""What DDP, `torch.compile`, FSDP and activation checkpointing put into a name, at any level."""


class TensorNames:
    def __init__(self, known: Iterable[str]) -> None:
        own = sorted(known)
        roots = {name.partition(".")[0] for name in own}
        # transformers saves a model without its head with one prefix less, and a wrapped one with one more.
        bare = {inner: name for name in own if "." in (inner := name.partition(".")[2])}
        nested = {f"{root}.{name}": name for root in roots for name in own}
        self._forms = nested | bare | {name: name for name in own}
        self._first_parts = {name.partition(".")[0] for name in self._forms}

    def own(self, name: str) -> str:
        """An unknown name stays as it is."""
        if not isinstance(name, str):
            return name
        return self._forms.get(name) or self._forms.get(_unwrapped(name), name)

    def is_inside(self, name: str) -> bool:
        """False for a tensor of a module beside the model, such as a value head."""
        return _unwrapped(name).partition(".")[0] in self._first_parts


def _unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)
