"""The exit rules, and the list of the rows that need logits."""

import triton
import triton.language as tl

from loopserve.ops import limits
from loopserve.ops.state import Counts, DecodePositions, DeviceState, Rows, Slots, TickReport
from loopserve.ops.triton.launch import Pointer, Value, launch
from loopserve.ops.triton.slots import BLOCK, DRAFT, NOTHING, READ, RESULT_WORDS, SAMPLE
from loopserve.planning.plan import ExitRule

GATE, STATE_CHANGE, ENTROPY, CONFIDENCE, KL = (tl.constexpr(int(rule)) for rule in ExitRule if rule)
STAMP_BITS, STAMP_FIELD = tl.constexpr(limits.STAMP_BITS), tl.constexpr(2**limits.STAMP_BITS - 1)


@triton.jit
def read_stamps(stamps: Pointer, slot: Value, position: Value, wanted: Value, MASKS: tl.constexpr) -> Value:
    """The token that the mask of each position assumes there, or -1 if it has none, and the mask's publication."""
    stamp = tl.load(stamps + slot * MASKS + position % MASKS, wanted, -1, volatile=True)
    is_there, rest = (stamp >= 0) & (stamp & STAMP_FIELD == position & STAMP_FIELD), stamp >> STAMP_BITS
    return tl.where(is_there, rest & STAMP_FIELD, -1).to(tl.int32), (rest >> STAMP_BITS).to(tl.int32)


@triton.jit
def state_signal(
    rows: Rows,
    slots: Slots,
    decode: DecodePositions,
    row: Value,
    looping: Value,
    gate: Pointer,
    change: Pointer,
    DRAFT_WIDTH: tl.constexpr,
) -> Value:
    """The signal of the rules that read no logits, and NaN for the others. It moves the gate's survival on."""
    slot = tl.load(rows.slot + row, looping, 0)
    rule = tl.load(slots.exit_rule + slot, looping, 0)
    stored, by_gate = (
        decode.survival + slot * DRAFT_WIDTH + tl.load(rows.position + row, looping, 0) % DRAFT_WIDTH,
        rule == GATE,
    )
    # A plain multiply could be fused with the subtraction below in one kernel and not in another.
    survival = tl.fma(tl.load(stored, by_gate, 1.0), 1 - tl.sigmoid(tl.load(gate + row, by_gate, 0.0)), 0.0)
    tl.store(stored, survival, by_gate)
    return tl.where(by_gate, 1 - survival, tl.load(change + row, rule == STATE_CHANGE, float("nan")))


@triton.jit
def apply_exit_rule(
    rows: Rows,
    slots: Slots,
    decode: DecodePositions,
    row: Value,
    looping: Value,
    signal: Value,
    trace: Pointer,
    positions: Value,
) -> Value:
    """Returns which of the `looping` rows exit after the loop that they have just run, and updates their windows."""
    slot, loops = tl.load(rows.slot + row, looping, 0), tl.load(rows.depth + row, looping, 0) + 1
    hidden_row, position = tl.load(rows.hidden_row + row, looping, 0), tl.load(rows.position + row, looping, 0)
    since_rule, threshold = tl.load(decode.since_rule + hidden_row), tl.load(slots.exit_threshold + slot)
    rule = tl.load(slots.exit_rule + slot)
    is_on = (threshold >= 0) & ((threshold < 1) | (rule != GATE))
    holds = is_on & tl.where((rule == GATE) | (rule == CONFIDENCE), signal >= threshold, signal < threshold)
    since_rule += ((since_rule > 0) | holds).to(tl.int32)
    by_rule = (since_rule > tl.load(slots.exit_delay + slot)) & (loops >= tl.load(slots.min_loops + slot))
    traced = looping & (position < tl.load(slots.trace_end + slot))
    exits = tl.where(traced, loops >= tl.load(trace + slot * positions + position, traced, 0), by_rule)
    exits = (looping & (exits | (loops >= tl.load(slots.max_loops + slot)))).to(tl.int32)
    tl.store(decode.since_rule + hidden_row, since_rule, looping)
    tl.store(decode.depth + hidden_row, loops, looping)
    tl.store(decode.exited + hidden_row, exits, looping)
    return exits


@triton.jit(do_not_specialize=["positions"])
def _decide_exits(
    counts: Counts,
    rows: Rows,
    slots: Slots,
    decode: DecodePositions,
    report: TickReport,
    stamps: Pointer,
    gate: Pointer,
    change: Pointer,
    trace: Pointer,
    positions: Value,
    CODA: tl.constexpr,
    MASKS: tl.constexpr,
    DRAFT_WIDTH: tl.constexpr,
) -> None:
    decoding, scheduled, waited = tl.load(counts.decoding), tl.load(counts.scheduled), tl.load(counts.waited)
    running, codas, logit_rows = 0, 0, 0
    for start in range(0, scheduled, BLOCK):
        row = start + tl.arange(0, BLOCK)
        position, exited = (
            tl.load(rows.position + row, row < decoding, -1),
            tl.load(rows.exited + row, row < decoding, 0),
        )
        reads = tl.load(slots.reads + tl.load(rows.slot + row, position >= 0, 0), position >= 0, 0)
        looping = (position >= 0) & (reads == 0)
        signal = state_signal(rows, slots, decode, row, looping, gate, change, DRAFT_WIDTH)
        exits = apply_exit_rule(rows, slots, decode, row, looping, signal, trace, positions)
        tl.store(rows.last + row, exits, row < decoding)
        tl.store(rows.reads + row, reads, row < decoding)
        slot, present = tl.load(rows.slot + row, row < decoding, 0), (position >= 0) | (exited != 0)
        is_constrained = tl.load(slots.is_constrained + slot, present, 0) != 0
        token, number = read_stamps(stamps, slot, tl.load(report.position + row, present, 0), is_constrained, MASKS)
        number = tl.where(is_constrained, tl.where(token == tl.load(rows.token + row, present, 0), number, 0), 1)
        tl.store(rows.mask_number + row, number, row < decoding)
        if CODA:
            waited += tl.sum(tl.where(number != 0, exits | exited, 0))
            running += tl.sum(present.to(tl.int32))
            codas += tl.sum(tl.load(slots.predicts + slot, present, 0))
            codas += tl.sum(reads | tl.load(rows.ends + row, (row >= decoding) & (row < scheduled), 0))
    due = (waited >= running) | (codas > 0)
    tl.debug_barrier()
    if CODA:
        tl.store(counts.waited, tl.where(due, 0, waited))
    for start in range(0, scheduled, BLOCK):
        row = start + tl.arange(0, BLOCK)
        exited = tl.load(rows.exited + row, row < scheduled, 0)
        can_end = due & (tl.load(rows.mask_number + row, row < decoding, 0) != 0)
        ends = can_end & ((tl.load(rows.last + row, row < decoding, 0) | exited) != 0)
        slot = tl.load(rows.slot + row, row < decoding, 0)
        task = tl.load(rows.task + row, (row >= decoding) & (row < scheduled), NOTHING)
        if DRAFT_WIDTH > 1:
            present = tl.load(report.loops + row, row < decoding, 0) != 0
            task = tl.where(tl.load(slots.predicts + slot, present, 0) != 0, DRAFT, task)
        reads = tl.load(rows.reads + row, row < decoding, 0) != 0
        task = tl.where(reads, READ, tl.where(ends, SAMPLE, task))
        waiting = (row < decoding) & (exited != 0)
        position = tl.load(report.position + row, waiting, 0)
        tl.store(rows.position + row, position, waiting)
        tl.store(rows.hidden_row + row, slot * DRAFT_WIDTH + position % DRAFT_WIDTH, waiting)
        tl.store(rows.ends + row, (task != NOTHING).to(tl.int32), row < decoding)
        tl.store(rows.task + row, task, row < decoding)
        has_logits = task != NOTHING
        logit_row = logit_rows + tl.cumsum(has_logits.to(tl.int32), 0) - 1
        at = logit_row * RESULT_WORDS
        tl.store(rows.logit_row + row, logit_row, has_logits)
        tl.store(report.row + at, row, has_logits)
        tl.store(report.loops_run + at, tl.load(rows.depth + row, has_logits, 0) + 1 - exited, has_logits)
        logit_rows += tl.sum(has_logits.to(tl.int32))
    tl.store(report.logit_rows, logit_rows)
    tl.store(report.loop_words, 0)


def decide_exits(state: DeviceState) -> None:
    launch(
        _decide_exits,
        (1,),
        state.counts,
        state.rows,
        state.slots,
        state.decode,
        state.report,
        state.masks.stamps,
        state.gate,
        state.change,
        state.trace,
        state.trace.shape[1],
        CODA=int(state.has_coda),
        MASKS=state.masks.stamps.shape[1],
        DRAFT_WIDTH=state.draft_width,
        num_warps=8,
        num_stages=1,
    )
