"""The settings of a sweep: exit rules, their thresholds, and fixed depths, each under every looped range."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from loopserve.batch.messages import count, note
from loopserve.batch.runner import check_settings
from loopserve.config import EngineConfig
from loopserve.errors import InvalidRequestError
from loopserve.evaluation.ranges import PLAIN, Loops, Ranges
from loopserve.planning.shapes import NO_EARLY_EXIT, ModelShape
from loopserve.sampling_params import NO_EXIT_THRESHOLDS, SamplingParams

if TYPE_CHECKING:
    from loopserve.engine.protocol import EngineProtocol, ModelInfo

SWEPT = ("exit_rule", "exit_threshold", "min_loops", "max_loops")
"""The fields of `SamplingParams` that a setting decides."""
DEFAULT_THRESHOLDS = {
    "gate": (0.2, 0.5, 0.8),
    "state_change": (0.3, 0.1, 0.03),
    "entropy": (1.0, 0.03, 0.001),
    "confidence": (0.9, 0.99, 0.9999),
    "kl": (0.1, 0.01, 0.001),
}


@dataclass(frozen=True)
class Setting:
    """Without a rule, every token runs `max_loops` loops."""

    max_loops: int
    exit_rule: str | None = None
    exit_threshold: float | None = None

    def apply(self, params: SamplingParams) -> SamplingParams:
        return replace(params, **vars(self), min_loops=params.min_loops if self.exit_rule else self.max_loops)

    def label(self, num_loops: int) -> str:
        loops = count(self.max_loops, "loop")
        if self.exit_rule is None:
            return "full depth" if self.max_loops == num_loops else loops
        return f"{self.exit_rule} {self.exit_threshold:g}" + ("" if self.max_loops == num_loops else f", max {loops}")

    def fields(self, info: "ModelInfo") -> dict[str, object]:
        """Values for `SamplingParams` that repeat this setting. A fixed depth is the model's own rule, turned off."""
        rule = self.exit_rule or (info.exit_rule if info.exit_rule in NO_EXIT_THRESHOLDS else None)
        threshold = self.exit_threshold if self.exit_rule else NO_EXIT_THRESHOLDS.get(info.exit_rule)
        return {"exit_rule": rule, "exit_threshold": threshold, "max_loops": self.max_loops}


@dataclass(frozen=True)
class Start:
    """The looped ranges of a sweep, and the engine to start it with."""

    ranges: Sequence[Loops]
    first: Loops
    """The range that needs the most KV, so that a prompt that passes its checks there fits every other."""
    options: Mapping[str, Any]


@dataclass(frozen=True)
class Plan:
    settings: Mapping[Loops, Sequence[Setting]]
    first: Loops
    """The range that the engine has started with. The next two fields are that engine's."""
    num_loops: int
    loop_limit: int | None

    def full_depth(self, loops: Loops) -> Setting:
        return Setting(1 if loops == PLAIN != self.first else self.num_loops)

    @property
    def deepest(self) -> Setting:
        return max(self.settings[self.first], key=lambda setting: setting.max_loops)

    def describe(self) -> str:
        ranges = len({loops.loop_layers for loops in self.settings} - {None})
        settings = count(sum(map(len, self.settings.values())), "setting")
        return f"{settings}, of {count(ranges, 'range')} and the plain model," if len(self.settings) > 1 else settings


@dataclass(frozen=True)
class Sweep:
    """What a sweep varies. `plan_sweep` says how the first three are combined."""

    rules: Mapping[str, Sequence[float]]
    thresholds: Sequence[float]
    depths: Sequence[int]
    ranges: Ranges = field(default_factory=Ranges)

    def __post_init__(self) -> None:
        for rule, thresholds in self.rules.items() or [(None, self.thresholds)]:
            for threshold in thresholds:
                SamplingParams(exit_rule=rule, exit_threshold=threshold)
        for depth in self.depths:
            SamplingParams(max_loops=depth)

    def identity(self) -> dict[str, Any]:
        rules = list(map(list, self.rules.items()))
        flags = {"--exit-rule": rules, "--exit-threshold": self.thresholds, "--max-loops": self.depths}
        return flags | self.ranges.identity()

    def start(self, config: EngineConfig, earlier: Collection[Loops]) -> Start:
        """`earlier` has the ranges of the results that this sweep adds to. No weight is read."""

        def kv_layers(loops: Loops) -> int:
            shape = shapes[loops]
            return max(shape.num_layers, shape.outer_layers) * shape.passes.of(max([shape.num_loops, *self.depths]))

        shapes = self.ranges.shapes(config, earlier)
        first = max([loops for loops in shapes if loops != PLAIN] or [PLAIN], key=kv_layers)
        options = {} if first == PLAIN else first.fields()
        return Start(list(shapes), first, options | {"loop_limit": self._loop_limit(config, first, shapes[first])})

    def _loop_limit(self, config: EngineConfig, loops: Loops, shape: ModelShape) -> int | None:
        """The limit to load the model with, raised if a depth needs that."""
        deepest = max(self.depths, default=0)
        if config.loop_limit is None and 1 < shape.loop_limit < deepest and not shape.has_fixed_loops:
            replace(config, loop_limit=deepest)  # refuses a limit that is too high
            verb = "was trained for" if loops == PLAIN else "has"
            note(f"The model {verb} {count(shape.num_loops, 'loop')}, so --loop-limit is raised to {deepest}.")
            return deepest
        return config.loop_limit

    def plan(self, engine: "EngineProtocol", start: Start, min_loops: int) -> Plan:
        """Refuses a setting that the model cannot run. Where ranges are compared, the default is full depth alone."""
        depths = self.depths or ([engine.num_loops] if len(start.ranges) > 1 else [])
        settings = plan_sweep(engine.info, self.rules, self.thresholds, depths)
        for setting in settings:
            check_settings(engine, setting.apply(SamplingParams(max_tokens=1, min_loops=min_loops)))
        each = {loops: [Setting(1)] if loops == PLAIN != start.first else settings for loops in start.ranges}
        return Plan(each, start.first, engine.num_loops, start.options["loop_limit"])


def plan_sweep(
    info: "ModelInfo", rules: Mapping[str, Sequence[float]], thresholds: Sequence[float], depths: Sequence[int]
) -> list[Setting]:
    """Every rule at every threshold and depth, then full depth unless that is among them.

    `rules` has each rule's own thresholds, which may be none. Depths without a rule or threshold are fixed depths.
    With nothing given, the sweep has three fixed depths and three thresholds of the model's own rule, where it allows
    those.
    """
    full, model_rule = info.shape.num_loops, info.exit_rule
    settings = []
    if not (rules or thresholds or depths):
        quarters = () if info.shape.has_fixed_loops else (1, 2, 3)
        settings = [Setting(depth) for quarter in quarters if (depth := full * quarter // 4)]
        rules = {model_rule: ()} if model_rule in info.exit_rules else {}
    elif not (rules or thresholds):
        settings = [Setting(depth) for depth in depths]
    elif not rules and model_rule in DEFAULT_THRESHOLDS:
        rules = {model_rule: ()}
    elif not rules and set(thresholds) == {1}:  # which means "off" in every other command
        settings = [Setting(depth) for depth in depths]
    elif not rules and not info.shape.exits_early:
        raise InvalidRequestError(f"--exit-threshold is not possible, because {NO_EARLY_EXIT}")
    elif not rules:
        hint = f"Choose one with --exit-rule: {', '.join(info.exit_rules)}" if info.exit_rules else "It has one loop"
        raise InvalidRequestError(f"the model has no exit rule of its own for --exit-threshold to act on. {hint}")
    for rule, rule_thresholds in rules.items():
        for depth in depths or [full]:
            for threshold in rule_thresholds or thresholds or DEFAULT_THRESHOLDS[rule]:
                is_off = threshold == NO_EXIT_THRESHOLDS.get(rule) and rule in info.exit_rules
                settings.append(Setting(depth) if is_off else Setting(depth, rule, threshold))
    return list(dict.fromkeys([*settings, Setting(full)]))
