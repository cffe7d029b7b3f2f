"""Declaring a setting once. Its check, its command-line flag, its HTTP field and its place on the device follow."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, fields
from functools import cache
from types import NoneType, UnionType
from typing import Any, NamedTuple, get_args

from loopserve.errors import LoopserveError
from loopserve.settings.checks import Checker


@dataclass(frozen=True)
class Setting:
    help: str
    metavar: str | None = None
    low: float = -math.inf
    high: float = math.inf
    above: bool = False
    """Whether `low` itself is refused."""
    choices: Collection[str] | None = None
    check: Callable[[Any], Any] | None = None
    """Replaces the check that the type implies. It returns the value to keep."""
    on_device: bool = False
    """Whether kernels read it, as `slots.NAME`. It must be a number or a bool, and None arrives as -1."""


def setting(default: Any, help: str, metavar: str | None = None, **details: Any) -> Any:
    """A field of a dataclass. `details` are the other fields of `Setting`."""
    metadata = {"setting": Setting(help, metavar, **details)}
    if isinstance(default, list):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


class Declared(NamedTuple):
    setting: Setting
    kind: Any
    """The first type in its annotation."""
    optional: bool


@cache
def declared(owner: Any) -> dict[str, Declared]:
    """The settings of a dataclass, by name."""
    found = {}
    for item in (item for item in fields(owner) if "setting" in item.metadata):  # a subclass may add plain fields
        kinds = get_args(item.type) if isinstance(item.type, UnionType) else (item.type,)
        found[item.name] = Declared(item.metadata["setting"], kinds[0], NoneType in kinds)
    return found


def check_settings(instance: Any, check: Checker) -> None:
    """Check each setting of a dataclass, and replace it by the same value as a plain Python type."""
    values, owner = vars(instance), instance.__class__
    for name, (rules, kind, optional) in declared(owner).items():
        if (value := values[name]) is None and optional:
            continue
        if rules.check is not None:
            try:
                values[name] = rules.check(value)
            except LoopserveError as error:  # `blaming` would add its cost to every request
                error.param = name
                raise
        elif rules.choices is not None:
            values[name] = check.choice(name, value, rules.choices)
        elif kind is bool:
            values[name] = check.flag(name, value)
        elif kind is int:
            values[name] = check.integer(name, value, rules.low, rules.high)
        elif kind is float:
            values[name] = check.number(name, value, rules.low, rules.high, above=rules.above)


def changed_settings(given: Any, defaults: Any) -> dict[str, Any]:
    """A run that can be resumed stores only these, so that it stays valid when a release adds a setting."""
    names = (item.name for item in fields(defaults))
    return {name: value for name in names if (value := getattr(given, name)) != getattr(defaults, name)}
