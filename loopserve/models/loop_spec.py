"""A family's stages, loops and exit rule, and the one forward pass that runs them for every family and every rank."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from loopserve.layers.attention import Attention
from loopserve.layers.block import Metadata, Stack
from loopserve.layers.linear import Linear
from loopserve.ops import Ops, Residual
from loopserve.ops.state import DeviceState, Stage
from loopserve.plan import ExitRule
from loopserve.shapes import ModelShape, Shard


class Gate(NamedTuple):
    """A linear probe of the hidden state after each loop, in float32."""

    weight: Tensor
    bias: Tensor


class OuterStages(NamedTuple):
    """A prelude that runs once before a position's loops, and a coda that runs once after them.

    The prelude counts as the position's first loop, so it gets a record like any other. The coda later fills the
    remaining layers of that record.
    """

    prelude: Stack
    coda: Stack
    adapter: Linear | None = None
    """Starts each loop from the previous state and the prelude's output, side by side. Without it they are added."""
    first_state_spread: float | None = None
    """The standard deviation of the random state before the first loop. Without it, that is the prelude's output."""


class InnerLoop(NamedTuple):
    """Passes that update a second state before each run of the core. All start from the sum of the two states."""

    passes: Sequence[Stack]
    """They may have the same weights, and each has its own layers of a record. `LoopSpec.norm` ends each."""
    first_state: Tensor


@dataclass(frozen=True, kw_only=True)
class LoopSpec:
    """A tick calls `start_loop`, `run_core`, `end_loop` and `compute_logits`. Only rank 0 calls the last two."""

    shape: ModelShape
    """The sizes, and the number of loops."""
    shard: Shard = Shard()  # noqa: RUF009  (a tuple)
    embedding: Tensor
    embedding_scale: float = 1.0
    frequencies: Tensor
    """RoPE's angle per position for each pair of channels, in float32."""
    sliding_frequencies: Tensor | None = None
    """The same in the layers with a sliding window, if it differs."""
    core: Stack
    """The layers that every loop runs."""
    outer: OuterStages | None = None
    inner: InnerLoop | None = None
    norm: Tensor
    norms_each_loop: bool = True
    """Whether `norm` ends every loop, or only comes before the head. With a coda it comes after that."""
    head: Linear
    logit_scale: float = 1.0
    exit_rule: ExitRule = ExitRule.NONE
    """The family's own."""
    gate: Gate | None = None

    @property
    def stacks(self) -> list[Stack]:
        return [*self._loop_stacks, *((self.outer.prelude, self.outer.coda) if self.outer else ())]

    @property
    def loop_linears(self) -> list[Linear]:
        """Each as often as one loop reads it."""
        adapter = [self.outer.adapter] if self.outer and self.outer.adapter else []
        return [linear for stack in self._loop_stacks for linear in stack.linears] + adapter

    @property
    def outer_linears(self) -> list[Linear]:
        return self.outer.prelude.linears + self.outer.coda.linears if self.outer else []

    @property
    def exit_rules(self) -> list[ExitRule]:
        """Those that a request may choose."""
        if self.shape.loop_limit == 1:
            return []
        return [rule for rule in ExitRule if rule > ExitRule.GATE or (rule == ExitRule.GATE and self.gate is not None)]

    def key_peak(self) -> float:
        """The largest `Attention.key_peak`."""
        blocks = (block for stack in self.stacks for block in stack.blocks)
        return max((own.key_peak(norm, self.shape) for norm, own, _ in blocks if isinstance(own, Attention)), default=0)

    def start_loop(self, ops: Ops, state: DeviceState) -> tuple[DeviceState, Metadata]:
        """Fill `residual` and `normed`. Returns the state of the rows that are due for the core, and its metadata."""
        core, outer = self.core, self.outer
        if outer is None:
            metadata = core.build_metadata(ops, state)
            if self.shard.is_driver:
                ops.embed(state, self.embedding, self.embedding_scale, core.first_norm, core.eps)
            else:  # the residual has come from another rank
                self._norm_residual(ops, state, core.first_norm, to_hidden=False)
            return state, metadata

        prelude, fresh = outer.prelude, ops.select_stage(state, Stage.PRELUDE)
        metadata = prelude.build_metadata(ops, fresh)
        ops.embed(fresh, self.embedding, self.embedding_scale, prelude.first_norm, core.eps, prelude.input_norm)
        prelude.run(ops, fresh, metadata)
        if outer.first_state_spread is None:
            ops.start_states(fresh, None)
        else:
            ops.init_state(fresh, outer.first_state_spread)

        looping = ops.select_stage(state, Stage.CORE)
        metadata = core.build_metadata(ops, looping)
        if outer.adapter is None:
            ops.sum_states(looping, core.input_norm, core.first_norm, core.eps)
        else:
            ops.load_state(looping)
            ops.project_branch(looping, looping.adapter_input, outer.adapter.weight)
            ops.add_norm(looping, Residual(sum_norm=core.input_norm), core.first_norm, core.eps, False)
        return looping, metadata

    def run_core(self, ops: Ops, state: DeviceState, metadata: Metadata) -> None:
        if self.inner is not None:
            self._run_inner(ops, state, metadata, self.inner)
        if self.outer is not None:
            self.core.run(ops, state, metadata)
            ops.store_state(state)
        elif self.shard.runs_whole_tick:
            self.core.run(ops, state, metadata, self._loop_norm, to_hidden=True)
        else:
            self.core.run(ops, state, metadata)

    def end_loop(self, ops: Ops, state: DeviceState) -> None:
        """Afterwards each row's state is in `hidden`, and what exit rules read is in `gate` and `change`."""
        if not self.shard.runs_whole_tick:  # the residual has come back from the last stage
            self._norm_residual(ops, state, self._loop_norm, to_hidden=True)
        if self.gate is not None or state.loop_input.numel():
            ops.exit_signals(state, *(self.gate or (None, None)))

    def compute_logits(self, ops: Ops, state: DeviceState) -> None:
        eps, norm, final = self.core.eps, None if self.norms_each_loop else self.norm, state
        if self.outer is not None:
            coda, ending, norm = self.outer.coda, ops.select_stage(state, Stage.CODA), None
            metadata = coda.build_metadata(ops, ending)
            ops.embed(ending, self.embedding, 1.0, coda.first_norm, eps, coda.input_norm)
            # A row that is read out goes on looping, so the coda leaves its state alone.
            ending = replace(
                ending, hidden=state.coda_output, rows=ending.rows._replace(hidden_row=ending.rows.tick_row)
            )
            coda.run(ops, ending, metadata, self.norm, to_hidden=True)
            final = replace(state, hidden=state.coda_output, rows=state.rows._replace(hidden_row=state.row_index))
        ops.gather_logit_rows(final, norm, eps, self.logit_scale)
        ops.linear(state, state.normed, self.head.weight, state.logits, state.report.logit_rows, self.head.gains)

    def _run_inner(self, ops: Ops, state: DeviceState, metadata: Metadata, inner: InnerLoop) -> None:
        ops.start_states(state, inner.first_state)
        second = replace(state, hidden=state.hidden[:, self.shape.hidden_size :])
        for stack in inner.passes:
            ops.sum_states(state, None, stack.first_norm, stack.eps)
            stack.run(ops, second, metadata, self.norm, to_hidden=True)
        ops.sum_states(state, None, self.core.first_norm, self.core.eps)

    @property
    def _loop_stacks(self) -> list[Stack]:
        return [*(self.inner.passes if self.inner else ()), self.core]

    @property
    def _loop_norm(self) -> Tensor | None:
        return self.norm if self.norms_each_loop else None

    def _norm_residual(self, ops: Ops, state: DeviceState, norm: Tensor | None, to_hidden: bool) -> None:
        """Adding a zero branch gives the same bits as the norm at the end of a block."""
        ops.import_branch(state, state.branch[:0])
        ops.add_norm(state, Residual(), norm, self.core.eps, to_hidden)
