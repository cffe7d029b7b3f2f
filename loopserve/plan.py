"""What the scheduler tells a worker to do in one tick, and the codes that both use. Plain data: no tensors."""

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from loopserve.params import SamplingParams

Ints: TypeAlias = NDArray[np.int32]

NO_RECORDS: Ints = np.empty(0, np.int32)

# A row's task: what is done with its hidden state after the tick's loop.
NOTHING = 0
SAMPLE = 1
SCORE = 2  # report the log-probability of the next prompt token
DRAFT = 3  # draw a draft token, although the row has loops left to run

# A decode row's outcome. A positive outcome means that the row gave a final token, and is the loop after which its
# draft first equalled that token.
CONTINUES = 0
REJECTED = -1  # it ran on a wrong draft, or had no position to run


@dataclass(eq=False, kw_only=True)
class SequenceGroup:
    """What the `n` samples of a request share, with every default resolved. Its loop counts include the prelude."""

    prompt: Ints
    params: SamplingParams
    max_tokens: int
    limited_by_pool: bool = False
    """Whether `max_tokens` is what the KV pool holds, because the request set none."""
    max_loops: int
    prelude: int = 0
    """1 if the model has a prelude and a coda."""
    stop_tokens: frozenset[int]
    trace: Ints
    """The loops to run at each position after the prompt, in place of the exit rule."""
    cache_salt: str | None = None
    under_way: bool = False
    """Set when a sample is first admitted, and cleared by a suspend that drops all KV."""


class NewSequence(NamedTuple):
    """A sequence that takes over a slot in this tick."""

    slot: int
    group: SequenceGroup
    noise_key: int
    tokens: Ints
    """The prompt, and after a preemption the output so far."""
    page_table: Ints
    """[position, loop] -> record, for the positions that prefill computes or the prefix cache holds."""


class PrefillRows(NamedTuple):
    """One entry for each row. Rows that rebuild a preempted output come before prompt rows."""

    slot: Ints
    position: Ints
    token: Ints
    target: Ints  # the token to score
    loops: Ints
    ticks: Ints  # how long it stays in the batch: `loops`, unless it must wait for a coda
    task: Ints  # for its last tick
    prompt: Ints  # 1 for a prompt row, and 0 for a rebuilt one
    depth: Ints
    hidden_row: Ints  # where its hidden state stays from tick to tick


@dataclass(eq=False, kw_only=True)
class Plan:
    """The counterpart of vLLM's `SchedulerOutput`."""

    admitted: list[NewSequence]
    decode_slots: Ints
    """The slot of each decode row: the slots that decode, repeated `width` times."""
    new_records: Ints
    """[decode row, records per row]: the free records that each row may take."""
    prefill: PrefillRows
    width: int = 1
    """The size of the draft windows in this tick. The device rejects any positions beyond it."""
    overlaps: int = 0
    """In a pipeline: how many of the ticks just before it share no slot with it, and so may still be running."""

    @property
    def rows(self) -> int:
        return len(self.decode_slots) + len(self.prefill.slot)

    @property
    def decode_seqs(self) -> int:
        return len(self.decode_slots) // self.width
