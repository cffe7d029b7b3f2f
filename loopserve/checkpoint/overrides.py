"""Applies `hf_overrides` to a config, and refuses the entries that nothing reads."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from difflib import get_close_matches
from typing import Any, TypeAlias

from loopserve.checkpoint.layout import ADD_GATE, LOOP_OPTIONS
from loopserve.errors import CheckpointError, ConfigError
from loopserve.settings.checks import Checker

KeyPath: TypeAlias = tuple[object, ...]
"""The keys that lead to an entry, from the top of the config."""

_DTYPE_KEYS = "dtype", "torch_dtype"
_ROPE_KEYS = "rope_scaling", "rope_parameters"
_READ_BY_THE_ENGINE = "model_type", "eos_token_id", "quantization_config", ADD_GATE, *_DTYPE_KEYS
_WITHOUT_EFFECT_ON_RESULTS = "use_cache", "attn_implementation", "_attn_implementation", "pretraining_tp"
_SWITCHED_OFF = ("sliding_window", None), ("attention_dropout", 0)  # as they are in a model that does not read them


class Config(dict[str, Any]):
    """The contents of config.json, with the overrides applied."""

    overridden: Sequence[KeyPath] = ()
    """The entries whose value is not the file's."""


def with_overrides(stated: Mapping[str, Any], overrides: Mapping[str, Any] | None) -> Config:
    """Each override replaces a whole top-level entry. RoPE's base and the dtype can be set under either spelling."""
    if overrides is not None and not isinstance(overrides, Mapping):
        raise Checker(ConfigError).refuse("hf_overrides", "a mapping of config names to values", overrides)
    config, overrides = Config(stated), overrides or {}
    if overrides.keys() & {"rope_theta", *_ROPE_KEYS}:
        _move_rope_theta_up(config, overrides)
    for name in overrides.keys() & _DTYPE_KEYS:
        config.update(dict.fromkeys(config.keys() & _DTYPE_KEYS, overrides[name]))
    config.update(overrides)
    config.overridden = list(_changed_paths(stated, overrides, ()))
    return config


def _move_rope_theta_up(config: Config, overrides: Mapping[str, Any]) -> None:
    """A `rope_theta` inside `rope_parameters` would hide an override of it, or be lost when that is replaced."""
    name = next((name for name in _ROPE_KEYS if config.get(name)), None)
    if name is None or not isinstance(rope := config[name], Mapping):
        return
    if "rope_theta" in rope:
        config[name] = dict(rope)
        config["rope_theta"] = config[name].pop("rope_theta")
    elif layer_types := [kind for kind, entry in rope.items() if isinstance(entry, Mapping) and "rope_theta" in entry]:
        for key in overrides.keys() & _ROPE_KEYS:
            new = overrides[key]
            if isinstance(new, Mapping) and not all(_has_theta(new.get(kind, new)) for kind in layer_types):
                raise CheckpointError(
                    f"{key} in hf_overrides replaces all of {name} in config.json, "
                    f"so it needs a rope_theta for each of {', '.join(layer_types)}"
                )


def _has_theta(rope: object) -> bool:
    return isinstance(rope, Mapping) and "rope_theta" in rope


def _changed_paths(stated: object, overrides: Mapping[Any, Any], prefix: KeyPath) -> Iterator[KeyPath]:
    before = stated if isinstance(stated, Mapping) else {}
    for key, value in overrides.items():
        if key not in before or before[key] != value:
            yield *prefix, key
            if isinstance(value, Mapping):
                yield from _changed_paths(before.get(key), value, (*prefix, key))


class _Recorder(Mapping[str, Any]):
    """A view of a config that notes each entry that is looked up, present or not."""

    def __init__(self, entries: Mapping[str, Any], paths: set[KeyPath], prefix: KeyPath = ()) -> None:
        self._entries, self._paths, self._prefix = entries, paths, prefix

    def __getitem__(self, key: str) -> Any:
        self._paths.add(path := (*self._prefix, key))
        value = self._entries[key]
        return _Recorder(value, self._paths, path) if isinstance(value, Mapping) else value

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return repr(self._entries)


def refuse_unread_overrides(config: Mapping[str, Any], read: Callable[[Mapping[str, Any]], object]) -> None:
    """`read` is a family's constructor. The overrides that it does not look up would have no effect."""
    if not isinstance(config, Config) or not config.overridden:
        return
    paths: set[KeyPath] = set()
    read(_Recorder(config, paths))
    for path in config.overridden:
        is_harmless = path[0] in _WITHOUT_EFFECT_ON_RESULTS or (path[0], config.get(str(path[0]))) in _SWITCHED_OFF
        if path not in paths and path[0] not in _READ_BY_THE_ENGINE and not is_harmless:
            if path[0] in LOOP_OPTIONS:
                raise CheckpointError(
                    f"this {config.get('model_type')} model has no option {path[0]}, which loops a range of the layers "
                    "of a Llama, Mistral or Qwen. A model that already loops takes max_loops and loop_limit."
                )
            known = {".".join(map(str, each)): str(each[-1]) for each in paths}
            known |= {name: name for name in _READ_BY_THE_ENGINE}
            (nearest,) = get_close_matches(str(path[-1]), set(known.values()), 1, cutoff=0)
            raise CheckpointError(
                f"hf_overrides sets {'.'.join(map(str, path))}, which this {config.get('model_type')} model does not "
                f"read. The nearest key that it reads is {max(name for name in known if known[name] == nearest)}."
            )
