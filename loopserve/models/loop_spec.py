"""What a family builds: its embedding, its stages, its head and its exit rule."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from loopserve.layers.attention import Attention
from loopserve.layers.block import Block
from loopserve.layers.linear import Linear
from loopserve.models.stages import Stage, ToFirstStates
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
    exit_rule: ExitRule = ExitRule.NONE
    """The rule that requests get unless they choose another."""
    gate: Gate | None = None

    def __post_init__(self) -> None:
        phases, outer = [stage.phase for stage in self.stages], int(self.shape.has_coda)
        cores = max(1, len(phases) - 2 * outer)
        if phases != [Phase.PRELUDE] * outer + [Phase.CORE] * cores + [Phase.CODA] * outer:
            raise ValueError(
                "a model needs at least one core stage. It needs one prelude before them and one coda after them "
                "if shape.outer_layers is above 0, and neither otherwise"
            )

    @property
    def has_coda(self) -> bool:
        return self.shape.has_coda

    @property
    def has_random_state(self) -> bool:
        """Whether results depend on the engine's seed even when decoding is greedy."""
        return any(isinstance(stage.output, ToFirstStates) and stage.output.spread for stage in self.stages)

    def stages_in(self, phase: Phase) -> list[Stage]:
        return [stage for stage in self.stages if stage.phase == phase]

    @property
    def blocks(self) -> list[Block]:
        return [block for stage in self.stages for block in stage.blocks]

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
        if self.shape.loop_limit == 1:
            return []
        return [rule for rule in ExitRule if rule > ExitRule.GATE or (rule == ExitRule.GATE and self.gate is not None)]

    def key_peak(self) -> float:
        """The largest `Attention.key_peak`."""
        peaks = (branch.key_peak(norm, self.shape) for norm, branch, _ in self.blocks if isinstance(branch, Attention))
        return max(peaks, default=0)
