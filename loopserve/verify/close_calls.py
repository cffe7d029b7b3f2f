"""Finds the decisions that rounding could turn. Only there may a CPU's token or exit differ from the reference."""

from dataclasses import dataclass, field

from loopserve.engine import Engine
from loopserve.ops.state import Batch, ExitRule
from loopserve.tasks import SAMPLE
from loopserve.verify.cases import Case


@dataclass
class CloseCalls:
    """Entries are (sample, index of the output token)."""

    tokens: set[tuple[int, int]] = field(default_factory=set)
    exits: set[tuple[int, int]] = field(default_factory=set)
    _survival: float = 1.0

    def watch(self, engine: Engine, case: Case, sample: int, tolerance: float) -> None:
        """Look at the tick that a synchronous engine with one slot has just finished."""
        batch, threshold = engine._runner.batch, case.params.exit_threshold or 0
        rows, report, first = batch.rows, batch.report, len(case.prompt) - 1
        with engine._platform.active():
            if batch.counts.live and case.params.exit_trace is None:
                judged = self._judged_value(engine._machine.model.exit_rule, batch)
                if judged is not None and abs(judged - threshold) <= tolerance:
                    self.exits.add((sample, int(rows.position[0]) - first))

            pick = int(report.picks) - 1
            if pick >= 0 and rows.task[report.row[pick]] == SAMPLE:
                # Drawing again with the winner handicapped covers greedy and noisy choices alike.
                winner = int(report.token[pick])
                batch.logits[pick, winner] -= tolerance
                engine._platform.ops.adjust(batch)
                engine._platform.ops.sample(batch)
                if report.token[pick] != winner:
                    self.tokens.add((sample, int(rows.position[report.row[pick]]) - first))

    def _judged_value(self, rule: ExitRule, batch: Batch) -> float | None:
        """What the exit rule has just compared with the threshold."""
        loop = int(batch.rows.depth[0]) - batch.has_coda
        if rule == ExitRule.NONE or loop < 0:
            return None
        if rule == ExitRule.CHANGE:
            return float(batch.gate[0])
        self._survival = (self._survival if loop else 1.0) * (1 - float(batch.gate[0].sigmoid()))
        return 1 - self._survival
