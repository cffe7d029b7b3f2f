"""Checks of values that come from users, with messages that name the setting."""

import math
import reprlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from loopserve.errors import LoopserveError


@dataclass(frozen=True)
class Checker:
    """Each method returns the value as a plain Python type, or raises `error`.

    `name` is an argument's name, which becomes the error's `param`, or a phrase such as "each entry of stop".
    """

    error: type[LoopserveError]

    def refuse(self, name: str, wanted: str, value: object) -> LoopserveError:
        huge = isinstance(value, int) and value.bit_length() > 128
        return self._error(name, f"must be {wanted}, got {'a huge integer' if huge else reprlib.repr(value)}")

    def integer(self, name: str, value: object, low: float = -math.inf, high: float = math.inf) -> int:
        if type(value) is int and low <= value <= high:  # for long lists: the test for `Integral` is slow
            return value
        if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
            raise self.refuse(name, f"an integer{_span(low, high)}", value)
        return int(value)

    def number(self, name: str, value: object, low: float, high: float, *, above: bool = False) -> float:
        """A number from `low` to `high`. With `above`, `low` itself is refused."""
        real: Any = value
        if isinstance(value, bool) or not isinstance(value, Real) or not low <= real <= high or (above and real == low):
            raise self.refuse(
                name,
                f"a number above {low:g} and at most {high:g}" if above else f"a number from {low:g} to {high:g}",
                value,
            )
        return float(value)

    def flag(self, name: str, value: object) -> bool:
        if not isinstance(value, bool):
            raise self.refuse(name, "true or false", value)
        return value

    def choice(self, name: str, value: object, choices: Collection[str]) -> str:
        if not isinstance(value, str) or value not in choices:
            raise self.refuse(name, "one of " + ", ".join(map(repr, choices)), value)
        return value

    def mapping(self, name: str, value: object) -> Mapping[str, Any]:
        if not isinstance(value, Mapping):
            raise self.refuse(name, "an object", value)
        return value

    def items(self, name: str, value: Any, most: float = math.inf) -> list[Any]:
        """A list, tuple, set, array or tensor, as a list."""
        plain = value.tolist() if hasattr(value, "tolist") else value
        if isinstance(plain, str | bytes | Mapping) or not isinstance(plain, Collection):
            raise self.refuse(name, "a list", value)
        if len(plain) > most:
            raise self._error(name, f"has {len(plain)} entries, and the limit is {most}")
        return list(plain)

    def _error(self, name: str, fault: str) -> LoopserveError:
        return self.error(f"{name} {fault}", name if name.isidentifier() else None)


def _span(low: float, high: float) -> str:
    if high < math.inf:
        return f" from {low} to {high}"
    return f" of at least {low}" if low > -math.inf else ""
