"""The sizes that the engine plans with: of a model, of a rank's part of it, and of what the engine holds."""

from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

MAMBA_CHUNK = 16  # positions from one stored state to the next
MIN_SLIDING_MARGIN = 64
MAX_DRAFT_WIDTH = 16
DRAFT_ROWS = 512  # drafts fill a tick up to this many decode rows, where the GEMMs have reached their best rate
MOST_DRAFT_ROWS = 1024  # with more slots, each can still have a block of two up to this many, which saves reads of KV
MASKS_AHEAD = 8  # the positions of a constrained slot that can have a mask at once

NO_EARLY_EXIT = "this model's convolutions read the previous tokens at the same loop, so no token can exit early"
FIXED_LOOPS = "this checkpoint was trained for exactly {} loops"

Count = TypeVar("Count", int, float, NDArray[np.signedinteger[Any]])
Amount = TypeVar("Amount", float, NDArray[np.float64])


class Passes(NamedTuple):
    """Converts between a position's loops and its passes, each of which stores one record.

    Every loop is a pass. In a model with a prelude and a coda, the prelude is one more, and comes first. The scheduler
    and the device count passes, and everything above them counts loops.
    """

    has_prelude: bool = False

    def of(self, loops: Count, positions: int = 1) -> Count:
        """`loops` may be the total of several positions."""
        return loops + self.has_prelude * positions

    def loops_in(self, passes: Count) -> Count:
        return passes - self.has_prelude


class Shard(NamedTuple):
    """One rank's place among the tensor-parallel and pipeline-parallel ranks. A stage's ranks are consecutive."""

    rank: int = 0
    tp_size: int = 1
    pp_size: int = 1

    @property
    def tp_rank(self) -> int:
        return self.rank % self.tp_size

    @property
    def pp_rank(self) -> int:
        return self.rank // self.tp_size

    @property
    def is_driver(self) -> bool:
        """Rank 0 has what stands outside the layers: the embedding, the last norm, the gate and the head."""
        return self.rank == 0

    @property
    def runs_whole_tick(self) -> bool:
        """Whether this rank ends a loop right after its own layers, which a pipeline's rank 0 cannot."""
        return self.is_driver and self.pp_size == 1


@dataclass(frozen=True, kw_only=True)
class MambaShape:
    """The Mamba-2 layers of a model. Their state belongs to a slot, in float32, and is overwritten as it goes on."""

    layers: int = 0
    heads: int = 0
    head_dim: int = 0
    groups: int = 0
    state_size: int = 0
    taps: int = 0

    @property
    def inner_size(self) -> int:
        return self.heads * self.head_dim

    @property
    def convolved_size(self) -> int:
        return self.inner_size + 2 * self.groups * self.state_size

    @property
    def input_size(self) -> int:
        """What a position gives the recurrence: the convolved channels, and a time step per head."""
        return self.convolved_size + self.heads

    @property
    def projected_size(self) -> int:
        """The gate comes first."""
        return self.inner_size + self.input_size

    @property
    def state_bytes(self) -> int:
        return 4 * self.layers * (self.taps * self.convolved_size + self.inner_size * self.state_size)

    @property
    def slot_bytes(self) -> int:
        return self.state_bytes + 4 * self.layers * MAMBA_CHUNK * self.input_size


@dataclass(frozen=True, kw_only=True)
class ExpertShape:
    """A mixture of experts: `count` MLPs with `size` channels each, of which a row runs `top_k`."""

    count: int = 0
    top_k: int = 0
    size: int = 0

    @property
    def share(self) -> float:
        """Of the experts, that one row runs."""
        return self.top_k / max(self.count, 1)

    def share_read(self, rows: Amount) -> Amount:
        """The expected share of the experts that at least one of these rows runs, if rows choose evenly."""
        share: Amount = 1 - (1 - self.share) ** rows
        return share


@dataclass(frozen=True, kw_only=True)
class MixingShape:
    """Mixed residuals: branch outputs are summed in blocks of layers, and a branch reads a mix of those sums."""

    loop_sums: int = 0
    """The sums that a loop ends with. They are the state."""
    prelude_sums: int = 0
    """Those of the prelude, with the embedding as the first. They are the second state."""
    closed_sums: int = 0
    """The most that a stage completes before its last."""
    gate_rank: int = 0
    """Of the gates through which a loop reads the previous loop's sums."""


@dataclass(frozen=True, kw_only=True)
class RelativeShape:
    """Attention whose scores get a bias by distance. A query head weighs `profiles` learned curves."""

    profiles: int = 0
    extent: int = 0
    """The most distances that have a bias in any layer."""


@dataclass(frozen=True, kw_only=True)
class SlidingShape:
    """The layers with a sliding window. A record is cut into equal pages, so that theirs can be freed on their own."""

    window: int = 0
    """The positions that a query sees, its own included."""
    layers: int = 0
    """Number of core layers with a sliding window."""
    outer_layers: int = 0
    """Number of prelude and coda layers with one."""
    full_pages: int = 1
    """A record's pages for the layers without a window. They come first."""
    sliding_pages: int = 0

    @property
    def pages(self) -> int:
        return self.full_pages + self.sliding_pages


@dataclass(frozen=True, kw_only=True)
class ModelShape:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    """Attention layers in one loop."""
    outer_layers: int = 0
    """Attention layers of a prelude and a coda, which run once per position and share one record."""
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_positions: int
    num_loops: int
    extra_loops: int = 0
    """How many more than `num_loops` a request may ask for."""
    has_fixed_loops: bool = False
    """Whether the model was trained for `num_loops` alone, so that a request cannot choose."""
    experts: ExpertShape = ExpertShape()
    mamba: MambaShape = MambaShape()
    sliding: SlidingShape = SlidingShape()
    mixing: MixingShape = MixingShape()
    relative: RelativeShape = RelativeShape()
    conv_reach: int = 0
    """The earlier positions that a short convolution reads. Each layer has one on K, V and both branches' outputs."""
    gates_attention: bool = False
    """Whether each channel of attention's output is multiplied by the sigmoid of a projection like Q."""
    has_inner_state: bool = False
    """Whether a loop carries a second state, for an inner loop."""
    prefix_lm: bool = False
    """Whether a prompt's positions attend to the whole prompt. Generated positions are causal all the same."""

    @property
    def query_size(self) -> int:
        return self.num_heads * self.head_dim

    @property
    def key_size(self) -> int:
        return self.num_kv_heads * self.head_dim

    @property
    def gate_size(self) -> int:
        return self.query_size * self.gates_attention

    @property
    def qkv_sizes(self) -> tuple[int, int, int]:
        """Attention's gate follows Q, and counts with it."""
        return self.query_size + self.gate_size, self.key_size, self.key_size

    @property
    def loop_limit(self) -> int:
        return self.num_loops + self.extra_loops

    @property
    def has_coda(self) -> bool:
        """Such a model has a prelude too, although one of the two may have no layers."""
        return self.outer_layers > 0

    @property
    def passes(self) -> Passes:
        return Passes(self.has_coda)

    @property
    def records_per_token(self) -> int:
        """Of a token that runs the default number of loops."""
        return self.passes.of(self.num_loops)

    @property
    def history_size(self) -> int:
        """What one position gives the short convolutions in one pass: their inputs in all layers."""
        layers = max(self.num_layers, self.outer_layers) * bool(self.conv_reach)
        return layers * self.layer_history_size

    @property
    def layer_history_size(self) -> int:
        channels = 2 * (self.key_size + self.hidden_size)
        return channels + -channels % 8

    def history_entries(self, draft_width: int) -> int:
        """For one slot and pass: a ring for a draft window and what that reads, and spare entries."""
        return draft_width + 2 * self.conv_reach

    def rerun_positions(self, loops: int) -> int:
        """The cached positions that must run again to restore the convolutions' history.

        K and V come from the cache, so a wrong history spreads only through the two branch outputs of each layer.
        """
        return 2 * self.conv_reach * (self.outer_layers + loops * self.num_layers)

    @property
    def exits_early(self) -> bool:
        """Whether tokens may differ in their loops. A convolution needs each earlier position at its own loop."""
        return not self.conv_reach

    @property
    def fewest_loops(self) -> int:
        """That a token can run in a request with `num_loops`."""
        return 1 if self.exits_early else self.num_loops

    @property
    def shares_prefixes(self) -> bool:
        """A Mamba layer's state is not in the records, so a cached prefix would not be enough to continue from."""
        return not self.mamba.layers


@dataclass(frozen=True, kw_only=True)
class Capacity:
    """How much one engine holds. The scheduler stays within it and the device buffers are sized by it."""

    slots: int
    positions: int
    loops: int
    """The most records that one position can hold."""
    prefill_rows: int
    """The most prefill rows in one tick."""
    records: int
    """Usable records, with ids from 1. Record 0 is scratch."""
    copies_kv: bool
    """The baseline `kv_layout="copy"`, in which a token takes a record for every loop when it starts."""
    draft_width: int = 1
    """The largest draft window: the positions that one slot can have open. It is a power of two, and 1 for none."""
    kept_logits: int = 0
    """Rows of logits that can be kept from loop to loop, for per-loop outputs and the KL rule."""
    has_prelude: bool = False
    sliding_window: int = 0
    full_pages: int = 1
    sliding_pages: int = 0
    """With a window, `records` counts whole ones. A record that has given up its sliding pages takes less room."""

    @property
    def passes(self) -> Passes:
        return Passes(self.has_prelude)

    @property
    def decode_positions(self) -> int:
        return self.slots * self.draft_width

    @property
    def masks_per_slot(self) -> int:
        return min(self.draft_width, MASKS_AHEAD)

    @property
    def decode_rows(self) -> int:
        in_pairs = min(self.slots * min(self.draft_width, 2), MOST_DRAFT_ROWS)
        return max(self.slots, in_pairs, min(self.slots, DRAFT_ROWS // MAX_DRAFT_WIDTH) * self.draft_width)

    @property
    def rows(self) -> int:
        return self.decode_rows + self.prefill_rows

    @property
    def records_per_row(self) -> int:
        """The most records that one decode row takes in one tick. It runs a prelude together with its first loop."""
        return self.loops if self.copies_kv else self.passes.of(1)

    @property
    def spare_records(self) -> int:
        """A row is offered `records_per_row` in every tick, even in the middle of a token."""
        return self.records_per_row if self.copies_kv or self.has_prelude else 0

    @property
    def pages_per_record(self) -> int:
        return self.full_pages + self.sliding_pages

    @property
    def sliding_margin(self) -> int:
        """The most positions beyond the window whose sliding pages a sequence holds, apart from a cached prompt."""
        return min(self.prefill_rows, max(self.sliding_window, MIN_SLIDING_MARGIN))

    @property
    def record_ids(self) -> int:
        """Records outside the window free their pages but keep their ids, so ids can outnumber `records`."""
        if not self.sliding_window:
            return self.records
        sequences = min(self.slots, self.records // max(self.sliding_window - 1, 1))
        most = self.records + sequences * self.positions * self.loops
        return min(most, self.records * self.pages_per_record // self.full_pages) if self.full_pages else most

    def tokens_in_pool(self, loops: int, cached: int = 0) -> int:
        """The longest prompt plus output that is sure to fit on its own. The last token has no KV.

        The first `cached` positions keep their sliding pages.
        """
        room, whole = self.records - self.spare_records, cached + self.sliding_window + self.sliding_margin
        if not self.sliding_window or room < whole * loops:
            return room // loops + 1
        if not self.full_pages:
            return max(self.positions, room // loops + 1)
        return whole + (room - whole * loops) * self.pages_per_record // (loops * self.full_pages) + 1

    @property
    def upload_positions(self) -> int:
        """The most positions whose page table entries one tick's commands can carry."""
        return max(self.positions, 2**18 // max(self.loops, 4))
