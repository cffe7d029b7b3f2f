"""The bookkeeping of a tick: rows, exits and slots."""

import triton
import triton.language as tl

from loopserve import tasks
from loopserve.ops import state
from loopserve.ops.kernels.launch import Pointer, Value, launch
from loopserve.ops.state import Batch, Counts, ExitRule, Report, Rows, Slots, Waves

NOTHING = tl.constexpr(tasks.NOTHING)
SAMPLE = tl.constexpr(tasks.SAMPLE)
SCORE = tl.constexpr(tasks.SCORE)
GUESS = tl.constexpr(tasks.GUESS)
GOES_ON = tl.constexpr(tasks.GOES_ON)
DROPPED = tl.constexpr(tasks.DROPPED)
PICK_WORDS = tl.constexpr(state.PICK_WORDS)
SCRATCH_RECORD = tl.constexpr(state.SCRATCH_RECORD)
STOP_WIDTH = tl.constexpr(state.STOP_WIDTH)
HAZARD = tl.constexpr(int(ExitRule.HAZARD))
CHANGE = tl.constexpr(int(ExitRule.CHANGE))
BLOCK = tl.constexpr(256)


@triton.jit(do_not_specialize=["slot_count", "loops", "positions"])
def _open_rows(
    counts: Counts,
    rows: Rows,
    slots: Slots,
    waves: Waves,
    report: Report,
    grants: Pointer,
    table: Pointer,
    slot_count: Value,
    loops: Value,
    positions: Value,
    COPIES: tl.constexpr,
    WAVE: tl.constexpr,
) -> None:
    live, listed, fronts = tl.load(counts.live), tl.load(counts.listed), tl.maximum(tl.load(counts.fronts), 1)
    computed = 0
    for start in range(0, listed, BLOCK):
        row = start + tl.arange(0, BLOCK)
        is_live, scripted = row < live, (row >= live) & (row < listed)
        slot = tl.load(rows.slot + row, row < listed, 0)
        place = row // fronts
        count = tl.minimum(tl.load(slots.running + slot, is_live, 0), live // fronts)
        tl.store(slots.running + slot, count, is_live & (place == 0))
        present = is_live & (place < count)
        position = tl.load(slots.position + slot, present, 0) + place
        home = slot * WAVE + position % WAVE
        depth = tl.where(present, tl.load(waves.depth + home, present, 0), tl.load(rows.depth + row, scripted, 0))
        parked = tl.load(waves.left + home, present, 0) | tl.load(rows.parked + row, scripted, 0)
        running = present & (parked == 0)
        position = tl.where(running, position, tl.load(rows.position + row, scripted, -1))
        tl.store(rows.position + row, position, is_live)
        tl.store(rows.depth + row, depth, is_live)
        tl.store(rows.token + row, tl.load(waves.token + home, present, 0), is_live)
        tl.store(rows.home + row, tl.where(running, home, slot_count * WAVE), is_live)
        tl.store(rows.parked + row, parked, is_live)
        tl.store(rows.adjusted + row, tl.where(is_live & (place > 0), slot_count + row, slot), row < listed)

        column = table + slot * loops * positions + position
        if COPIES:
            used = tl.load(slots.max_loops + slot, running & (depth == 0), 0)
            for level in range(loops):
                tl.store(column + level * positions, tl.load(grants + row * loops + level, level < used), level < used)
            granted = tl.load(grants + row * loops, used > 0, SCRATCH_RECORD)
        else:
            used = running.to(tl.int32)
            granted = tl.load(grants + row, running, SCRATCH_RECORD)
            for level in range(loops):
                tl.store(column + level * positions, granted, running & (level >= depth))
        tl.store(report.used + row, used, is_live)
        tl.store(report.loops + row, tl.where(running, depth + 1, -depth), is_live)
        tl.store(report.fates + row, tl.where(present, GOES_ON, DROPPED), is_live)

        known = (position >= 0) & (parked == 0) & (used == 0)
        tl.store(rows.record + row, tl.where(known, tl.load(column + depth * positions, known), granted), row < listed)
        tl.store(rows.plane + row, (slot * loops + depth) * positions, row < listed)
        computed = tl.maximum(computed, tl.max(tl.where(present | scripted, row + 1, 0)))
    tl.store(counts.computed, computed)


def open_rows(batch: Batch) -> None:
    launch(
        _open_rows,
        (1,),
        batch.counts,
        batch.rows,
        batch.slots,
        batch.waves,
        batch.report,
        batch.grants,
        batch.table,
        *batch.table.shape,
        COPIES=batch.copies_kv,
        WAVE=batch.wave,
        num_warps=8,
        num_stages=1,
    )


@triton.jit
def _leave(
    rows: Rows,
    slots: Slots,
    waves: Waves,
    row: Value,
    position: Value,
    looping: Value,
    gate: Pointer,
    trace: Pointer,
    positions: Value,
    RULE: tl.constexpr,
    PRELUDE: tl.constexpr,
) -> Value:
    """Which of the `looping` rows, each of which has just run a loop, leave."""
    slot, loops = tl.load(rows.slot + row, looping, 0), tl.load(rows.depth + row, looping, 0) + 1
    home = tl.load(rows.home + row, looping, 0)
    held, threshold = tl.load(waves.held + home), tl.load(slots.threshold + slot)
    judged = looping & (loops > PRELUDE)
    if RULE == HAZARD:
        survival = tl.load(waves.survival + home) * (1 - tl.sigmoid(tl.load(gate + row, judged, 0.0)))
        tl.store(waves.survival + home, survival, judged)
        held += ((held > 0) | (judged & (1 - survival >= threshold) & (threshold < 1))).to(tl.int32)
    elif RULE == CHANGE:
        held += ((held > 0) | (judged & (tl.load(gate + row, judged, 0.0) < threshold))).to(tl.int32)
    else:
        held += (held > 0).to(tl.int32)
    by_rule = (held > tl.load(slots.delay + slot)) & (loops >= tl.load(slots.min_loops + slot))
    traced = looping & (position < tl.load(slots.trace_end + slot))
    leaves = tl.where(traced, loops >= tl.load(trace + slot * positions + position, traced, 0), by_rule)
    leaves = (looping & (leaves | (loops >= tl.load(slots.max_loops + slot)))).to(tl.int32)
    tl.store(waves.held + home, held, looping)
    tl.store(waves.depth + home, loops, looping)
    tl.store(waves.left + home, leaves, looping)
    return leaves


@triton.jit(do_not_specialize=["positions"])
def _decide(
    counts: Counts,
    rows: Rows,
    slots: Slots,
    waves: Waves,
    report: Report,
    gate: Pointer,
    trace: Pointer,
    positions: Value,
    RULE: tl.constexpr,
    CODA: tl.constexpr,
    WAVE: tl.constexpr,
) -> None:
    live, listed, waited = tl.load(counts.live), tl.load(counts.listed), tl.load(counts.waited)
    fronts, running, scripted_ends, picks = tl.maximum(tl.load(counts.fronts), 1), 0, 0, 0
    for start in range(0, listed, BLOCK):
        row = start + tl.arange(0, BLOCK)
        position, parked = tl.load(rows.position + row, row < live, -1), tl.load(rows.parked + row, row < live, 0)
        leaves = _leave(rows, slots, waves, row, position, position >= 0, gate, trace, positions, RULE, CODA)
        tl.store(rows.last + row, leaves, row < live)
        if CODA:
            waited += tl.sum(leaves | parked)
            running += tl.sum(((position >= 0) | (parked != 0)).to(tl.int32))
            scripted_ends += tl.sum(tl.load(rows.ends + row, (row >= live) & (row < listed), 0))
    due = (waited >= running) | (scripted_ends > 0)
    tl.debug_barrier()
    if CODA:
        tl.store(counts.waited, tl.where(due, 0, waited))
    for start in range(0, listed, BLOCK):
        row = start + tl.arange(0, BLOCK)
        parked = tl.load(rows.parked + row, row < listed, 0)
        ends = (row < live) & due & ((tl.load(rows.last + row, row < live, 0) | parked) != 0)
        task = tl.load(rows.task + row, (row >= live) & (row < listed), NOTHING)
        if WAVE > 1:
            task = tl.where((live > fronts) & (tl.load(report.loops + row, row < live, 0) != 0), GUESS, task)
        task = tl.where(ends, SAMPLE, task)
        wakes = (row < live) & (parked != 0)
        slot = tl.load(rows.slot + row, wakes, 0)
        position = tl.load(slots.position + slot, wakes, 0) + row // fronts
        tl.store(rows.position + row, position, wakes)
        tl.store(rows.home + row, slot * WAVE + position % WAVE, wakes)
        tl.store(rows.ends + row, ends.to(tl.int32), row < live)
        tl.store(rows.task + row, task, row < live)
        picked = task != NOTHING
        pick = picks + tl.cumsum(picked.to(tl.int32), 0) - 1
        at = pick * PICK_WORDS
        tl.store(rows.pick + row, pick, picked)
        tl.store(report.row + at, row, picked)
        tl.store(report.depth + at, tl.load(rows.depth + row, picked, 0) + 1 - parked, picked)
        picks += tl.sum(picked.to(tl.int32))
    tl.store(report.picks, picks)


def decide(batch: Batch, rule: ExitRule) -> None:
    launch(
        _decide,
        (1,),
        batch.counts,
        batch.rows,
        batch.slots,
        batch.waves,
        batch.report,
        batch.gate,
        batch.trace,
        batch.trace.shape[1],
        RULE=int(rule),
        CODA=int(batch.has_coda),
        WAVE=batch.wave,
        num_warps=8,
        num_stages=1,
    )


@triton.jit(do_not_specialize=["positions"])
def _copy_skipped(
    counts: Counts,
    rows: Rows,
    slots: Slots,
    table: Pointer,
    pool: Pointer,
    positions: Value,
    RECORD: tl.constexpr,
    PIECE: tl.constexpr,
) -> None:
    at = tl.program_id(1) * PIECE + tl.arange(0, PIECE)
    for row in range(tl.program_id(0), tl.load(counts.stepped), tl.num_programs(0)):
        skipped = tl.load(slots.max_loops + tl.load(rows.slot + row)) - 1 - tl.load(rows.depth + row)
        if (tl.load(rows.last + row) != 0) & (skipped > 0):
            piece = tl.load(pool + tl.load(rows.record + row).to(tl.int64) * RECORD + at, at < RECORD)
            column = table + tl.load(rows.plane + row) + tl.load(rows.position + row)
            for deeper in range(1, skipped + 1):
                tl.store(pool + tl.load(column + deeper * positions).to(tl.int64) * RECORD + at, piece, at < RECORD)


def copy_skipped(batch: Batch) -> None:
    record, piece = batch.pool.stride(0), 8192
    grid = min(batch.bucket.rows, len(batch.table)), triton.cdiv(record, piece)
    launch(
        _copy_skipped,
        grid,
        batch.counts,
        batch.rows,
        batch.slots,
        batch.table,
        batch.pool,
        batch.table.shape[2],
        RECORD=record,
        PIECE=piece,
        num_warps=8,
        num_stages=1,
    )
