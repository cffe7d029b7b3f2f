"""The flags that say what a sweep varies, and loading a model that can run all of it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import typer

from loopserve.checks import Checker
from loopserve.cli.job import check_settings
from loopserve.cli.options import EngineFlags
from loopserve.cli.terminal import InputError, note
from loopserve.config import EngineConfig
from loopserve.evaluation.settings import DEFAULT_THRESHOLDS, Setting, plan_sweep
from loopserve.params import EXIT_RULES, SamplingParams

if TYPE_CHECKING:
    from loopserve.engine.protocol import EngineProtocol
    from loopserve.llm import LLM


class SweepFlags:
    """The values of the three repeated flags. Each may also be a list with commas."""

    def __init__(self, rules: Sequence[str], thresholds: Sequence[str], depths: Sequence[str]) -> None:
        self.thresholds = _numbers("--exit-threshold", thresholds, float)
        self.depths = _numbers("--max-loops", depths, int)
        self.rules: dict[str, list[float]] = {}
        for text in rules:
            names, has_own, own = text.partition("=")
            for name in names.split(","):
                rule = Checker(InputError).choice("--exit-rule", name.strip().replace("-", "_"), EXIT_RULES)
                values = _numbers(f"--exit-rule {rule}", [own], float) if has_own else self.thresholds
                self.rules.setdefault(rule, []).extend(values or DEFAULT_THRESHOLDS[rule])
        if self.thresholds and rules and all("=" in text for text in rules):
            raise InputError("each --exit-rule has its own thresholds, so --exit-threshold would not be used")
        for named, values in self.rules.items() or [(None, self.thresholds)]:
            for threshold in values:
                SamplingParams(exit_rule=named, exit_threshold=threshold)
        for depth in self.depths:
            SamplingParams(max_loops=depth)

    def identity(self) -> dict[str, Any]:
        return {
            "--exit-rule": list(map(list, self.rules.items())),
            "--exit-threshold": self.thresholds,
            "--max-loops": self.depths,
        }

    def load(self, engine: EngineFlags) -> "LLM":
        """Raises the loop limit if a depth needs that. The checkpoint's config tells, before any weight is read.

        The checkpoint's sampling settings are not read.
        """
        config, deepest = EngineConfig(**engine.arguments()), max(self.depths, default=0)
        if deepest and config.loop_limit is None:
            from loopserve.models.loading import outline

            shape = outline(config).shape
            if 1 < shape.loop_limit < deepest:
                replace(config, loop_limit=deepest)  # refuses a limit that is too high
                note(f"The model was trained for {shape.num_loops} loops, so --loop-limit is raised to {deepest}.")
                engine = EngineFlags(**engine.given, loop_limit=deepest)
        return EngineFlags(**engine.given, generation_config="vllm").load()

    def settings(self, engine: "EngineProtocol", min_loops: int) -> list[Setting]:
        """Refuses any that the model cannot run."""
        settings = plan_sweep(engine.info, self.rules, self.thresholds, self.depths)
        for setting in settings:
            check_settings(engine, setting.apply(SamplingParams(max_tokens=1, min_loops=min_loops)))
        return settings


def _numbers(flag: str, texts: Sequence[str], kind: Callable[[str], Any]) -> list[Any]:
    for text in texts:
        if kind is float and "," in text and "." not in text and text.strip().startswith("0,"):
            raise InputError(f"{flag} {text} is ambiguous. Write a decimal point, as in 0.5")
    try:
        return [kind(word) for text in texts for word in text.split(",")]
    except ValueError:
        wanted = "whole numbers" if kind is int else "numbers"
        raise typer.BadParameter(f"{flag} takes {wanted}, got {', '.join(map(repr, texts))}") from None
