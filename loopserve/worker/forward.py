"""A model's stages on the engine's operations, for the rows of one tick on one rank."""

from contextlib import nullcontext
from dataclasses import replace
from itertools import pairwise
from typing import TypeAlias

from torch import Tensor

from loopserve.layers.attention import Attention
from loopserve.layers.block import Block
from loopserve.layers.linear import Linear
from loopserve.models.loop_spec import LoopSpec
from loopserve.models.stages import Stage, ToState, run_phase
from loopserve.ops import Join, Matrix, Mix, Ops, Residual
from loopserve.ops.state import DeviceState, Phase
from loopserve.worker.exchange import Exchange

Pending: TypeAlias = Residual | Join | None
"""The residual stream is in `state.residual`. If the last branch's output is still to be added, this says how.

`add_norm` finishes that addition together with the norm that follows it, which only the next step knows. A stage leaves
the stream there as its blocks gave it, before its closing norm, because the trainer reads it.
"""


class Forward:
    """A tick calls `run_loop`. Rank 0 then calls `end_loop` and `compute_logits`, and the other ranks `run_coda`."""

    def __init__(self, ops: Ops, spec: LoopSpec, state: DeviceState, exchange: Exchange | None = None) -> None:
        self._ops, self._spec, self._exchange = ops, spec, exchange
        self._state = replace(state, has_plain_residual=True) if spec.has_plain_residual else state

    def run_loop(self) -> None:
        """One loop for the rows that are due for it, after the prelude for the rows that start."""
        self.run(Phase.PRELUDE)
        self.run(Phase.CORE)

    def run_coda(self) -> None:
        if self._exchange is not None and self._spec.has_coda:
            self._exchange.share_rows()  # only rank 0 knows which of them have exited
        self.run(Phase.CODA)

    def run(self, phase: Phase) -> None:
        ops, spec, state = self._ops, self._spec, self._state
        if stages := spec.stages_in(phase):
            rows = ops.select_rows(state, phase) if spec.has_coda else state
            backend = _Mixer if spec.mixes_residuals else _Driver if spec.shard.is_driver else _Follower
            kinds = dict.fromkeys(type(block.branch) for stage in stages for block in stage.blocks)
            # Most ticks of a small batch have no rows for a prelude or a coda. A graph cannot skip a collective.
            may_skip = phase != Phase.CORE and spec.shard.tp_size == spec.shard.pp_size == 1
            with ops.unless_empty(rows) if may_skip else nullcontext():
                metadata = {kind: kind.build_metadata(ops, rows) for kind in kinds}
                run_phase(stages, backend(ops, spec, rows, metadata, self._exchange))

    def end_loop(self) -> None:
        """Afterwards each row's state is in `hidden`, and what exit rules read is in `gate` and `change`."""
        ops, spec, state = self._ops, self._spec, self._state
        if not spec.shard.runs_whole_tick:  # the residual has come back from a pipeline's last stage
            (stage,) = spec.stages
            assert isinstance(stage.output, ToState)
            _Driver(ops, spec, state, {}, None).close_loop(stage, None, stage.output.step)
        if spec.gate is not None or state.loop_input.numel():
            ops.exit_signals(state, *(spec.gate or (None, None)))

    def compute_logits(self) -> None:
        """From the coda's output if the model has a coda, which this runs."""
        self.run_coda()
        state = self._state
        if self._spec.has_coda:
            state = replace(state, hidden=state.coda_output, rows=state.rows._replace(hidden_row=state.row_index))
        self.run_head(state)

    def run_head(self, state: DeviceState) -> None:
        """From `state.hidden`."""
        ops, spec = self._ops, self._spec
        ops.gather_logit_rows(state, spec.head_norm, spec.eps, spec.logit_scale)
        ops.linear(state, state.normed, spec.head.weight, state.logits, state.report.logit_rows, spec.head.gains)
        if spec.logit_cap is not None:
            ops.cap_logits(state, spec.logit_cap)


class _Rank:
    """What every rank does with a stage: it runs its share of the blocks."""

    def __init__(
        self, ops: Ops, spec: LoopSpec, state: DeviceState, metadata: dict[type, object], exchange: Exchange | None
    ) -> None:
        self._ops, self._spec, self._state, self._metadata, self._exchange = ops, spec, state, metadata, exchange

    def run_blocks(self, stage: Stage, pending: Pending) -> Pending:
        ops, spec = self._ops, self._spec
        skips = stage is spec.stages[-1] and spec.shard.pp_size == 1 and not spec.shape.mamba.layers
        last = [block.branch for block in stage.blocks if skips and isinstance(block.branch, Attention)][-1:]
        for block, following in pairwise([*stage.blocks, *stage.blocks[:1]]):
            self._enter(block, pending)
            inputs = ops, self._state, self._metadata[type(block.branch)], following.branch.linears[0].weight
            if last and block.branch is last[0]:
                last[0].run(*inputs, is_last=True)
                self._state = self._state.without_unread_rows()
            else:
                block.branch.run(*inputs)
            if self._exchange is not None:
                self._exchange.sum_branch(ops, self._state)
            pending = block.residual if block.mixing is None else block.mixing.join
        return pending

    def _enter(self, block: Block, pending: Pending) -> None:
        """Give the block its input. A stage's first block has it already."""
        if pending is not None:
            self._add(pending, block.norm, following=block.branch.linears[0].weight)

    def _add(
        self, pending: Pending, norm: Tensor | None, into: DeviceState | None = None, following: Matrix | None = None
    ) -> None:
        """Finish the residual stream. After `norm` it goes to `normed`, or else to `into.hidden`."""
        assert not isinstance(pending, Join)
        if pending is None:  # a zero branch gives the same bits as the norm at the end of a block
            self._ops.import_branch(self._state, self._state.branch[:0])
        self._ops.add_norm(
            into or self._state, pending or Residual(), norm, self._spec.eps, into is not None, following
        )

    def _share_input(self, stage: Stage) -> None:
        if self._exchange is not None:
            self._exchange.share_input(self._state, is_first=stage is self._spec.stages[0])


class _Driver(_Rank):
    """Rank 0, which keeps the states."""

    def read_state(self, stage: Stage) -> Pending:
        spec = self._spec
        self._ops.embed(
            self._state, spec.embedding, spec.embedding_scale, _first_norm(stage), spec.eps, stage.input_norm
        )
        return None

    def add_states(self, stage: Stage) -> Pending:
        self._ops.sum_states(self._state, stage.input_norm, _first_norm(stage), self._spec.eps)
        return None

    def adapt_states(self, stage: Stage, adapter: Linear) -> Pending:
        self._ops.load_state(self._state)
        self._ops.project_branch(self._state, self._state.adapter_input, adapter.weight)
        self._add(Residual(sum_norm=stage.input_norm), _first_norm(stage))
        return None

    def run_blocks(self, stage: Stage, pending: Pending) -> Pending:
        self._share_input(stage)
        return super().run_blocks(stage, pending)

    def write_state(self, stage: Stage, pending: Pending, step: float) -> None:
        state = self._state
        if stage.phase == Phase.CODA:  # a row that is read out goes on looping, so the coda leaves its state alone
            rows = state.rows._replace(hidden_row=state.rows.tick_row)
            self._add(pending, stage.norm, replace(state, hidden=state.coda_output, rows=rows))
        elif self._spec.shard.runs_whole_tick:
            self.close_loop(stage, pending, step)
        else:  # the residual goes on to a pipeline's next stage
            self._add(pending, None)

    def close_loop(self, stage: Stage, pending: Pending, step: float) -> None:
        if step == 1 and not self._spec.has_coda:
            self._add(pending, stage.norm, self._state)
        else:
            self._finish_stream(pending)
            self._ops.store_state(self._state, stage.norm, self._spec.eps, step)

    def write_second_state(self, stage: Stage, pending: Pending) -> None:
        second = self._state.hidden[:, self._spec.shape.hidden_size :]
        self._add(pending, stage.norm, replace(self._state, hidden=second))

    def start_states(self, stage: Stage, pending: Pending, spread: float | None, second: Tensor | None) -> None:
        self._finish_stream(pending)
        self._ops.start_states(self._state, stage.norm, self._spec.eps, spread, second)

    def _finish_stream(self, pending: Pending) -> None:
        if pending is not None:
            self._add(pending, None)


class _Mixer(_Driver):
    """The one rank of a model with mixed residuals. Its blocks read the states where they are, in `hidden`."""

    def read_state(self, stage: Stage) -> Pending:
        if self._spec.shape.conv_reach:
            self._ops.plan_history(self._state)
        if stage.phase != Phase.PRELUDE:
            return None
        super().read_state(stage)
        return Join(None, closes=True)  # the embedding is a sum of its own

    def _enter(self, block: Block, pending: Pending) -> None:
        assert block.mixing is not None
        self._mix(pending, block.mixing.mix, to_output=False)

    def write_state(self, stage: Stage, pending: Pending, step: float) -> None:
        if stage.output_mix is None:
            self._carry(pending, 0, self._spec.shape.mixing.loop_sums)
        else:
            self._mix(pending, stage.output_mix, to_output=True)

    def start_states(self, stage: Stage, pending: Pending, spread: float | None, second: Tensor | None) -> None:
        self._carry(pending, self._spec.shape.mixing.loop_sums, self._spec.shape.mixing.prelude_sums)

    def _mix(self, pending: Pending, mix: Mix, to_output: bool) -> None:
        assert not isinstance(pending, Residual)
        self._ops.mix_sums(self._state, pending, mix, self._spec.eps, to_output)

    def _carry(self, pending: Pending, first: int, sums: int) -> None:
        assert isinstance(pending, Join)
        self._ops.carry_sums(self._state, pending, sums - 1, first)


class _Follower(_Rank):
    """Another rank. It is sent each stage's input, and keeps no state."""

    def read_state(self, stage: Stage, *_: object) -> Pending:
        self._share_input(stage)
        self._add(None, _first_norm(stage))
        return None

    def write_state(self, stage: Stage, pending: Pending, *_: object) -> None:
        self._add(pending, None)  # in a pipeline, the residual is passed on

    add_states = adapt_states = read_state
    write_second_state = start_states = write_state


def _first_norm(stage: Stage) -> Tensor | None:
    return stage.blocks[0].norm if stage.blocks else None
