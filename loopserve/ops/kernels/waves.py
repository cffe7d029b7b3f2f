"""The end of a tick: which tokens are final, which guesses hold, and which positions start."""

import triton
import triton.language as tl

from loopserve.ops.kernels.launch import Pointer, Value, launch
from loopserve.ops.kernels.slots import DROPPED, PICK_WORDS, SAMPLE, STOP_WIDTH
from loopserve.ops.state import Batch, Counts, Report, Rows, Slots, Waves


@triton.jit
def _note_guess(waves: Waves, home: Value, token: Value, loops: Value) -> Value:
    """Returns the loop since which this has been the position's answer."""
    since = tl.where(tl.load(waves.guess + home) == token, tl.load(waves.guessed_at + home), loops)
    tl.debug_barrier()
    tl.store(waves.guess + home, token)
    tl.store(waves.guessed_at + home, since)
    return since


@triton.jit
def _start(waves: Waves, home: Value, token: Value) -> None:
    tl.store(waves.token + home, token)
    tl.store(waves.depth + home, 0)
    tl.store(waves.survival + home, 1.0)
    tl.store(waves.held + home, 0)
    tl.store(waves.left + home, 0)
    tl.store(waves.guess + home, -1)
    tl.store(waves.guessed_at + home, 0)


@triton.jit(do_not_specialize=["positions"])
def _advance(
    counts: Counts,
    rows: Rows,
    slots: Slots,
    waves: Waves,
    report: Report,
    stops: Pointer,
    history: Pointer,
    positions: Value,
    WAVE: tl.constexpr,
) -> None:
    """The program of a front's pick walks its wave. A prompt's last row is a wave of one."""
    live, fronts = tl.load(counts.live), tl.load(counts.fronts)
    picked = tl.program_id(0) < tl.load(report.picks)
    row = tl.load(report.row + tl.program_id(0) * PICK_WORDS, picked, 0)
    if picked & ((row < fronts) | ((row >= live) & (tl.load(rows.task + row) == SAMPLE))):
        slot, position, is_live = tl.load(rows.slot + row), tl.load(rows.position + row), row < live
        remaining, front = tl.where(is_live, tl.load(slots.running + slot), 1), position
        token, holds = tl.zeros((), tl.int32), tl.full((), True, tl.int1)
        while holds:
            at = tl.load(rows.pick + row) * PICK_WORDS
            token, final = tl.load(report.token + at), (position == front) & (tl.load(rows.task + row) == SAMPLE)
            if is_live:
                since = _note_guess(waves, tl.load(rows.home + row), token, tl.load(report.depth + at))
                tl.store(report.fates + row, since, final)
            row, position, remaining, front = row + fronts, position + 1, remaining - 1, front + final.to(tl.int32)
            holds = (remaining > 0) & (tl.load(waves.token + slot * WAVE + position % WAVE) == token)
        for behind in range(remaining):
            tl.store(report.fates + row + behind * fronts, DROPPED)

        entry = tl.arange(0, STOP_WIDTH)
        stop = tl.load(stops + slot * STOP_WIDTH + entry, entry < tl.load(slots.stop_count + slot), -1)
        goes_on = (tl.sum((stop == token).to(tl.int32)) == 0) & (position < tl.load(slots.last_position + slot))
        starts = goes_on & ((position == front) | ((position - front) * fronts < live))
        tl.debug_barrier()
        tl.store(slots.running + slot, position - front + starts.to(tl.int32))
        tl.store(slots.position + slot, front)
        if starts:
            tl.store(history + slot * positions + position, token)
            _start(waves, slot * WAVE + position % WAVE, token)


def advance(batch: Batch) -> None:
    state = batch.counts, batch.rows, batch.slots, batch.waves, batch.report, batch.stops, batch.history
    launch(_advance, (batch.bucket.rows,), *state, batch.history.shape[1], WAVE=batch.wave, num_warps=1)
