"""The looped ranges of a sweep: which layers loop, how often, and with which step."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from loopserve.config import EngineConfig
from loopserve.errors import InputError
from loopserve.planning.shapes import ModelShape
from loopserve.settings.checks import Checker

Span = tuple[int, int]


class Loops(NamedTuple):
    """The engine's three options of these names. Without a range they are all None."""

    loop_layers: Span | None = None
    num_loops: int | None = None
    loop_step: float | None = None

    @classmethod
    def of(cls, fields: Mapping[str, Any]) -> Self:
        if not (layers := fields.get("loop_layers")):
            return cls()
        return cls(tuple(layers), fields["num_loops"], fields["loop_step"])

    def fields(self) -> dict[str, Any]:
        return self._asdict() | {"loop_layers": self.loop_layers and list(self.loop_layers)}

    def label(self) -> str:
        return "{}:{}, step {:g}".format(*self.loop_layers, self.loop_step) if self.loop_layers else "plain"


PLAIN = Loops()


@dataclass(frozen=True)
class Ranges:
    """The ranges to try, each at every step. With no range given, that is the model's own, if it has one."""

    spans: Sequence[Span] = ()
    steps: Sequence[float] = ()
    takes_all: bool = False
    lengths: Sequence[Span] = ()
    """The shortest and longest length of each group. They choose among the ranges inside `spans`, or the model."""
    stride: int | None = None

    def __post_init__(self) -> None:
        check = Checker(InputError)
        for step in self.steps:
            EngineConfig(loop_step=step)
        for shortest, longest in self.lengths:
            check.integer("the end of --loop-length", longest, check.integer("--loop-length", shortest, 1))
        if self.takes_all and self.spans:
            raise InputError("--loop-layers all has every range already, so give no other beside it")
        if self.stride is not None:
            check.integer("--loop-stride", self.stride, 1)
            if not self.is_search:
                raise InputError("--loop-stride needs --loop-length, or --loop-layers all")

    @property
    def is_search(self) -> bool:
        """Whether the ranges are described, and not listed."""
        return self.takes_all or bool(self.lengths)

    def identity(self) -> dict[str, Any]:
        """A single range or step is written as the engine's option is."""
        spans, steps = list(map(list, self.spans)), list(self.steps)
        return {
            "--loop-layers": "all" if self.takes_all else spans[0] if len(spans) == 1 else spans or None,
            "--loop-step": steps[0] if len(steps) == 1 else steps or None,
            "--loop-length": list(map(list, self.lengths)) or None,
            "--loop-stride": self.stride,
        }

    def shapes(self, config: EngineConfig, earlier: Collection[Loops] = ()) -> dict[Loops, ModelShape]:
        """The model's shape under each choice. Refuses any that it cannot run, and reads no weight.

        The plain model comes first wherever ranges are compared, among themselves or with `earlier` ones.
        """
        from loopserve.models import model_from_config  # these load torch
        from loopserve.models.loading import outline_config
        from loopserve.models.looped_range import loop_options, with_loop_options

        def shape(loops: Loops) -> ModelShape:
            model = model_from_config(stated if loops == own else with_loop_options(stated, loops.fields()))
            if config.ranks > 1:
                model.narrow(config.shard(0))
            return model.shape

        first = next(iter(self.spans), (0, 1) if self.is_search else None)
        step = max(self.steps, key=lambda step: step != 1, default=None)  # a model without a range takes only 1
        stated = outline_config(replace(config, loop_layers=first, loop_step=step))
        if (own := Loops.of(loop_options(stated))).loop_layers is None:
            return {own: shape(own)}
        spans = self._search(stated["num_hidden_layers"]) if self.is_search else self.spans or [own.loop_layers]
        steps: Sequence[float | None] = [*self.steps] or [own.loop_step]
        chosen = [Loops(span, own.num_loops, step) for step in steps for span in spans]
        is_compared = self.is_search or len({*chosen, *earlier}) > 1
        return {loops: shape(loops) for loops in [PLAIN] * is_compared + chosen}

    def _search(self, depth: int) -> list[Span]:
        stride, found = self.stride or 1, list[Span]()
        for first, end in self.spans or [(0, depth)]:
            Checker(InputError).integer("the end of --loop-layers", end, first + 1, depth)
            for shortest, longest in self.lengths:
                if longest > end - first:
                    raise InputError(f"--loop-length {longest} is more than the {end - first} layers of {first}:{end}")
                lengths = range(shortest, longest + 1)
                found += [(at, at + length) for length in lengths for at in range(first, end - length + 1, stride)]
        if not self.lengths:
            bounds = [*range(0, depth, stride), depth]
            found = [(first, end) for first in bounds for end in bounds if first < end]
        return sorted(found, key=lambda span: (span[1] - span[0], span))
