"""The depth, the exit rule and the threshold that a request gets if it leaves them out."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

from loopserve.errors import InvalidRequestError
from loopserve.planning.shapes import NO_EARLY_EXIT
from loopserve.sampling_params import NO_EXIT_THRESHOLDS

_GATE_OFF = NO_EXIT_THRESHOLDS["gate"]


@dataclass(frozen=True)
class LoopDefaults:
    max_loops: int
    exit_rule: str
    """One of `exit_rules`, or "none"."""
    thresholds: Mapping[str, float]
    """By rule, since a threshold means nothing under another. The family's own rule keeps its entry."""
    exit_rules: tuple[str, ...]
    """The rules that a request may choose."""
    exits_early: bool
    """As in `ModelShape`."""

    @property
    def exit_threshold(self) -> float:
        return self.thresholds[self.exit_rule]

    def resolve(self, rule: str | None, threshold: float | None, needs_threshold: bool) -> tuple[str, float | None]:
        """Fill in whichever of the two is None."""
        if not self.exits_early and (rule is not None or threshold not in (None, _GATE_OFF)):
            setting = "exit_threshold" if rule is None else "exit_rule"
            raise InvalidRequestError(f"{setting} is not possible, because {NO_EARLY_EXIT}", setting)
        name = rule or self.exit_rule
        if rule is not None and rule not in self.exit_rules:
            reason = f"has no gate. It can use {', '.join(self.exit_rules)}" if self.exit_rules else "has one loop"
            raise InvalidRequestError(f"exit_rule {name!r} is not possible, because this model {reason}", "exit_rule")
        if name == "none" and self.exit_rules and threshold not in (None, _GATE_OFF):
            rules = ", ".join(self.exit_rules)
            raise InvalidRequestError(
                f"exit_threshold needs an exit_rule, because this model has no gate: one of {rules}", "exit_threshold"
            )
        one_meant_off = not self.thresholds.keys().isdisjoint(("gate", "none"))
        if rule is None and threshold == _GATE_OFF and one_meant_off and NO_EXIT_THRESHOLDS.get(name) == 0:
            raise InvalidRequestError(
                f"exit_threshold 1 needs an exit_rule: it turns a gate off, but under the default rule, {name}, "
                "tokens would leave very early. 0 turns that rule off",
                "exit_threshold",
            )
        if threshold is None and needs_threshold and name not in self.thresholds:
            raise InvalidRequestError(
                f"exit_rule {name!r} needs an exit_threshold, because this model has none for it", "exit_rule"
            )
        return name, self.thresholds.get(name) if threshold is None else threshold

    def with_exit(self, rule: str | None, threshold: float | None) -> Self:
        """The defaults that give every request what one with these two settings would get."""
        rule, threshold = self.resolve(rule, threshold, needs_threshold=True)
        assert threshold is not None
        return replace(self, exit_rule=rule, thresholds={**self.thresholds, rule: threshold})

    def __str__(self) -> str:
        if self.exit_rule == "none" or self.exit_threshold == NO_EXIT_THRESHOLDS.get(self.exit_rule):
            return f"max_loops {self.max_loops}, no early exit"
        return f"max_loops {self.max_loops}, exit_rule {self.exit_rule}, exit_threshold {self.exit_threshold:g}"
