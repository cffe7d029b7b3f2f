"""Runs each case alone: one sample at a time, eagerly, synchronously, and without speculation or the prefix cache."""

from dataclasses import dataclass, field
from typing import Any

from loopserve.engine import Engine
from loopserve.ops.reference.exits import gate_survival
from loopserve.ops.state import DeviceState
from loopserve.outputs import RequestOutput
from loopserve.planning.plan import SAMPLE, ExitRule
from loopserve.verify.cases import Case

OPTIONS: dict[str, Any] = {
    "max_num_seqs": 1,
    "enforce_eager": True,
    "async_scheduling": False,
    "enable_prefix_caching": False,
    "speculate": False,
}


@dataclass
class NearTies:
    """The decisions that rounding could flip, as (sample, output index). A CPU's result may differ only there."""

    tokens: set[tuple[int, int]] = field(default_factory=set)
    exits: set[tuple[int, int]] = field(default_factory=set)
    _survival: float = 1.0

    def watch(self, engine: Engine, case: Case, sample: int, tolerance: float) -> None:
        """Look at the tick that a synchronous engine with one slot has just finished."""
        state, threshold = engine.worker.runner.state, case.params.exit_threshold or 0
        rows, report, first = state.rows, state.report, len(case.prompt) - 1
        with engine.worker.platform.active():
            if state.counts.decoding and case.params.exit_trace is None:
                judged = self._judged_value(ExitRule(int(state.slots.exit_rule[0])), state)
                if judged is not None and abs(judged - threshold) <= tolerance:
                    self.exits.add((sample, int(rows.position[0]) - first))

            logit_row = int(report.logit_rows) - 1
            if logit_row >= 0 and rows.task[report.row[logit_row]] == SAMPLE:
                # Sampling again with the winner's logit lowered finds near ties in greedy and random draws alike.
                winner = int(report.token[logit_row])
                state.logits[logit_row, winner] -= tolerance
                engine.worker.platform.ops.apply_penalties(state)
                engine.worker.platform.ops.sample(state)
                if report.token[logit_row] != winner:
                    self.tokens.add((sample, int(rows.position[report.row[logit_row]]) - first))

    def _judged_value(self, rule: ExitRule, state: DeviceState) -> float | None:
        """What the exit rule has just compared with the threshold."""
        loop = int(state.rows.depth[0]) - state.has_coda
        if rule == ExitRule.NONE:
            return None
        if state.rows.reads[0]:
            return float(state.signal[0])
        if rule == ExitRule.STATE_CHANGE:
            return float(state.change[0])
        self._survival = float(gate_survival(state.gate.new_tensor(self._survival if loop else 1.0), state.gate[0]))
        return 1 - self._survival


@dataclass(frozen=True)
class Reference:
    output: RequestOutput
    near_ties: NearTies


def run_alone(engine: Engine, case: Case, tolerance: float) -> Reference:
    near_ties, sample = NearTies(), 0
    engine.add_request("alone", case.request(), case.params)
    while True:
        new_outputs = engine.step()
        if tolerance:
            near_ties.watch(engine, case, sample, tolerance)
        for output in new_outputs:
            if output.finished:
                return Reference(output, near_ties)
            sample = sum(completion.finish_reason is not None for completion in output.outputs)
