"""A sample as the scheduler sees it: waiting, running in a slot, and in a tick that is queued on the device."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from loopserve.outputs import SampleData
from loopserve.planning.plan import NO_RECORDS, Ints, Plan, SequenceGroup
from loopserve.scheduler import episodes
from loopserve.scheduler.prompt_scores import Scores, Table


@dataclass(eq=False)
class Sequence:
    """One sample. Its tokens and exit depths are all that is needed to rebuild its KV."""

    group: SequenceGroup
    noise_key: int
    data: SampleData = field(default_factory=SampleData)
    wants_scores: bool = False
    """Whether this sample computes the request's prompt log-probabilities."""
    cached_tokens: int | None = None
    """The prompt tokens that came from the prefix cache when it was first admitted."""

    @property
    def generated(self) -> int:
        return len(self.data.token_ids)

    @property
    def scores_prompt(self) -> bool:
        return self.wants_scores and not self.generated

    def loops_by_position(self) -> Ints:
        """The loops of each position whose token and exit are known. The last token has no KV yet."""
        generated = self.generated_loops()
        return np.where(generated, generated, self.group.max_passes)

    def generated_loops(self) -> Ints:
        """The same, with 0 for each prompt position."""
        group, prompt = self.group, episodes.generated_loops(self.group)
        if group.is_replay:
            return np.concatenate([prompt, group.passes.of(group.trace)])
        if not self.generated:
            return prompt
        # A token's exit depth is that of the position before it, so a turn's first depth belongs to the prompt.
        depths = self.data.exit_depths[0 if group.open_turn else 1 :]
        return np.concatenate([prompt, group.passes.of(np.array(depths, np.int32))])

    def tokens_by_position(self) -> Ints:
        known = self.group.forced if self.group.is_replay else np.array(self.data.token_ids, np.int32)
        return np.concatenate([self.group.prompt, known])


@dataclass(eq=False)
class RunningSequence:
    """A sequence from its admission until it leaves its slot. After a preemption it gets a new one."""

    sequence: Sequence
    slot: int
    tokens: Ints
    loops: Ints
    is_prompt: NDArray[np.bool_]
    """The tokens, their loops and their kind of attention as of its admission, which is what prefill has to compute."""
    queued: int
    """Positions below this are cached, computed or in the prefill queue."""
    kept_rows: Ints
    first_result: int = 0
    """The first position whose results count. Any rows before it only restore the convolutions' history."""
    prompt_scores: list[Table] = field(default_factory=list)
    """With `prompt_logprobs`, their pieces in order. All are filled when it has its first token."""
    most_in_flight: int | None = None
    """The most positions that may be in the prefill queue at once, if later ones overwrite pages of earlier ones."""
    loop_entries: list[Ints] = field(default_factory=list)
    """The per-loop outputs of the token that it is working on."""
    scores: dict[int, Any] = field(default_factory=dict)
    """By index, the tokens that wait for an earlier one. In a replay, a position with few loops ends sooner."""
    ended: bool = False
    """Set when it leaves its slot, for the tick whose results are being read."""

    def loops_between(self, start: int, stop: int) -> Ints:
        """Of positions that are complete. Unlike `loops_by_position`, this does not go through the whole output."""
        group, known = self.sequence.group, len(self.loops)
        first, end = (max(position, known) + 1 - len(group.prompt) for position in (start, stop))
        decoded = group.passes.of(np.array(self.sequence.data.exit_depths[first:end], np.int32))
        return np.concatenate([self.loops[start:stop], decoded])


@dataclass(eq=False, kw_only=True)
class ScheduledTick(Plan):
    """A plan, with what the scheduler needs when the tick's results arrive."""

    decodes: NDArray[np.bool_]
    """By slot: whether it decodes in this tick and has not left. Once all have left, the new records are freed."""
    new_scores: dict[int, Scores]
    """By slot, where the scores of prompt tokens go. Other prompts may need them even if the sequence has left."""
    row_slots: Ints = field(default_factory=lambda: NO_RECORDS)
    """By decode row, once the tick has reported."""
    by_slot: list[RunningSequence | None]
    """The owner of each slot when the tick was scheduled, so that a late token cannot reach the slot's next owner."""

    def owner(self, row: int) -> RunningSequence | None:
        """None if it has left its slot since."""
        decoding = self.decode_rows
        running = self.by_slot[int(self.row_slots[row] if row < decoding else self.prefill.slot[row - decoding])]
        return None if running is None or running.ended else running
