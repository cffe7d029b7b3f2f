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
from loopserve.ops import limits
from loopserve.ops.state import (
    FLOAT_FIELDS,
    Bucket,
    Counts,
    DeviceState,
    MambaBuffers,
    Parts,
    Report,
    Rows,
    Slots,
    Windows,
)
from loopserve.params import MAX_LOGIT_BIAS, MAX_LOGPROBS

STAGING_BYTES = 64 * 2**20
STAGING_RECORDS = 512


def report_head(capacity: Capacity) -> int:
    """Words of the report before its picks."""
    return 1 + 3 * capacity.decode_rows


def view_report(words: Tensor, capacity: Capacity) -> Report:
    loops, used, outcomes = words[1 : report_head(capacity)].view(3, -1)
    logit_rows = words[report_head(capacity) :].view(-1, limits.RESULT_WORDS)
    floats = logit_rows.view(torch.float32)
    row, token, rank, depth = logit_rows.T[:4]
    top_tokens, top_logprobs = logit_rows[:, 5 : 5 + MAX_LOGPROBS], floats[:, 5 + MAX_LOGPROBS :]
    return Report(words[0], loops, used, outcomes, row, token, rank, depth, floats[:, 4], top_tokens, top_logprobs)


def message_words(capacity: Capacity) -> int:
    """The size of the largest message of commands."""
    per_slot = len(Slots._fields) + len(Windows._fields) + limits.STOP_WIDTH + 2 * MAX_LOGIT_BIAS
    per_row = len(Rows._fields) + capacity.records_per_row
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
            (len(Windows._fields), pitch[1] * capacity.window),
            (pitch[0], capacity.records_per_row),
            (slots, limits.STOP_WIDTH),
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
        self._counts, self._rows, self._slots, self._windows = views[:4]
        self._grants, self._stops, self._biases, self._lines, self._page_table = views[4:]
        self.turn = allocate((1,), torch.int32)
        self.inbox = allocate((1, message_words(capacity)), torch.int32)
        self.outbox = allocate((report_head(capacity) + rows * limits.RESULT_WORDS,), torch.int32)
        record = prod(shape.record_shape)
        staged = max(1, min(STAGING_BYTES // (record * dtype.itemsize), STAGING_RECORDS))
        self.staging = allocate((staged, record), dtype)

        parts = rows * min(limits.MAX_PARTS, -(-capacity.positions // limits.MIN_SPAN))
        self._parts = Parts(
            row=allocate((parts,), torch.int32),
            order=allocate((parts,), torch.int32),
            length=allocate((parts,), torch.int32),
            table_start=allocate((parts,), torch.int32),
            output=allocate((parts, shape.num_heads, shape.head_dim), torch.float32),
            weight=allocate((parts, shape.num_heads), torch.float32),
            arrived=allocate((rows, shape.num_kv_heads), torch.int32),
            dealt=allocate((1,), torch.int32),
            upcoming=allocate((limits.UPCOMING_PARTS * limits.MIN_SPAN,), torch.int32),
        )
        mamba = shape.mamba
        self._mamba_shape = MambaBuffers(
            runs=allocate((rows + 1,), torch.int32),
            conv_states=allocate((slots, mamba.layers, mamba.taps, mamba.convolved_size), torch.float32),
            ssm_states=allocate((slots, mamba.layers, mamba.heads, mamba.head_dim, mamba.state_size), torch.float32),
            projected=allocate((rows, mamba.projected_size), torch.float32),
            gated=allocate((rows, mamba.inner_size), dtype),
        )
        states = capacity.decode_positions + 1 + capacity.prefill_rows
        self._floats = {
            "hidden": allocate((states, shape.hidden_size * (1 + shape.prelude)), torch.float32),
            "adapter_input": allocate((rows, 2 * shape.hidden_size * shape.prelude), dtype),
            "frequencies": allocate((shape.head_dim // 2,), torch.float32),
            "cos_sin": allocate((rows, 2, shape.head_dim // 2), torch.float32),
            "gate": allocate((rows,), torch.float32),
            "residual": allocate((rows, shape.hidden_size), torch.float32),
            "normed": allocate((rows, shape.hidden_size), dtype),
            "branch": allocate((limits.MAX_SPLITS, rows, shape.hidden_size), torch.float32),
            "query": allocate((rows, shape.query_size), dtype),
            "attended": allocate((rows, shape.query_size), dtype),
            "inner": allocate((rows, shape.intermediate_size), dtype),
            "logits": allocate((rows, shape.vocab_size), torch.float32),
            "penalised_logits": allocate((slots + capacity.draft_rows, shape.vocab_size), torch.float32),
        }

    def state(self, pool: Tensor, processed_logprobs: bool, seed: int = 0) -> DeviceState:
        def typed(names: Sequence[str], fields: Tensor) -> Iterator[Tensor]:
            for name, words in zip(names, fields, strict=True):
                yield words.view(torch.float32) if name in FLOAT_FIELDS else words

        return DeviceState(
            bucket=Bucket(self._capacity.rows, prompts=True),
            copies_kv=self._capacity.copies_kv,
            has_coda=self._has_coda,
            processed_logprobs=processed_logprobs,
            seed=seed,
            window=self._capacity.window,
            counts=Counts(*self._counts[0, :, 0]),
            slots=Slots(*typed(Slots._fields, self._slots)),
            windows=Windows(*typed(Windows._fields, self._windows)),
            rows=Rows(*self._rows[0]),
            stage_counts=Counts(*self._counts[1, :, 0]),
            stage_rows=Rows(*self._rows[1]),
            new_records=self._grants,
            stops=self._stops,
            bias_tokens=self._biases[0],
            bias_values=self._biases[1].view(torch.float32),
            history=self._lines[0],
            trace=self._lines[1],
            page_table=self._page_table,
            report=view_report(self.outbox, self._capacity),
            parts=self._parts,
            mamba=self._mamba_shape,
            pool=pool,
            **self._floats,
        )

    def initialise(self, frequencies: Tensor) -> None:
        for buffer in (self._counts, self.turn, self._parts.arrived, self._parts.dealt, self._floats["gate"]):
            buffer.zero_()
        self._floats["frequencies"].copy_(frequencies)

    def slot_state(self) -> list[Tensor]:
        """What `prepare_rows` reads that ticks have changed, and the host's commands do not tell."""
        return [self._slots, self._windows]

    def row_state(self) -> list[Tensor]:
        """What commands and `prepare_rows` leave for the rest of a tick."""
        return [self._counts[0], self._rows[0], self.outbox[1 : report_head(self._capacity)]]

    def lasting(self, lengths: dict[int, int], prefill_rows: int) -> Iterator[Tensor]:
        """The views that carry requests from tick to tick, given the positions that each slot in use can reach."""
        if lengths:
            yield from (
                self._slots,
                self._windows,
                self._stops,
                self._biases,
                self._floats["hidden"][: self._capacity.decode_positions + 1 + prefill_rows],
            )
        for slot, length in lengths.items():
            yield from (self._lines[:, slot, :length], self._page_table[slot, :, :length])
            if self._mamba_shape.ssm_states.numel():
                yield from (self._mamba_shape.conv_states[slot], self._mamba_shape.ssm_states[slot])
