"""What a family builds: its embedding, its stages, its head and its exit rule."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from loopserve.layers.attention import Attention
from loopserve.layers.block import Block
from loopserve.layers.kv_cache import places_in_record
from loopserve.layers.linear import Linear
from loopserve.layers.relative_attention import RelativeAttention
from loopserve.models.stages import Carried, Stage, ToFirstStates, ToState
from loopserve.ops.state import Phase
from loopserve.planning.plan import ExitRule
from loopserve.planning.shapes import ModelShape, Shard


class Gate(NamedTuple):
    """A linear probe of the hidden state after each loop, in float32."""

    weight: Tensor
    bias: Tensor


@dataclass(frozen=True, kw_only=True)
class LoopSpec:
    shape: ModelShape
    """The sizes, and the number of loops."""
    shard: Shard = Shard()  # noqa: RUF009  (a tuple)
    embedding: Tensor
    embedding_scale: float = 1.0
    frequencies: Tensor
    """RoPE's angle per position for each pair of channels, in float32."""
    sliding_frequencies: Tensor | None = None
    """The same in the layers with a sliding window, if it differs."""
    stages: Sequence[Stage]
    """In the order in which they run. If `shape.outer_layers` is not 0, a prelude comes first and a coda last."""
    eps: float
    """Of the RMS norms."""
    head_norm: Tensor | None = None
    """Applied before the head. Unlike the last stage's `norm`, it does not change the state that loops."""
    head: Linear
    logit_scale: float = 1.0
    logit_cap: float | None = None
    """A logit `x` becomes `cap * tanh(x / cap)`."""
    exit_rule: ExitRule = ExitRule.NONE
    """The rule that requests get unless they choose another."""
    gate: Gate | None = None
    is_abridged: bool = False
    """Whether the stages lack some layers, as in the engine's copy for warming up."""

    def __post_init__(self) -> None:
        phases, outer = [stage.phase for stage in self.stages], int(self.shape.has_coda)
        cores = max(1, len(phases) - 2 * outer)
        if phases != [Phase.PRELUDE] * outer + [Phase.CORE] * cores + [Phase.CODA] * outer:
            raise ValueError(
                "a model needs at least one core stage. It needs one prelude before them and one coda after them "
                "if shape.outer_layers is above 0, and neither otherwise"
            )
        self._check_states()
        if not self.is_abridged:
            self._check_record("num_layers", self.stages_in(Phase.CORE))
            self._check_record("outer_layers", self.stages_in(Phase.PRELUDE) + self.stages_in(Phase.CODA))
        if self.exit_rule == ExitRule.GATE and self.gate is None:
            raise ValueError("exit_rule is ExitRule.GATE, but the model has no gate")

    def _check_states(self) -> None:
        first, last = self.stages[0], self.stages[-1]
        if self.has_coda or any(stage.input != Carried() for stage in self.stages):
            if first.input != Carried() or not isinstance(first.output, ToFirstStates):
                raise ValueError(
                    "a prelude, or the first stage of a model with two states, "
                    "needs input=Carried() and output=ToFirstStates()"
                )
            if not (self.has_coda or self.shape.has_inner_state):
                raise ValueError("a second state needs a prelude, or shape.has_inner_state")
        if self.has_coda and (last.input != Carried() or last.output != ToState()):
            raise ValueError("a coda needs input=Carried(), and output=ToState() without a step")
        *earlier, closing = self.stages_in(Phase.CORE)
        if not isinstance(closing.output, ToState) or any(isinstance(stage.output, ToState) for stage in earlier):
            raise ValueError("the last core stage needs output=ToState(), and no other core stage may have that")
        if not self.has_coda and any(stage.input == Carried() for stage in self.stages[1:]):
            raise ValueError("without a prelude, only the first stage may have input=Carried()")

    def _check_record(self, size: str, stages: Sequence[Stage]) -> None:
        """Otherwise layers would overwrite each other's KV."""
        branches = [block.branch for stage in stages for block in stage.blocks]
        layers = [branch for branch in branches if isinstance(branch, Attention | RelativeAttention)]
        if len(layers) != (stated := getattr(self.shape, size)):
            raise ValueError(f"shape.{size} is {stated}, but its stages have {len(layers)} attention layers")
        places = [layer.layer for layer in layers]
        wanted = places_in_record(self.shape, [layer.slides for layer in layers])
        if sorted(places) != sorted(wanted):
            raise ValueError(
                f"the layers that shape.{size} counts share a record, so their places in it must be {wanted}, "
                f"not {places}. A Decoder takes them from record_groups."
            )

    @property
    def has_coda(self) -> bool:
        return self.shape.has_coda

    @property
    def mixes_residuals(self) -> bool:
        return self.shape.mixing.loop_sums > 0

    @property
    def has_random_state(self) -> bool:
        """Whether results depend on the engine's seed even when decoding is greedy."""
        return any(isinstance(stage.output, ToFirstStates) and stage.output.spread for stage in self.stages)

    def stages_in(self, phase: Phase) -> list[Stage]:
        return [stage for stage in self.stages if stage.phase == phase]

    @property
    def blocks(self) -> list[Block]:
        return [block for stage in self.stages for block in stage.blocks]

    @cached_property
    def has_plain_residual(self) -> bool:
        """Whether every branch is added to the residual stream as it is, with no sum over ranks either."""
        return (
            self.shard.tp_size == 1
            and not self.mixes_residuals
            and all(
                rule.branch_scale == 1 and all(part is None for part in (rule.bias, rule.branch_norm, rule.rates))
                for _, _, rule, _ in self.blocks
            )
        )

    @property
    def loop_linears(self) -> list[Linear]:
        """Each as often as one loop reads it."""
        return [linear for stage in self.stages_in(Phase.CORE) for linear in stage.linears]

    @property
    def outer_linears(self) -> list[Linear]:
        """Those of the prelude and the coda."""
        return [linear for stage in self.stages if stage.phase != Phase.CORE for linear in stage.linears]

    @property
    def exit_rules(self) -> list[ExitRule]:
        """Those that a request may choose."""
        if self.shape.loop_limit == 1 or not self.shape.exits_early:
            return []
        return [rule for rule in ExitRule if rule > ExitRule.GATE or (rule == ExitRule.GATE and self.gate is not None)]

    def key_peak(self) -> float:
        """The largest `Attention.key_peak`."""
        peaks = (branch.key_peak(norm, self.shape) for norm, branch, *_ in self.blocks if isinstance(branch, Attention))
        return max(peaks, default=0)
