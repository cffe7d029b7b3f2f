"""The device state that every operation works on. Both sets of operations take these same views.

The rows of a tick come in three runs:

    live rows      those of the decoding slots; the device knows their token, position and depth
    rebuilt rows   earlier outputs whose KV is computed again; the host knows everything about them
    prompt rows    likewise

The first two runs use decode attention and the third prompt attention. Depths count from 0 here, and a prelude counts
as a loop.

A slot decodes a *wave* of consecutive positions. The first, its *front*, has a final token. Each of the others runs on
the token that the one before it would give if it ended now, and is at least one loop behind it. The live rows are the
fronts of all slots, then the second positions in the same order, and so on.

A row that has left the loop may *park*: it does nothing until the coda next runs, or the rows before it have ended.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from torch import Tensor


class ExitRule(IntEnum):
    """When a token may leave the loop, given `DeviceState.gate`."""

    NONE = 0
    GATE = 1  # 1 - prod(1 - sigmoid(gate)) over its loops reaches the threshold, which must be below 1
    STATE_CHANGE = 2  # gate is below the threshold


class Stage(IntEnum):
    PRELUDE = 0
    CORE = 1
    CODA = 2


class Slots(NamedTuple):
    """One int32 or float32 word per slot and field."""

    running: Tensor  # the positions in its wave, or 0 if it has stopped
    position: Tensor  # of its front
    last_position: Tensor  # a token that lands here ends the sample
    stop_count: Tensor
    threshold: Tensor
    min_loops: Tensor
    max_loops: Tensor
    delay: Tensor
    trace_end: Tensor  # positions below this replay the trace
    inverse_temperature: Tensor  # 1 / temperature, or 0 for greedy
    min_p_cutoff: Tensor  # min-p, as the lowest logit that stays, relative to the highest
    top_k: Tensor
    top_p: Tensor
    has_penalties: Tensor  # whether it has a penalty or a bias; only then does `history` hold the prompt
    prompt_length: Tensor
    repetition: Tensor
    frequency: Tensor
    presence: Tensor
    bias_count: Tensor
    key_low: Tensor
    key_high: Tensor
    logprobs: Tensor
    prompt_logprobs: Tensor


class Windows(NamedTuple):
    """One word per field and *home*, which is `slot * window + position % window`."""

    token: Tensor
    depth: Tensor
    survival: Tensor  # the product of (1 - hazard) over this token's loops
    since_rule: Tensor  # loops since the exit rule first held, that one included
    exited: Tensor  # whether this token has run its last loop
    draft: Tensor  # its latest answer for the next token, or -1
    drafted_at: Tensor  # the loop after which it first gave that answer


FRESH_POSITION = {"depth": 0, "survival": 1, "since_rule": 0, "exited": 0, "draft": -1, "drafted_at": 0}

FLOAT_FIELDS = frozenset(
    {"survival", "threshold", "inverse_temperature", "min_p_cutoff", "top_p", "repetition", "frequency", "presence"}
)


class Counts(NamedTuple):
    """Scalars. Kernels take their sizes from here, so one graph serves any batch within its bucket."""

    decoding: Tensor
    prompt_start: Tensor  # live and rebuilt rows
    scheduled: Tensor  # all rows
    tiles: Tensor
    computed: Tensor  # `listed`, less any live rows at the end that have no position
    parts: Tensor
    runs: Tensor
    prompt_run_start: Tensor
    waited: Tensor  # rows that have parked since the last coda, added up over the ticks
    decode_seqs: Tensor  # the live slots


class Rows(NamedTuple):
    """One word per row and field. The host sends `slot` for a live row, and up to `target` for the others."""

    slot: Tensor
    position: (
        Tensor  # -1 if a live row has nothing to compute; `decide_exits` gives a parked row its position and home back
    )
    depth: Tensor
    token: Tensor
    hidden_row: Tensor  # its row of `hidden`
    exited: Tensor
    last: Tensor  # whether this is the position's last loop
    ends: Tensor  # whether the position is done after this tick, coda and all
    task: Tensor  # a code from loopserve.tasks
    target: Tensor  # the token to score
    record: Tensor
    table_start: Tensor  # where table[slot, depth] starts
    logit_row: Tensor  # its number among the picks, if it has a task
    penalised_row: Tensor  # its row of `adjusted`
    stage_row: Tensor  # in the tick's list: the row's index in the stage's list
    tick_row: Tensor  # in a stage's list: the row's index in the tick's list
    tile_start: Tensor  # by prompt tile: its first row
    tile_rows: Tensor


class Report(NamedTuple):
    """What a tick tells the host. From `row` on, the fields are strided by PICK_WORDS, one entry per pick.

    A pick is a row that went through the head.
    """

    logit_rows: Tensor
    loops: Tensor  # by live row: the loop it ran, from 1; minus its last loop if it was parked; 0 if it was empty
    used: Tensor  # by live row: records taken from its grant
    outcomes: Tensor  # by live row: a code from loopserve.tasks
    row: Tensor
    token: Tensor
    rank: Tensor
    depth: Tensor  # the loops that a live row's position ran
    logprob: Tensor  # NaN if a logit was not finite
    top_tokens: Tensor
    top_logprobs: Tensor


class Parts(NamedTuple):
    """The work list of decode attention, and the space in which a row's parts meet."""

    row: Tensor
    order: Tensor  # its place within its row
    length: Tensor  # its row's, like the plane; copied here to save the attention a dependent read
    table_start: Tensor
    output: Tensor  # [part, head, channel], float32
    weight: Tensor  # [part, head], the log2 of the part's softmax mass
    arrived: Tensor  # [row, KV head], zero between kernels
    dealt: Tensor  # the tasks that blocks have asked for, likewise
    upcoming: Tensor  # the first MIN_SPAN records of UPCOMING_PARTS parts, or -1: a hint for the product before


class MambaBuffers(NamedTuple):
    """The buffers of Mamba-2 layers, which are empty in other models."""

    runs: Tensor  # where each run of one slot's rows starts, and where the last one ends
    conv_states: Tensor  # [slot, layer, position modulo taps, channel]: the latest inputs of the convolution
    ssm_states: Tensor  # [slot, layer, head, channel, state]
    projected: Tensor  # [row, gate | x | B | C | time step], float32; kernels work on it in place
    gated: Tensor  # [row, heads * head_dim]


class Bucket(NamedTuple):
    """The key of a graph."""

    rows: int
    prompts: bool


@dataclass(frozen=True)
class DeviceState:
    bucket: Bucket
    copies_kv: bool
    has_coda: bool
    processed_logprobs: bool
    seed: int
    window: int  # the most positions in a slot's wave

    counts: Counts
    slots: Slots
    windows: Windows
    rows: Rows
    stage_counts: Counts  # of the rows that `select_stage` has listed
    stage_rows: Rows
    new_records: Tensor  # [live row, grant width]
    stops: Tensor  # [slot, STOP_WIDTH]
    bias_tokens: Tensor  # [slot, MAX_LOGIT_BIAS]
    bias_values: Tensor
    history: Tensor  # [slot, position] -> token
    trace: Tensor  # [slot, position] -> loops
    page_table: Tensor  # [slot, depth, position] -> record
    report: Report
    parts: Parts
    mamba: MambaBuffers

    pool: Tensor  # [record, layer, K or V, KV head, channel]
    hidden: Tensor  # float32 state between loops: one row per home, a scratch row, one per scripted row
    adapter_input: (
        Tensor  # [row, 2 * hidden]: with a prelude, `hidden` has its output after the state, and this is a copy
    )
    frequencies: Tensor  # [head_dim / 2], float32
    cos_sin: Tensor  # [row, cos or sin, head_dim / 2], float32
    gate: Tensor  # [row], float32
    residual: Tensor  # [row, hidden], float32
    normed: Tensor  # [row, hidden]
    branch: Tensor  # [split, row, hidden], float32: the output of a branch, which kernels may leave as partial sums
    query: Tensor  # [row, heads * head_dim]
    attended: Tensor  # [row, heads * head_dim]
    inner: Tensor  # [row, intermediate]
    logits: Tensor  # [pick, vocabulary], float32
    penalised_logits: Tensor  # [slot or guessed row, vocabulary], float32: the logits after bias and penalties
