"""What the scheduler tells a worker to do in one tick, and the codes that both use. Plain data: no tensors."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from loopserve.planning.shapes import Passes
from loopserve.sampling_params import SamplingParams

Ints: TypeAlias = NDArray[np.int32]

NO_RECORDS: Ints = np.empty(0, np.int32)

# A row's task: what is done with its hidden state after the tick's loop.
NOTHING = 0
SAMPLE = 1
SCORE = 2  # report the log-probability of the next token, which is known
DRAFT = 3  # draw a draft token, although the row has loops left to run
READ = 4  # only compute its logits, for an exit rule or for per-loop outputs

# The flags in a decode row's outcome.
FINAL = 1  # the row gave a final token
COPIED = 2  # a draft of that token was found in the context, or given by a grammar
COPIED_RIGHT = 4  # and was right

NEVER = 2**20  # a `Drafting.draft_pass` that no position reaches
PROMPT_TILE = 128  # the most rows in one task of prompt attention


def places_in_runs(opens: NDArray[np.bool_]) -> Ints:
    """Each entry's distance from the latest one that opens a run. The first entry opens one."""
    index = np.arange(len(opens), dtype=np.int32)
    places: Ints = index - np.maximum.accumulate(index * opens)
    return places


class ExitRule(IntEnum):
    """Which signal decides when a token exits. Those from ENTROPY on read the logits after every loop."""

    NONE = 0
    GATE = 1  # 1 - prod(1 - sigmoid(gate)) over its loops reaches the threshold, which must be below 1
    STATE_CHANGE = 2  # the relative change of the hidden state is below the threshold
    ENTROPY = 3  # is below it
    CONFIDENCE = 4  # the highest probability reaches it
    KL = 5  # from the previous loop's distribution to this one's is below it


@dataclass(eq=False, kw_only=True)
class SequenceGroup:
    """What the `n` samples of a request share, with every default resolved."""

    prompt: Ints
    prompt_depths: Ints | None = None
    """The request's `prompt_exit_depths`."""
    open_turn: int = 0
    """The generated tokens at the prompt's end. The samples carry that turn on, with its last token as a decode row."""
    params: SamplingParams
    max_tokens: int
    limited_by_pool: bool = False
    """Whether `max_tokens` is what the KV pool holds, because the request set none."""
    max_loops: int
    passes: Passes = Passes()  # noqa: RUF009  (a tuple)
    has_slot_state: bool = False
    """Whether the model carries state from each position to the next, as Mamba layers do."""
    rerun_positions: int = 0
    """The cached positions that run again before any whose results count, to restore the convolutions' history."""
    prefix_lm: bool = False
    """Whether the prompt, up to any open turn, attends both ways."""
    stop_tokens: frozenset[int]
    end_of_turn: frozenset[int] = frozenset()
    """The tokens other than EOS that end a chat's reply. A continuation keeps them."""
    trace: Ints
    """The loops to run at each position that decodes, in place of the exit rule."""
    exit_rule: ExitRule = ExitRule.NONE
    forced: Ints = field(default_factory=lambda: NO_RECORDS)
    """When scoring, the tokens that take the place of the sampler's."""
    is_replay: bool = False
    """Whether it is scored in prefill rows, many positions at a time. That needs a `trace` for all of them."""
    is_constrained: bool = False
    """Whether each token is drawn under a mask from the host."""
    cache_salt: str | None = None
    under_way: bool = False
    """Set when a sample is first admitted, and cleared by a suspend that drops all KV."""

    @property
    def max_passes(self) -> int:
        return self.passes.of(self.max_loops)

    @property
    def reports_loops(self) -> bool:
        return self.params.loop_logprobs is not None or self.params.loop_hidden_states

    @property
    def bidirectional(self) -> Ints:
        """The tokens that attend to each other. They run in the same ticks, and share KV only with their equals."""
        return self.prompt[: (len(self.prompt) - self.open_turn) * self.prefix_lm]

    @property
    def kept_logits(self) -> int:
        """The rows of logits that a sample keeps. A token's rank after each loop is known only once it is drawn."""
        if self.params.loop_logprobs is not None:
            return self.max_loops
        return int(self.exit_rule == ExitRule.KL and not self.is_replay)

    @property
    def may_draft(self) -> bool:
        """Logits are kept for one position of a slot. A readout's coda needs the finished codas before it."""
        reads_logits = self.exit_rule >= ExitRule.ENTROPY
        return not (self.reports_loops or self.kept_logits or (reads_logits and self.passes.has_prelude))

    @property
    def ends_prompt_alone(self) -> bool:
        """Whether the prompt's last position starts after the others have ended, and is shared with nobody.

        Reading it out runs a coda after each loop, and a coda attends to the finished codas of all earlier positions.
        """
        return self.passes.has_prelude and self.reports_loops and not self.open_turn


class NewSequence(NamedTuple):
    """A sequence that takes over a slot in this tick."""

    slot: int
    group: SequenceGroup
    noise_key: int
    tokens: Ints
    """The prompt, and after a preemption the output so far."""
    page_table: Ints
    """[position, loop] -> record, for the positions that prefill computes or the prefix cache holds."""
    kept_rows: Ints = NO_RECORDS
    """Its rows of the kept logits."""
    cached_tokens: int = 0
    """The positions whose records are shared. A row that runs one again for its logits writes no KV."""


class Drafting(NamedTuple):
    """How a slot drafts. The defaults are plain decoding, and any values give the same output."""

    draft_pass: int = NEVER
    """From this pass on, a position's prediction starts the next position. It waits there until its block is full."""
    block: int = 1
    """How many positions take the deeper loops together."""
    copies: int = 0
    """The most positions that start beside a new one, on tokens from the context, a grammar or a scored text."""
    predicts: int = 0
    """Whether its rows predict a token after every loop. Drafts need that, and so does learning how good they are."""


class NewPages(NamedTuple):
    """In a model with a sliding window, where the K and V of new records go."""

    records: Ints
    pages: Ints
    """[record, page within it]."""


NO_PAGES = NewPages(NO_RECORDS, NO_RECORDS.reshape(0, 0))
NO_CHANGES: Ints = NO_RECORDS.reshape(0, 1 + len(Drafting._fields))


class PrefillRows(NamedTuple):
    """One entry for each row. Rows that rebuild generated positions come before prompt rows, and `unread` ones last."""

    slot: Ints
    position: Ints
    token: Ints
    target: Ints  # the token to score
    loops: Ints
    ticks: Ints  # how long it stays in the batch: `loops`, unless it must wait for a coda
    task: Ints  # for its last tick
    prompt: Ints  # 1 for a prompt row, and 0 for a rebuilt one
    depth: Ints  # negative while it waits to start
    hidden_row: Ints  # where its hidden state stays from tick to tick
    reports_from: Ints  # the first loop after which it gives per-loop outputs, or 0 if it gives none
    only_kv: Ints  # 1 for a prompt row whose final state nothing reads

    @property
    def unread(self) -> NDArray[np.bool_]:
        """Which rows have nothing left to do once the model's last layer has stored their K and V in this tick."""
        unread: NDArray[np.bool_] = (self.only_kv > 0) & (self.depth + 1 == self.ticks)
        return unread

    @property
    def reads(self) -> NDArray[np.bool_]:
        """Which rows give per-loop outputs in this tick."""
        return (self.reports_from > 0) & (self.depth + 1 >= self.reports_from)

    @property
    def tasks(self) -> Ints:
        """For this tick."""
        return np.where(self.depth + 1 == self.ticks, self.task, READ * self.reads).astype(np.int32)


@dataclass(eq=False, kw_only=True)
class Plan:
    """The counterpart of vLLM's `SchedulerOutput`."""

    admitted: list[NewSequence]
    decode_slots: Ints
    """The slots that decode. The device gives out the decode rows in this order, and a slot may get none."""
    new_records: Ints
    """[decode row, records per row]: the free records that each row may take. There are at least as many as slots."""
    prefill: PrefillRows
    new_pages: NewPages = NO_PAGES
    drafting: Ints = field(default_factory=lambda: NO_CHANGES)
    """A line for each slot that drafts differently from now on: the slot, and then its `Drafting`."""
    drops_drafts: bool = False
    """Whether each slot keeps only its first open position. The host has freed the records of the others."""
    overlaps: int = 0
    """In a pipeline: how many of the ticks just before it share no slot with it, and so may still be running."""
    reports_loops: bool = False
    """Whether any row may give per-loop outputs."""

    @property
    def decode_rows(self) -> int:
        return len(self.new_records)

    @property
    def rows(self) -> int:
        return self.decode_rows + len(self.prefill.slot)


class DecodeReport(NamedTuple):
    """What the device did with each decode row. A slot's rows are neighbours, in the order of their positions."""

    slot: Ints
    position: Ints
    loops: Ints  # the pass that it ran, from 1; minus its last pass if it only waited; 0 if the row was empty
    used: Ints  # how many of its new records it took
    outcome: Ints  # the flags above
    settled: Ints  # of a final token: the pass from which its prediction stayed the same, or 0 if it made only one
    rejects_from: Ints  # if not 0, the slot's positions from this one on have lost their records
