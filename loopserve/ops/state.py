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

from loopserve.params import MAX_LOGPROBS, MAX_STOP_TOKEN_IDS

SCRATCH_RECORD = 0
STOP_WIDTH = 2 * MAX_STOP_TOKEN_IDS  # a request's stop tokens and the checkpoint's
PICK_WORDS = 5 + 2 * MAX_LOGPROBS
PROMPT_TILE = 64  # query rows of one prompt attention program

# A decode row is split into parts by its own length alone, so its sums have one order in every batch.
MAX_PARTS = 16
MIN_SPAN = 256
UPCOMING_PARTS = 8

MAX_SPLITS = 4  # of the product that ends a branch
FIRST_STATE_CUT = 3  # standard deviations


class ExitRule(IntEnum):
    """When a token may leave the loop, given `Batch.gate`."""

    NONE = 0
    HAZARD = 1  # 1 - prod(1 - sigmoid(gate)) over its loops reaches the threshold, which must be below 1
    CHANGE = 2  # gate is below the threshold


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
    coldness: Tensor  # 1 / temperature, or 0 for greedy
    floor: Tensor  # min-p, as the lowest logit that stays, relative to the highest
    top_k: Tensor
    top_p: Tensor
    adjusts: Tensor  # whether it has a penalty or a bias; only then does `history` hold the prompt
    prompt_length: Tensor
    repetition: Tensor
    frequency: Tensor
    presence: Tensor
    bias_count: Tensor
    key_low: Tensor
    key_high: Tensor
    logprobs: Tensor
    prompt_logprobs: Tensor


class Waves(NamedTuple):
    """One word per field and *home*, which is `slot * wave + position % wave`."""

    token: Tensor
    depth: Tensor
    survival: Tensor  # the product of (1 - hazard) over this token's loops
    held: Tensor  # loops since the exit rule first held, that one included
    left: Tensor  # whether this token has run its last loop
    guess: Tensor  # its latest answer for the next token, or -1
    guessed_at: Tensor  # the loop after which it first gave that answer


FRESH_POSITION = {"depth": 0, "survival": 1, "held": 0, "left": 0, "guess": -1, "guessed_at": 0}

FLOAT_FIELDS = frozenset({"survival", "threshold", "coldness", "floor", "top_p", "repetition", "frequency", "presence"})


class Counts(NamedTuple):
    """Scalars. Kernels take their sizes from here, so one graph serves any batch within its bucket."""

    live: Tensor
    stepped: Tensor  # live and rebuilt rows
    listed: Tensor  # all rows
    tiles: Tensor
    computed: Tensor  # `listed`, less any live rows at the end that have no position
    parts: Tensor
    runs: Tensor
    stepped_runs: Tensor
    waited: Tensor  # rows that have parked since the last coda, added up over the ticks
    fronts: Tensor  # the live slots


class Rows(NamedTuple):
    """One word per row and field. The host sends `slot` for a live row, and up to `target` for the others."""

    slot: Tensor
    position: Tensor  # -1 if a live row has nothing to compute; `decide` gives a parked row its position and home back
    depth: Tensor
    token: Tensor
    home: Tensor  # its row of `hidden`
    parked: Tensor
    last: Tensor  # whether this is the position's last loop
    ends: Tensor  # whether the position is done after this tick, coda and all
    task: Tensor  # a code from loopserve.tasks
    target: Tensor  # the token to score
    record: Tensor
    plane: Tensor  # where table[slot, depth] starts
    pick: Tensor  # its number among the picks, if it has a task
    adjusted: Tensor  # its row of `adjusted`
    twin: Tensor  # between the tick's rows and a stage's: the same row's number in the other list
    tile_start: Tensor  # by prompt tile: its first row
    tile_rows: Tensor


class Report(NamedTuple):
    """What a tick tells the host. From `row` on, the fields are strided by PICK_WORDS, one entry per pick.

    A pick is a row that went through the head.
    """

    picks: Tensor
    loops: Tensor  # by live row: the loop it ran, from 1; minus its last loop if it was parked; 0 if it was empty
    used: Tensor  # by live row: records taken from its grant
    fates: Tensor  # by live row: a code from loopserve.tasks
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
    plane: Tensor
    output: Tensor  # [part, head, channel], float32
    weight: Tensor  # [part, head], the log2 of the part's softmax mass
    arrived: Tensor  # [row, KV head], zero between kernels
    dealt: Tensor  # the tasks that blocks have asked for, likewise
    upcoming: Tensor  # the first MIN_SPAN records of UPCOMING_PARTS parts, or -1: a hint for the product before


class Mixer(NamedTuple):
    """The buffers of Mamba-2 layers, which are empty in other models."""

    runs: Tensor  # where each run of one slot's rows starts, and where the last one ends
    windows: Tensor  # [slot, layer, position modulo taps, channel]: the latest inputs of the convolution
    states: Tensor  # [slot, layer, head, channel, state]
    projected: Tensor  # [row, gate | x | B | C | time step], float32; kernels work on it in place
    gated: Tensor  # [row, heads * head_dim]


class Bucket(NamedTuple):
    """The key of a graph."""

    rows: int
    prompts: bool


@dataclass(frozen=True)
class Batch:
    bucket: Bucket
    copies_kv: bool
    has_coda: bool
    processed_logprobs: bool
    seed: int
    wave: int  # the most positions in a slot's wave

    counts: Counts
    slots: Slots
    waves: Waves
    rows: Rows
    stage_counts: Counts  # of the rows that `select` has listed
    stage_rows: Rows
    grants: Tensor  # [live row, grant width]
    stops: Tensor  # [slot, STOP_WIDTH]
    bias_tokens: Tensor  # [slot, MAX_LOGIT_BIAS]
    bias_values: Tensor
    history: Tensor  # [slot, position] -> token
    trace: Tensor  # [slot, position] -> loops
    table: Tensor  # [slot, depth, position] -> record
    report: Report
    parts: Parts
    mixer: Mixer

    pool: Tensor  # [record, layer, K or V, KV head, channel]
    hidden: Tensor  # float32 state between loops: one row per home, a scratch row, one per scripted row
    recalled: Tensor  # [row, 2 * hidden]: with a prelude, `hidden` has its output after the state, and this is a copy
    frequencies: Tensor  # [head_dim / 2], float32
    turns: Tensor  # [row, cos or sin, head_dim / 2], float32
    gate: Tensor  # [row], float32
    residual: Tensor  # [row, hidden], float32
    normed: Tensor  # [row, hidden]
    branch: Tensor  # [split, row, hidden], float32: the output of a branch, which kernels may leave as partial sums
    query: Tensor  # [row, heads * head_dim]
    attended: Tensor  # [row, heads * head_dim]
    inner: Tensor  # [row, intermediate]
    logits: Tensor  # [pick, vocabulary], float32
    adjusted: Tensor  # [slot or guessed row, vocabulary], float32: the logits after bias and penalties
