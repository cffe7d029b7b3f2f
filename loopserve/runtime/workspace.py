"""Every device buffer other than weights and KV, and what becomes of each across a suspend.

restored, for slots in use    slots, waves, stop tokens, biases, histories, traces, tables, hidden and Mamba states
initialised again             counts, the message turn, attention's counters, gate logits, RoPE frequencies
written before it is read     rows, grants, work lists, the report, all activations, the staging buffer
"""

from collections.abc import Iterator, Sequence
from math import prod

import torch
from torch import Tensor

from loopserve.config import Capacity, ModelShape
from loopserve.errors import ConfigError
from loopserve.models.placer import Allocate
from loopserve.ops import state
from loopserve.ops.state import Batch, Bucket, Counts, Mixer, Parts, Report, Rows, Slots, Waves
from loopserve.params import MAX_LOGIT_BIAS, MAX_LOGPROBS

STAGING_BYTES = 64 * 2**20
STAGING_RECORDS = 512


def report_head(capacity: Capacity) -> int:
    """Words of the report before its picks."""
    return 1 + 3 * capacity.live_rows


def view_report(words: Tensor, capacity: Capacity) -> Report:
    loops, used, fates = words[1 : report_head(capacity)].view(3, -1)
    picks = words[report_head(capacity) :].view(-1, state.PICK_WORDS)
    floats = picks.view(torch.float32)
    row, token, rank, depth = picks.T[:4]
    top_tokens, top_logprobs = picks[:, 5 : 5 + MAX_LOGPROBS], floats[:, 5 + MAX_LOGPROBS :]
    return Report(words[0], loops, used, fates, row, token, rank, depth, floats[:, 4], top_tokens, top_logprobs)


def message_words(capacity: Capacity) -> int:
    """The size of the largest message of commands."""
    per_slot = len(Slots._fields) + len(Waves._fields) + state.STOP_WIDTH + 2 * MAX_LOGIT_BIAS
    per_row = len(Rows._fields) + capacity.grant_width
    uploads = capacity.upload_positions * (capacity.loops + 2)
    return 1 + 2 * (len(Counts._fields) + capacity.slots * per_slot + capacity.rows * per_row + uploads)


class Workspace:
    def __init__(self, allocate: Allocate, shape: ModelShape, capacity: Capacity, dtype: torch.dtype) -> None:
        self._capacity, self._has_coda = capacity, bool(shape.prelude)
        slots, rows = capacity.slots, capacity.rows
        pitch = -(-rows // 4) * 4, -(-slots // 4) * 4  # keeps each field 16-byte aligned
        shapes = [
            (2, len(Counts._fields), 4),
            (2, len(Rows._fields), pitch[0]),
            (len(Slots._fields), pitch[1]),
            (len(Waves._fields), pitch[1] * capacity.wave),
            (pitch[0], capacity.grant_width),
            (slots, state.STOP_WIDTH),
            (2, slots, MAX_LOGIT_BIAS),
            (2, pitch[1], capacity.positions),
            (slots, capacity.loops, capacity.positions),
        ]
        sizes = list(map(prod, shapes))
        if sum(sizes) >= 2**31:
            raise ConfigError("the record tables would pass 2^31 entries: lower max_num_seqs or max_model_len")
        self.words = allocate((sum(sizes),), torch.int32)
        """All that the host writes to, so that a command is an address and a value."""
        views = [part.view(size) for part, size in zip(self.words.split(sizes), shapes, strict=True)]
        self._counts, self._rows, self._slots, self._waves = views[:4]
        self._grants, self._stops, self._biases, self._lines, self._table = views[4:]
        self.turn = allocate((1,), torch.int32)
        self.inbox = allocate((1, message_words(capacity)), torch.int32)
        self.outbox = allocate((report_head(capacity) + rows * state.PICK_WORDS,), torch.int32)
        record = prod(shape.record_shape)
        staged = max(1, min(STAGING_BYTES // (record * dtype.itemsize), STAGING_RECORDS))
        self.staging = allocate((staged, record), dtype)

        parts = rows * min(state.MAX_PARTS, -(-capacity.positions // state.MIN_SPAN))
        self._parts = Parts(
            row=allocate((parts,), torch.int32),
            order=allocate((parts,), torch.int32),
            length=allocate((parts,), torch.int32),
            plane=allocate((parts,), torch.int32),
            output=allocate((parts, shape.num_heads, shape.head_dim), torch.float32),
            weight=allocate((parts, shape.num_heads), torch.float32),
            arrived=allocate((rows, shape.num_kv_heads), torch.int32),
            dealt=allocate((1,), torch.int32),
            upcoming=allocate((state.UPCOMING_PARTS * state.MIN_SPAN,), torch.int32),
        )
        mixer = shape.mixer
        self._mixer = Mixer(
            runs=allocate((rows + 1,), torch.int32),
            windows=allocate((slots, mixer.layers, mixer.taps, mixer.convolved_size), torch.float32),
            states=allocate((slots, mixer.layers, mixer.heads, mixer.head_dim, mixer.state_size), torch.float32),
            projected=allocate((rows, mixer.projected_size), torch.float32),
            gated=allocate((rows, mixer.inner_size), dtype),
        )
        states = capacity.homes + 1 + capacity.script_rows
        self._floats = {
            "hidden": allocate((states, shape.hidden_size * (1 + shape.prelude)), torch.float32),
            "recalled": allocate((rows, 2 * shape.hidden_size * shape.prelude), dtype),
            "frequencies": allocate((shape.head_dim // 2,), torch.float32),
            "turns": allocate((rows, 2, shape.head_dim // 2), torch.float32),
            "gate": allocate((rows,), torch.float32),
            "residual": allocate((rows, shape.hidden_size), torch.float32),
            "normed": allocate((rows, shape.hidden_size), dtype),
            "branch": allocate((state.MAX_SPLITS, rows, shape.hidden_size), torch.float32),
            "query": allocate((rows, shape.query_size), dtype),
            "attended": allocate((rows, shape.query_size), dtype),
            "inner": allocate((rows, shape.intermediate_size), dtype),
            "logits": allocate((rows, shape.vocab_size), torch.float32),
            "adjusted": allocate((slots + capacity.guess_rows, shape.vocab_size), torch.float32),
        }

    def batch(self, pool: Tensor, processed_logprobs: bool, seed: int = 0) -> Batch:
        def typed(names: Sequence[str], fields: Tensor) -> Iterator[Tensor]:
            for name, words in zip(names, fields, strict=True):
                yield words.view(torch.float32) if name in state.FLOAT_FIELDS else words

        return Batch(
            bucket=Bucket(self._capacity.rows, prompts=True),
            copies_kv=self._capacity.copies_kv,
            has_coda=self._has_coda,
            processed_logprobs=processed_logprobs,
            seed=seed,
            wave=self._capacity.wave,
            counts=Counts(*self._counts[0, :, 0]),
            slots=Slots(*typed(Slots._fields, self._slots)),
            waves=Waves(*typed(Waves._fields, self._waves)),
            rows=Rows(*self._rows[0]),
            stage_counts=Counts(*self._counts[1, :, 0]),
            stage_rows=Rows(*self._rows[1]),
            grants=self._grants,
            stops=self._stops,
            bias_tokens=self._biases[0],
            bias_values=self._biases[1].view(torch.float32),
            history=self._lines[0],
            trace=self._lines[1],
            table=self._table,
            report=view_report(self.outbox, self._capacity),
            parts=self._parts,
            mixer=self._mixer,
            pool=pool,
            **self._floats,
        )

    def initialise(self, frequencies: Tensor) -> None:
        for buffer in (self._counts, self.turn, self._parts.arrived, self._parts.dealt, self._floats["gate"]):
            buffer.zero_()
        self._floats["frequencies"].copy_(frequencies)

    def slot_state(self) -> list[Tensor]:
        """What `open_rows` reads that ticks have changed, and the host's commands do not tell."""
        return [self._slots, self._waves]

    def row_state(self) -> list[Tensor]:
        """What commands and `open_rows` leave for the rest of a tick."""
        return [self._counts[0], self._rows[0], self.outbox[1 : report_head(self._capacity)]]

    def lasting(self, lengths: dict[int, int], script_rows: int) -> Iterator[Tensor]:
        """The views that carry requests from tick to tick, given the positions that each slot in use can reach."""
        if lengths:
            yield from (
                self._slots,
                self._waves,
                self._stops,
                self._biases,
                self._floats["hidden"][: self._capacity.homes + 1 + script_rows],
            )
        for slot, length in lengths.items():
            yield from (self._lines[:, slot, :length], self._table[slot, :, :length])
            if self._mixer.states.numel():
                yield from (self._mixer.windows[slot], self._mixer.states[slot])
