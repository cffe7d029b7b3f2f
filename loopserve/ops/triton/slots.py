"""The bookkeeping of a tick: rows and slots."""

import triton
import triton.language as tl

from loopserve.ops import limits
from loopserve.ops.state import Counts, DecodePositions, DeviceState, Rows, Slots, TickReport
from loopserve.ops.triton.blocks import give_out_rows
from loopserve.ops.triton.launch import Pointer, Value, launch
from loopserve.planning import plan

NOTHING = tl.constexpr(plan.NOTHING)
SAMPLE = tl.constexpr(plan.SAMPLE)
SCORE = tl.constexpr(plan.SCORE)
DRAFT = tl.constexpr(plan.DRAFT)
READ = tl.constexpr(plan.READ)
RESULT_WORDS = tl.constexpr(limits.RESULT_WORDS)
SCRATCH_RECORD = tl.constexpr(limits.SCRATCH_RECORD)
STOP_WIDTH = tl.constexpr(limits.STOP_WIDTH)
BLOCK = tl.constexpr(256)


@triton.jit(do_not_specialize=["slot_count", "loops", "positions"])
def _prepare_rows(
    counts: Counts,
    rows: Rows,
    slots: Slots,
    decode: DecodePositions,
    report: TickReport,
    new_records: Pointer,
    page_table: Pointer,
    slot_count: Value,
    loops: Value,
    positions: Value,
    COPIES: tl.constexpr,
    PRELUDE: tl.constexpr,
    DRAFT_WIDTH: tl.constexpr,
) -> None:
    decoding, scheduled, computed = tl.load(counts.decoding), tl.load(counts.scheduled), 0
    if DRAFT_WIDTH > 1:
        given = give_out_rows(counts, rows, slots, decode, report, DRAFT_WIDTH)
    for start in range(0, scheduled, BLOCK):
        row = start + tl.arange(0, BLOCK)
        is_decode, is_prefill = row < decoding, (row >= decoding) & (row < scheduled)
        if DRAFT_WIDTH > 1:
            slot = tl.load(rows.slot + row, (row < given) | is_prefill, 0)
            place = tl.load(rows.position + row, row < given, DRAFT_WIDTH)
            places = tl.load(rows.places + row, row < given, 0)
        else:
            slot = tl.load(rows.decode_slot + row, is_decode, 0) + tl.load(rows.slot + row, is_prefill, 0)
            place, places = 0, 1
        present = is_decode & (place < tl.load(slots.open_positions + slot, is_decode, 0))
        position = tl.where(present, tl.load(slots.position + slot, present, 0) + place, 0)
        tl.store(rows.slot + row, slot, is_decode)
        tl.store(rows.places + row, tl.where(present, places, 0), is_decode)
        tl.store(report.slot + row, slot, is_decode)
        tl.store(report.position + row, position, is_decode)
        hidden_row = slot * DRAFT_WIDTH + position % DRAFT_WIDTH
        depth = tl.where(
            present, tl.load(decode.depth + hidden_row, present, 0), tl.load(rows.depth + row, is_prefill, 0)
        )
        exited = tl.load(decode.exited + hidden_row, present, 0) | tl.load(rows.exited + row, is_prefill, 0)
        running = present & (exited == 0)
        position = tl.where(running, position, tl.load(rows.position + row, is_prefill, -1))
        tl.store(rows.position + row, position, is_decode)
        tl.store(rows.token + row, tl.load(decode.token + hidden_row, present, 0), is_decode)
        tl.store(rows.hidden_row + row, tl.where(running, hidden_row, slot_count * DRAFT_WIDTH), is_decode)
        tl.store(rows.exited + row, exited, is_decode)
        tl.store(rows.penalised_row + row, tl.where(present & (place > 0), slot_count + row, slot), row < scheduled)

        column = page_table + slot * loops * positions + position
        starts = running & (depth == 0)
        if COPIES:
            used = tl.load(slots.max_loops + slot, starts, 0)
            for loop in range(loops):
                tl.store(column + loop * positions, tl.load(new_records + row * loops + loop, loop < used), loop < used)
            new_record = tl.load(new_records + row * loops + PRELUDE, used > 0, SCRATCH_RECORD)
        else:
            used, offered = running.to(tl.int32) + PRELUDE * starts.to(tl.int32), new_records + row * (1 + PRELUDE)
            first_record = tl.load(offered, running, SCRATCH_RECORD)
            new_record = tl.load(offered + used - 1, running, SCRATCH_RECORD)
            for loop in range(loops):
                record = tl.where(loop == depth, first_record, new_record)
                tl.store(column + loop * positions, record, running & (loop >= depth))
        depth += PRELUDE * starts.to(tl.int32)
        tl.store(rows.depth + row, depth, is_decode)
        tl.store(report.used + row, used, is_decode)
        tl.store(report.loops + row, tl.where(running, depth + 1, -depth), is_decode)
        tl.store(report.outcome + row, 0, is_decode)
        tl.store(report.settled + row, 0, is_decode)
        tl.store(report.rejects_from + row, 0, is_decode)

        known = (position >= tl.load(slots.cached_end + slot, is_prefill, 0)) & (exited == 0) & (used == 0)
        tl.store(
            rows.record + row, tl.where(known, tl.load(column + depth * positions, known), new_record), row < scheduled
        )
        tl.store(rows.table_start + row, (slot * loops + depth) * positions, row < scheduled)
        computed = tl.maximum(computed, tl.max(tl.where(present | is_prefill, row + 1, 0)))
    tl.store(counts.computed, computed)
    tl.store(counts.read, computed - tl.load(counts.unread))


def prepare_rows(state: DeviceState) -> None:
    launch(
        _prepare_rows,
        (1,),
        state.counts,
        state.rows,
        state.slots,
        state.decode,
        state.report,
        state.new_records,
        state.page_table,
        *state.page_table.shape,
        COPIES=state.copies_kv,
        PRELUDE=int(state.has_coda),
        DRAFT_WIDTH=state.draft_width,
        num_warps=8,
        num_stages=1,
    )


@triton.jit
def page_of(record_pages: Pointer, record: Value) -> Value:
    """`record_pages` is None if a record is its own page."""
    if record_pages is not None:
        record = tl.load(record_pages + record, record != SCRATCH_RECORD, SCRATCH_RECORD)
    return record.to(tl.int64)


@triton.jit(do_not_specialize=["positions"])
def _copy_skipped(
    counts: Counts,
    rows: Rows,
    slots: Slots,
    page_table: Pointer,
    record_pages: Pointer,
    pool: Pointer,
    positions: Value,
    RECORD: tl.constexpr,
    PIECE: tl.constexpr,
) -> None:
    at = tl.program_id(1) * PIECE + tl.arange(0, PIECE)
    for row in range(tl.program_id(0), tl.load(counts.prompt_start), tl.num_programs(0)):
        skipped = tl.load(slots.max_loops + tl.load(rows.slot + row)) - 1 - tl.load(rows.depth + row)
        if (tl.load(rows.last + row) != 0) & (skipped > 0):
            piece = tl.load(pool + page_of(record_pages, tl.load(rows.record + row)) * RECORD + at, at < RECORD)
            column = page_table + tl.load(rows.table_start + row) + tl.load(rows.position + row)
            for deeper in range(1, skipped + 1):
                page = page_of(record_pages, tl.load(column + deeper * positions))
                tl.store(pool + page * RECORD + at, piece, at < RECORD)


def copy_skipped(state: DeviceState) -> None:
    record, piece = state.pool.stride(0), 8192
    grid = min(state.bucket.rows, len(state.page_table)), triton.cdiv(record, piece)
    for record_pages in state.record_pages.unbind() or [None]:
        operands = state.counts, state.rows, state.slots, state.page_table, record_pages, state.pool
        launch(
            _copy_skipped,
            grid,
            *operands,
            state.page_table.shape[2],
            RECORD=record,
            PIECE=piece,
            num_warps=8,
            num_stages=1,
        )
