"""The end of a tick: which tokens are final, which draft tokens are accepted, and which positions start."""

import triton
import triton.language as tl

from loopserve.ops.state import Counts, DecodePositions, DeviceState, Rows, Slots, TickReport
from loopserve.ops.triton.launch import Pointer, Value, launch
from loopserve.ops.triton.slots import READ, REJECTED, RESULT_WORDS, SAMPLE, STOP_WIDTH


@triton.jit
def _note_draft(decode: DecodePositions, hidden_row: Value, token: Value, loops: Value) -> Value:
    """Store the position's prediction, and return the loop after which it first predicted this token."""
    since = tl.where(tl.load(decode.draft + hidden_row) == token, tl.load(decode.drafted_at + hidden_row), loops)
    tl.debug_barrier()
    tl.store(decode.draft + hidden_row, token)
    tl.store(decode.drafted_at + hidden_row, since)
    return since


@triton.jit
def _start_position(decode: DecodePositions, hidden_row: Value, token: Value) -> None:
    tl.store(decode.token + hidden_row, token)
    tl.store(decode.depth + hidden_row, 0)
    tl.store(decode.survival + hidden_row, 1.0)
    tl.store(decode.since_rule + hidden_row, 0)
    tl.store(decode.exited + hidden_row, 0)
    tl.store(decode.draft + hidden_row, -1)
    tl.store(decode.drafted_at + hidden_row, 0)


@triton.jit(do_not_specialize=["positions"])
def _accept_tokens(
    counts: Counts,
    rows: Rows,
    slots: Slots,
    decode: DecodePositions,
    report: TickReport,
    stops: Pointer,
    history: Pointer,
    positions: Value,
    DRAFT_WIDTH: tl.constexpr,
) -> None:
    """The program of a draft window's first logit row verifies the window. A prompt's last row is a window of 1."""
    decoding, decode_seqs = tl.load(counts.decoding), tl.load(counts.decode_seqs)
    has_logits = tl.program_id(0) < tl.load(report.logit_rows)
    row = tl.load(report.row + tl.program_id(0) * RESULT_WORDS, has_logits, 0)
    task = tl.load(rows.task + row, has_logits, READ)
    if ((row < decode_seqs) & (task != READ)) | ((row >= decoding) & (task == SAMPLE)):
        slot, position, is_decode = tl.load(rows.slot + row), tl.load(rows.position + row), row < decoding
        remaining, first = tl.where(is_decode, tl.load(slots.open_positions + slot), 1), position
        token, accepted = tl.zeros((), tl.int32), tl.full((), True, tl.int1)
        while accepted:
            at = tl.load(rows.logit_row + row) * RESULT_WORDS
            token, final = tl.load(report.token + at), (position == first) & (tl.load(rows.task + row) == SAMPLE)
            if is_decode:
                since = _note_draft(decode, tl.load(rows.hidden_row + row), token, tl.load(report.loops_run + at))
                tl.store(report.outcomes + row, since, final)
            row, position, remaining, first = row + decode_seqs, position + 1, remaining - 1, first + final.to(tl.int32)
            accepted = (remaining > 0) & (tl.load(decode.token + slot * DRAFT_WIDTH + position % DRAFT_WIDTH) == token)
        for behind in range(remaining):
            tl.store(report.outcomes + row + behind * decode_seqs, REJECTED)

        entry = tl.arange(0, STOP_WIDTH)
        stop = tl.load(stops + slot * STOP_WIDTH + entry, entry < tl.load(slots.stop_count + slot), -1)
        goes_on = (tl.sum((stop == token).to(tl.int32)) == 0) | (position < tl.load(slots.forced_end + slot))
        continues = goes_on & (position < tl.load(slots.last_position + slot))
        starts = continues & ((position == first) | ((position - first) * decode_seqs < decoding))
        tl.debug_barrier()
        tl.store(slots.open_positions + slot, position - first + starts.to(tl.int32))
        tl.store(slots.position + slot, first)
        if starts:
            tl.store(history + slot * positions + position, token)
            _start_position(decode, slot * DRAFT_WIDTH + position % DRAFT_WIDTH, token)


def accept_tokens(state: DeviceState) -> None:
    operands = state.counts, state.rows, state.slots, state.decode, state.report, state.stops, state.history
    launch(
        _accept_tokens,
        (state.bucket.rows,),
        *operands,
        state.history.shape[1],
        DRAFT_WIDTH=state.draft_width,
        num_warps=1,
    )
