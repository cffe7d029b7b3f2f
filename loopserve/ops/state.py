"""The device state: every buffer that the operations read and write, each declared once.

The rows of a tick come in this order:

    decode rows    the host says how many there are and which slots decode, and the device gives them out
    rebuilt rows   prefill rows that recompute the KV of a preempted output
    prompt rows    the other prefill rows, with the *unread* ones last: those whose last layer gives only K and V

Prompt rows use prompt attention and the others decode attention. Depths count passes from 0, so a prelude has depth 0.
A decode row runs its prelude in the tick of its first loop, so its depth there is 1.

A slot decodes a *draft window* of consecutive positions, which is one position without speculation. The first has a
final token, and each later one a draft token. No position is deeper than an earlier one that has not exited. A slot's
rows are neighbours, in the order of their positions, and a position that waits for its block has none.

A row that has exited may wait, without being computed, until the coda next runs, its mask has come or the positions
before it have ended.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import numpy as np
from torch import Tensor, float32, int32

from loopserve.ops.buffers import Buffer, Fate, slot_buffer
from loopserve.planning.plan import Drafting, ExitRule, NewSequence, SequenceGroup
from loopserve.sampling_params import SamplingParams
from loopserve.settings import declared

MAX_INVERSE_TEMPERATURE = 1e20  # keeps the scaled logits finite


class Phase(IntEnum):
    """When a stage runs: once before a position's loops, in every loop, or once after them."""

    PRELUDE = 0
    CORE = 1
    CODA = 2


def _inverse_temperature(params: SamplingParams) -> float:
    """0 stands for greedy."""
    return min(1 / params.temperature, MAX_INVERSE_TEMPERATURE) if params.temperature else 0


def _min_p_cutoff(params: SamplingParams) -> float:
    """The lowest logit that min-p keeps, relative to the highest."""
    return math.log(params.min_p) * params.temperature if params.min_p else -math.inf


def _has_penalties(params: SamplingParams) -> bool:
    """A logit bias counts as one, and so does a mask."""
    penalties = params.presence_penalty, params.frequency_penalty, params.repetition_penalty != 1
    return any((*penalties, params.logit_bias, params.allowed_token_ids, params.min_tokens))


def _bias(group: SequenceGroup) -> dict[int, float]:
    return dict(group.params.logit_bias or {})


def _history(new: NewSequence) -> Any:
    return np.concatenate([new.group.prompt, new.group.forced]) if len(new.group.forced) else new.tokens


def _trace(new: NewSequence) -> Any:
    return new.group.passes.of(new.group.trace)


def _kept_rows(new: NewSequence) -> Any:
    """The ids count from 1. A single row serves every loop in turn."""
    return np.resize(new.kept_rows - 1, new.group.max_passes) if len(new.kept_rows) else ()


def _as_given(name: str) -> Callable[[NewSequence], Any]:
    return lambda new: -1 if (value := getattr(new.group.params, name)) is None else value


def _always(value: int) -> Callable[[NewSequence], Any]:
    return lambda _: value


_SLOT_FIELDS: dict[str, tuple[Any, Callable[[NewSequence], Any]]] = {
    # The positions in the draft window. It is 0 until the prompt has given a token, and after the last token.
    "open_positions": (int32, lambda new: len(new.tokens) > len(new.group.prompt) and not new.group.is_replay),
    "position": (int32, lambda new: len(new.tokens) - 1),  # the first of the window
    "prompt_length": (int32, lambda new: len(new.group.prompt)),
    "cached_end": (int32, lambda new: new.cached_tokens),  # of the positions whose rows write no KV
    "last_position": (int32, lambda new: len(new.group.prompt) + new.group.max_tokens - 1),  # of the last token
    "stop_count": (int32, lambda new: len(new.group.stop_tokens)),
    "min_loops": (int32, lambda new: new.group.passes.of(new.group.params.min_loops)),
    "max_loops": (int32, lambda new: new.group.max_passes),
    "exit_delay": (int32, lambda new: min(new.group.params.exit_delay, new.group.max_passes)),
    "trace_end": (int32, lambda new: len(new.group.prompt) + len(new.group.trace)),  # of the replayed positions
    "forced_end": (int32, lambda new: len(new.group.prompt) + len(new.group.forced)),  # of the tokens in `history`
    "exit_rule": (int32, lambda new: new.group.exit_rule),
    # Whether it needs logits after every loop.
    "reads": (int32, lambda new: new.group.reports_loops or new.group.exit_rule >= ExitRule.ENTROPY),
    "inverse_temperature": (float32, lambda new: _inverse_temperature(new.group.params)),
    "min_p_cutoff": (float32, lambda new: _min_p_cutoff(new.group.params)),
    "top_p": (float32, lambda new: max(new.group.params.top_p, 1e-30)),
    "has_penalties": (int32, lambda new: _has_penalties(new.group.params) or new.group.is_constrained),
    "is_constrained": (int32, lambda new: new.group.is_constrained),
    "may_draft": (int32, lambda new: new.group.may_draft),
    "runs_alone": (int32, _always(0)),  # whether its first position runs again without drafts: see `accept_tokens`
    **{name: (int32, _always(value)) for name, value in Drafting._field_defaults.items()},
    "bias_count": (int32, lambda new: len(new.group.params.logit_bias or ())),
    "allowed_count": (int32, lambda new: len(new.group.params.allowed_token_ids or ())),  # 0 allows all tokens
    "key_low": (int32, lambda new: (new.noise_key + 2**31) % 2**32 - 2**31),  # the halves of the key, as signed words
    "key_high": (int32, lambda new: ((new.noise_key >> 32) + 2**31) % 2**32 - 2**31),
    **{
        name: (float32 if kind is float else int32, _as_given(name))
        for name, (setting, kind, _) in declared(SamplingParams).items()
        if setting.on_device
    },
}
"""One word for each slot: its dtype, and its value when a sequence is admitted."""

if TYPE_CHECKING:
    Slots = Any
else:  # a named tuple, because that is what Triton kernels can take
    Slots = NamedTuple(
        "Slots", [(name, Annotated[Tensor, slot_buffer("slots", *field)]) for name, field in _SLOT_FIELDS.items()]
    )

FRESH_POSITION = {"depth": 0, "survival": 1, "since_rule": 0, "exited": 0, "draft": -1, "drafted_at": 0, "copied": -1}
"""The fields of `DecodePositions` for a position that is about to run its first loop."""


def _fresh(name: str, dtype: Any = int32) -> Buffer:
    return slot_buffer("decode_positions", dtype, lambda _: FRESH_POSITION[name])


class DecodePositions(NamedTuple):
    """The positions of all draft windows. A position's index is its hidden row: `slot * width + position % width`."""

    token: Annotated[Tensor, slot_buffer("decode_positions", int32, lambda new: new.tokens[-1])]
    depth: Annotated[Tensor, _fresh("depth")]
    survival: Annotated[Tensor, _fresh("survival", float32)]  # the gate's chance of not having exited yet
    since_rule: Annotated[Tensor, _fresh("since_rule")]  # loops since the exit rule first held, that one included
    exited: Annotated[Tensor, _fresh("exited")]
    draft: Annotated[Tensor, _fresh("draft")]  # its latest prediction of the next token, or -1
    drafted_at: Annotated[Tensor, _fresh("drafted_at")]  # the loop after which it first made that prediction
    copied: Annotated[Tensor, _fresh("copied")]  # the next token according to the context or a grammar, or -1


class Counts(NamedTuple):
    """Scalars. Kernels take their sizes from here, so one graph serves any batch within its bucket."""

    decoding: Tensor  # decode rows
    prompt_start: Tensor  # the first prompt row, which is also the number of rows that use decode attention
    scheduled: Tensor  # all rows
    tiles: Tensor  # of prompt attention
    computed: Tensor  # `scheduled`, less any decode rows at the end that have no position
    unread: Tensor
    read: Tensor  # `computed` less `unread`
    parts: Tensor  # of decode attention
    runs: Tensor  # of the Mamba kernels
    prompt_run_start: Tensor  # the first run of prompt rows
    waited: Tensor  # rows that have waited since the last coda, added up over the ticks
    decode_seqs: Tensor  # slots that decode
    sliding_parts: Tensor  # `parts`, for the layers with a sliding window
    drops_drafts: Tensor


class Rows(NamedTuple):
    """One word for each row. The host sends a prefill row's fields up to `target`."""

    slot: Tensor
    position: Tensor  # -1 while a decode row has nothing to compute
    depth: Tensor
    token: Tensor
    hidden_row: Tensor  # its row of `hidden`
    exited: Tensor  # whether it exited in an earlier tick, and now only waits
    last: Tensor  # whether this is the position's last loop
    ends: Tensor  # whether the row finishes or needs logits in this tick, so that it takes the coda
    reads: Tensor  # whether its logits go to an exit rule or into per-loop outputs
    task: Tensor  # a code from loopserve.planning.plan
    target: Tensor  # the token to score
    record: Tensor  # where its K and V go
    table_start: Tensor  # the offset of page_table[slot, depth]
    mask_number: Tensor  # the publication of a decode row's mask; 0 until it has one; 1 without a constraint
    places: Tensor  # of a slot's first decode row: a bit for each place in its draft window that has a row. Else 0.
    logit_row: Tensor  # its row of `logits`, if it has a task
    penalised_row: Tensor  # its row of `penalised_logits`
    stage_row: Tensor  # in the tick's list: the row's index in the stage's list
    tick_row: Tensor  # in a stage's list: the row's index in the tick's list
    tile_start: Tensor  # indexed by tile of prompt attention: its first row
    tile_rows: Tensor  # and its number of rows
    decode_slot: Tensor  # indexed by sequence that decodes, like the next two
    wanted_places: Tensor  # a bit for each place in its draft window that could use a row
    needed_rows: Tensor  # how many of those rows come first, before any slot gets a row for a copied token


class TickReport(NamedTuple):
    """What a tick tells the host. From `row` on, there is one entry for each logit row, RESULT_WORDS apart."""

    logit_rows: Tensor  # how many rows went through the head
    loop_words: Tensor  # of the entries with per-loop outputs, which follow the last logit row's in `body`
    needed_rows: Tensor  # the decode rows that the slots needed, whether or not they got them
    optional_rows: Tensor  # and those that they wanted for copied tokens
    slot: Tensor  # this and the next six are a `DecodeReport`
    position: Tensor
    loops: Tensor
    used: Tensor
    outcome: Tensor
    settled: Tensor
    rejects_from: Tensor
    body: Tensor  # all the words from here on
    row: Tensor
    token: Tensor
    rank: Tensor
    loops_run: Tensor  # by a decode row's position, so far
    logprob: Tensor  # NaN if a logit was not finite
    top_tokens: Tensor
    top_logprobs: Tensor


class Masks(NamedTuple):
    """The tokens that each constrained slot may draw. It is host memory, which the host writes while ticks run.

    A publication has the mask of a slot's next draw, and those that follow if the tokens that the grammar forces are
    drawn. The second index is the position, modulo the masks of a slot.
    """

    stamps: Tensor  # [slot, mask], int64: see `limits.STAMP_BITS`. It is -1 for no mask, and written after the words.
    words: Tensor  # [slot, mask, word]: a bit for each token, the lowest first


class Parts(NamedTuple):
    """Split-KV decode attention: the work list of the rows' parts, and where their results are combined.

    Rows that have the same records in a part share one entry of the list, so that their KV is read once.
    """

    row: Annotated[Tensor, Buffer("parts")]  # the longest of the rows that have this part
    order: Annotated[Tensor, Buffer("parts")]  # its index within its row
    length: Annotated[Tensor, Buffer("parts")]  # copied from its row, like the next, to save a dependent read
    table_start: Annotated[Tensor, Buffer("parts")]
    size: Annotated[Tensor, Buffer("parts")]  # how many rows have it
    first_member: Annotated[Tensor, Buffer("parts")]  # where they start in `members`, if there are several
    members: Annotated[Tensor, Buffer("row_parts rows")]  # for each order, the rows sorted by that part's records
    is_shared: Annotated[Tensor, Buffer("rows row_parts")]
    shared: Annotated[Tensor, Buffer("1", fate=Fate.ZEROED)]  # shared entries listed so far; 0 between ticks
    output: Annotated[Tensor, Buffer("rows row_parts num_heads head_dim", float32)]
    weight: Annotated[Tensor, Buffer("rows row_parts num_heads", float32)]  # the log2 of the part's softmax mass
    arrived: Annotated[Tensor, Buffer("rows num_heads", fate=Fate.ZEROED)]  # finished parts; 0 between kernels
    dealt: Annotated[Tensor, Buffer("1", fate=Fate.ZEROED)]  # tasks that blocks have taken; 0 between kernels
    upcoming: Annotated[Tensor, Buffer("upcoming")]  # records that the QKV GEMM prefetches into L2, or -1


class PartList(NamedTuple):
    """The fields of `Parts` that have one entry for each part."""

    row: Tensor
    order: Tensor
    length: Tensor
    table_start: Tensor
    size: Tensor
    first_member: Tensor


class SlidingBuffers(NamedTuple):
    """What the layers with a sliding window have for themselves. In other models these have no rows."""

    frequencies: Annotated[Tensor, Buffer("rope_pairs", float32, Fate.ZEROED)]
    cos_sin: Annotated[Tensor, Buffer("sliding_rows 2 rope_pairs", float32)]
    position: Annotated[Tensor, Buffer("sliding_rows")]  # counted from the start of the row's window, like the next
    table_start: Annotated[Tensor, Buffer("sliding_rows")]
    members: Annotated[Tensor, Buffer("row_parts sliding_rows")]


class LayerKV(NamedTuple):
    """One layer's part of the KV pool."""

    pool: Tensor  # [page, K or V, KV head, channel]
    scales: Tensor | None
    record_pages: Tensor | None  # each record's page, unless that is the record's own id
    row_pages: Tensor  # where each row's new K and V go


class MambaBuffers(NamedTuple):
    """The buffers of Mamba-2 layers, which are empty in other models."""

    runs: Annotated[Tensor, Buffer("run_bounds")]  # where each run of one slot's rows starts, and where the last ends
    conv_states: Annotated[Tensor, Buffer("slots mamba_layers taps conv_size", float32, Fate.SAVED_BY_SLOT)]
    """The convolution's latest inputs, indexed by position modulo taps."""
    ssm_states: Annotated[
        Tensor, Buffer("slots mamba_layers mamba_heads mamba_head_dim state_size", float32, Fate.SAVED_BY_SLOT)
    ]
    """As of the last multiple of MAMBA_CHUNK positions."""
    recent: Annotated[Tensor, Buffer("slots mamba_layers mamba_chunk mamba_input_size", float32, Fate.SAVED_BY_SLOT)]
    """The `inputs` of the positions since then."""
    projected: Annotated[Tensor, Buffer("rows projected_size", float32)]  # gate | x | B | C | time step
    inputs: Annotated[Tensor, Buffer("rows mamba_input_size", float32)]  # x, B and C after the convolution; the steps
    gated: Annotated[Tensor, Buffer("rows mamba_size", None)]


class ExpertBuffers(NamedTuple):
    """The buffers of a mixture of experts, which are empty in other models.

    Each choice of an expert by a row is a *sorted row*. They are in the order of their experts, and then of their rows.
    """

    scores: Annotated[Tensor, Buffer("rows top_k", float32)]  # of a row's experts, in the order of its choice
    places: Annotated[Tensor, Buffer("rows top_k")]  # the sorted row of each of these
    counts: Annotated[Tensor, Buffer("experts")]  # the sorted rows of each expert
    sources: Annotated[Tensor, Buffer("sorted_rows")]  # the row that each sorted row stands for
    inner: Annotated[Tensor, Buffer("sorted_rows expert_size", None)]
    outputs: Annotated[Tensor, Buffer("sorted_rows hidden_size", None)]
    # For the benchmark. `usage` counts, for each number of rows, the batches and the experts that they have read.
    usage: Annotated[Tensor, Buffer("rows expert_tallies", fate=Fate.ZEROED)]
    takes_turns: Annotated[Tensor, Buffer("1", fate=Fate.ZEROED)]  # if set, rows take the experts in turn


class Routing(NamedTuple):
    """What only the kernels of experts use: the router's scratch, and the work list of the grouped GEMMs."""

    logits: Annotated[Tensor, Buffer("rows router_spans experts", float32)]  # as split-K partial sums
    choices: Annotated[Tensor, Buffer("rows experts")]  # where the expert comes in the row's choice, or -1
    block_counts: Annotated[Tensor, Buffer("routed_blocks experts")]  # how many rows of each block chose the expert
    tiles: Annotated[Tensor, Buffer("1")]  # the length of the work list
    tile_expert: Annotated[Tensor, Buffer("sorted_rows")]
    tile_start: Annotated[Tensor, Buffer("sorted_rows")]  # its first sorted row
    tile_rows: Annotated[Tensor, Buffer("sorted_rows")]


class ConvHistory(NamedTuple):
    """The inputs of short convolutions at each slot's latest positions. In other models these are empty.

    Each slot and pass has a ring of entries, indexed by position, and then one spare entry for each lag.
    """

    entries: Annotated[Tensor, Buffer("slots loops history_entries history_size", None, Fate.SAVED_BY_SLOT)]
    own_entry: Annotated[Tensor, Buffer("rows")]  # counted over all slots and passes; -1 if a later row takes it
    earlier_rows: Annotated[Tensor, Buffer("rows conv_reach")]  # the row of each earlier position, oldest first, or -1
    earlier_entries: Annotated[Tensor, Buffer("rows conv_reach")]  # its entry if it has no row; -1 before position 0


class MixingBuffers(NamedTuple):
    """The buffers of mixed residuals, which are empty in other models."""

    open_sums: Annotated[Tensor, Buffer("2 rows mixed_size", float32)]  # branches write to the two in turn
    closed_sums: Annotated[Tensor, Buffer("closed_sums rows mixed_size", float32)]  # of this stage, normed
    inputs: Annotated[Tensor, Buffer("2 rows mixed_size", None)]  # of K and V, if they differ from `normed`


class GateBuffers(NamedTuple):
    """The scratch of the kernels of message gates, for each of a branch's inputs."""

    pairs: Annotated[Tensor, Buffer("3 rows 2 mixed_size", float32)]  # the mix and the message
    normed_pairs: Annotated[Tensor, Buffer("3 rows 2 mixed_size", None)]
    low_rank: Annotated[Tensor, Buffer("3 rows gate_spans gate_rank", float32)]  # as split-K partial sums


class RelativeBuffers(NamedTuple):
    """The buffers of attention with a relative bias, which are empty in other models."""

    query_side: Annotated[Tensor, Buffer("rows query_side_size", float32)]  # Q | gate | profile weights | sinks
    key_value_sides: Annotated[Tensor, Buffer("2 rows key_side_size", float32)]  # K or V | any taps of the token's own
    bias: Annotated[Tensor, Buffer("rows num_heads bias_extent", None)]  # by distance; defined up to the position

    @property
    def sinks(self) -> Tensor:
        """[row, query head]"""
        return self.query_side[:, -self.bias.shape[1] :]

    def key_or_value_side(self, index: int, outputs: int) -> Tensor:
        """As contiguous rows of a projection's outputs, which is how a GEMM writes them."""
        rows = self.key_value_sides.shape[1]
        return self.key_value_sides[index].view(-1)[: rows * outputs].view(rows, outputs)


class Bucket(NamedTuple):
    """The key of a CUDA graph."""

    rows: int
    prompts: bool


@dataclass(frozen=True)
class DeviceState:
    # Fixed when the kernels are compiled.
    bucket: Bucket
    copies_kv: bool
    has_coda: bool
    processed_logprobs: bool
    seed: int
    draft_width: int  # the largest draft window
    sliding_window: int  # the model's, or 0
    prefix_lm: bool  # whether prompt rows attend to their whole prompt

    pool: Tensor  # the KV of all pages, in the format of `layers.kv_cache`
    pool_scales: Tensor | None  # of an int8 pool
    masks: Masks
    report: TickReport  # views of the buffer that goes to the host

    # The tick's rows.
    counts: Annotated[Counts, Buffer("", fate=Fate.ZEROED, host_writes=True)]
    rows: Annotated[Rows, Buffer("rows", host_writes=True)]
    new_records: Annotated[Tensor, Buffer("rows records_per_row", host_writes=True)]
    stage_counts: Annotated[Counts, Buffer("", fate=Fate.ZEROED)]  # of the rows that `select_rows` has listed
    stage_rows: Annotated[Rows, Buffer("rows")]

    # What carries a sequence from tick to tick.
    slots: Slots
    decode: DecodePositions
    stops: Annotated[Tensor, slot_buffer("slots stop_width", int32, lambda new: list(new.group.stop_tokens))]
    bias_tokens: Annotated[Tensor, slot_buffer("slots bias_width", int32, lambda new: list(_bias(new.group)))]
    bias_values: Annotated[
        Tensor, slot_buffer("slots bias_width", float32, lambda new: list(_bias(new.group).values()))
    ]
    allowed_tokens: Annotated[
        Tensor, slot_buffer("slots allowed_width", int32, lambda new: new.group.params.allowed_token_ids or ())
    ]
    history: Annotated[Tensor, slot_buffer("slots positions", int32, _history)]
    """The token at each position, for penalties, scoring and copied drafts."""
    trace: Annotated[Tensor, slot_buffer("slots positions", int32, _trace, lambda new: len(new.group.prompt))]
    page_table: Annotated[Tensor, slot_buffer("slots loops positions", int32, lambda new: new.page_table.T)]
    record_pages: Annotated[Tensor, Buffer("pages record_ids", fate=Fate.SAVED_WITH_POOL, host_writes=True)]
    """In a model with a sliding window, the pages of each record."""
    hidden: Annotated[Tensor, Buffer("hidden_rows carried_size", float32, Fate.SAVED)]
    """The state between loops: a row for each decode position, a scratch row, and one for each prefill row."""
    signal: Annotated[Tensor, Buffer("slots", float32, Fate.SAVED)]  # the exit signal of its latest readout, or NaN
    kept_rows: Annotated[Tensor, slot_buffer("slots loops", int32, _kept_rows)]  # of `kept_logits`, by loop
    kept_logits: Annotated[Tensor, Buffer("kept_logits kept_size", float32, Fate.SAVED)]  # less their highest
    mamba: MambaBuffers
    conv: ConvHistory

    # Activations.
    parts: Parts
    sliding: SlidingBuffers
    sliding_parts: Annotated[PartList, Buffer("sliding_parts")]
    row_pages: Annotated[Tensor, Buffer("pages sliding_rows")]  # of each row's record
    frequencies: Annotated[Tensor, Buffer("rope_pairs", float32, Fate.ZEROED)]  # and then filled from the model
    cos_sin: Annotated[Tensor, Buffer("rows 2 rope_pairs", float32)]
    gate: Annotated[Tensor, Buffer("rows", float32, Fate.ZEROED)]  # the gate's logit
    change: Annotated[Tensor, Buffer("rows", float32, Fate.ZEROED)]  # of the hidden state, relative to the new one
    loop_input: Annotated[Tensor, Buffer("hidden_rows loop_input_size", float32)]  # the state before this loop
    coda_output: Annotated[Tensor, Buffer("rows coda_size", float32)]
    adapter_input: Annotated[Tensor, Buffer("rows adapter_size", None)]  # the state, then the prelude's output
    residual: Annotated[Tensor, Buffer("rows hidden_size", float32)]
    normed: Annotated[Tensor, Buffer("rows hidden_size", None)]
    branch: Annotated[Tensor, Buffer("splits rows hidden_size", float32)]  # a branch's output, as split-K partial sums
    query: Annotated[Tensor, Buffer("rows query_and_gate_size", None)]  # Q, then the logits of attention's gate
    new_kv: Annotated[Tensor, Buffer("rows new_kv_size", None)]  # K and V on their way to an int8 pool
    row_index: Annotated[Tensor, Buffer("rows", fate=Fate.ZEROED)]  # and then filled with 0, 1, 2, ...
    attended: Annotated[Tensor, Buffer("rows query_size", None)]
    inner: Annotated[Tensor, Buffer("rows intermediate_size", None)]
    experts: ExpertBuffers
    routing: Routing
    mixing: MixingBuffers
    gates: GateBuffers
    relative: RelativeBuffers
    logits: Annotated[Tensor, Buffer("rows vocab_size", float32)]
    mask_copies: Annotated[Tensor, Buffer("penalised_rows mask_words")]  # so that a mask crosses the bus once
    penalised_logits: Annotated[Tensor, Buffer("penalised_rows vocab_size", float32)]

    attention_window: int = 0  # of the layers that this state is for
    has_plain_residual: bool = False  # whether every branch joins the residual stream as its last GEMM gives it

    def for_sliding_layers(self) -> "DeviceState":
        sliding = self.sliding
        return replace(
            self,
            attention_window=self.sliding_window,
            frequencies=sliding.frequencies,
            cos_sin=sliding.cos_sin,
            counts=self.counts._replace(parts=self.counts.sliding_parts),
            parts=self.parts._replace(members=sliding.members, **self.sliding_parts._asdict()),
        )

    def without_unread_rows(self) -> "DeviceState":
        return replace(self, counts=self.counts._replace(computed=self.counts.read))

    def layer_kv(self, layer: int) -> LayerKV:
        """`layer` is an index within a record."""
        page, within = divmod(layer, self.pool.shape[1])
        pages = (self.record_pages[page], self.row_pages[page]) if self.sliding_window else (None, self.rows.record)
        return LayerKV(self.pool[:, within], None if self.pool_scales is None else self.pool_scales[:, within], *pages)
