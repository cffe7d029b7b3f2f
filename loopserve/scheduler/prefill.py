"""Chunked prefill, of prompts, of generated positions whose KV is rebuilt, and of completions scored at given depths.

The host knows such a position's token and loops, so it schedules that row itself, for one loop in every tick.
Positions start in order, and a tick writes all its K and V before any attention reads them. So whatever a row attends
to is there, even a shared prefix that another sequence started in the same tick.

A coda attends to the codas of all earlier positions. In a model with one, a rebuilt row that exited early therefore
stays in the batch for `max_loops` ticks, so that it cannot overtake them.
"""

import numpy as np
from numpy.typing import NDArray

from loopserve.planning.plan import NOTHING, PROMPT_TILE, SAMPLE, SCORE, Ints, PrefillRows
from loopserve.scheduler.sequence import RunningSequence


class PrefillQueue:
    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._rows: Ints = np.empty((len(PrefillRows._fields), 0), np.int32)

    def __len__(self) -> int:
        return int(self._rows.shape[1])

    @property
    def room(self) -> int:
        return self._budget - len(self)

    @property
    def rows(self) -> PrefillRows:
        return PrefillRows(*self._rows)

    def add_chunk(self, running: RunningSequence) -> None:
        """Queue the sequence's next positions, up to the token budget."""
        sequence, group, begin = running.sequence, running.sequence.group, running.queued
        end = min(len(running.loops), begin + self.room)
        if running.most_in_flight is not None:
            end = min(end, self.computed(running) + running.most_in_flight)
        if group.has_slot_state:  # a tick takes a slot's prompt rows first, so none may follow a rebuilt row
            is_prompt = running.is_prompt[begin:end]
            end = int((begin + 1 + np.flatnonzero(is_prompt[1:] > is_prompt[:-1])).min(initial=end))
        running.queued = end
        block = np.zeros((len(self._rows), end - begin), np.int32)
        rows, length = PrefillRows(*block), len(group.prompt)
        rows.slot[:], rows.position[:] = running.slot, np.arange(begin, end)
        rows.token[:], rows.loops[:] = running.tokens[begin:end], running.loops[begin:end]
        rows.ticks[:] = group.max_passes if group.passes.has_prelude else rows.loops
        rows.hidden_row[:] = np.flatnonzero(self._free_hidden_rows())[: end - begin]
        rows.target[:] = running.tokens.take(rows.position + 1, mode="clip")
        rows.prompt[:] = running.is_prompt[begin:end]
        rows.task[:] = SCORE if sequence.scores_prompt else NOTHING
        rows.task[rows.position < running.first_result] = NOTHING
        if group.is_replay:
            rows.task[rows.position >= length - 1] = NOTHING
            rows.task[rows.position >= length - 1 + sequence.generated] = SCORE
        elif not sequence.generated and end == length:
            rows.task[-1:], rows.reports_from[-1:] = SAMPLE, group.reports_loops * group.passes.of(1)
            rows.depth[-1:] = -group.max_passes * group.ends_prompt_alone
        if not group.has_slot_state:  # which needs a slot's rows in order
            # Rows just before one with a task stay with it, so that prompt attention gets no extra tile.
            first_task = rows.position[rows.task != NOTHING].min(initial=end + PROMPT_TILE)
            rows.only_kv[:] = rows.prompt * (rows.position <= first_task - PROMPT_TILE)
        self._rows = np.concatenate([self._rows, block], axis=1)

    def next_rows(self) -> PrefillRows:
        """The rows of the next tick. Those with ticks left stay in the queue, one loop deeper."""
        if not len(self):
            return self.rows
        current = self._rows[:, np.argsort(self.rows.prompt + self.rows.unread, kind="stable")]
        rows = PrefillRows(*current)
        self._rows = current[:, rows.depth + 1 < rows.ticks]
        self.rows.depth[:] += 1
        return rows

    def computed(self, running: RunningSequence) -> int:
        """How many of the sequence's positions are complete once the scheduled ticks have run."""
        rows = self.rows
        return int(rows.position[rows.slot == running.slot].min(initial=running.queued))

    def busy_slots(self, slots: int) -> NDArray[np.bool_]:
        return np.bincount(self.rows.slot, minlength=slots) > 0

    def drop(self, slot: int) -> None:
        self._rows = self._rows[:, self.rows.slot != slot]

    def _free_hidden_rows(self) -> NDArray[np.bool_]:
        return ~np.bincount(self.rows.hidden_row, minlength=self._budget).astype(np.bool_)
