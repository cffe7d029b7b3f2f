"""Logits after every loop: the exit rules that read them, and per-loop outputs. One program takes each logit row."""

import triton
import triton.language as tl

from loopserve.ops import limits
from loopserve.ops.state import Counts, DecodePositions, DeviceState, Rows, Slots, TickReport
from loopserve.ops.triton.exits import CONFIDENCE, ENTROPY, KL, apply_exit_rule, state_signal
from loopserve.ops.triton.launch import Pointer, Value, launch
from loopserve.ops.triton.sampler import (
    best_by_lane,
    load_block,
    mass_from,
    max_and_min,
    rank_of,
    take_best,
    vocab_shape,
)
from loopserve.ops.triton.slots import DRAFT, READ, RESULT_WORDS, SAMPLE

LOOP_HEADER = tl.constexpr(limits.LOOP_HEADER)
KEPT_EXTRA = tl.constexpr(limits.KEPT_EXTRA)


@triton.jit
def _kept(kept_logits: Pointer, kept_row: Pointer, used: Value, VOCAB: tl.constexpr) -> Pointer:
    return kept_logits + tl.load(kept_row, used, 0).to(tl.int64) * (VOCAB + KEPT_EXTRA)


@triton.jit
def _bits(value: Value) -> Value:
    return value.to(tl.int32, bitcast=True)


@triton.jit(do_not_specialize=["loops", "positions"])
def _read_logits(
    counts: Counts,
    rows: Rows,
    slots: Slots,
    decode: DecodePositions,
    report: TickReport,
    all_logits: Pointer,
    kept_logits: Pointer,
    kept_rows: Pointer,
    gate: Pointer,
    change: Pointer,
    signals: Pointer,
    trace: Pointer,
    loops: Value,
    positions: Value,
    PRELUDE: tl.constexpr,
    DRAFT_WIDTH: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    logit_row = tl.program_id(0)
    has_logits = logit_row < tl.load(report.logit_rows)
    row = tl.load(report.row + logit_row * RESULT_WORDS, has_logits, 0)
    if tl.load(rows.reads + row, has_logits, 0) != 0:
        slot, loop = tl.load(rows.slot + row), tl.load(rows.depth + row) - PRELUDE
        rule = tl.load(slots.exit_rule + slot)
        signal = state_signal(rows, slots, decode, row, has_logits, gate, change, DRAFT_WIDTH)
        compares, keeps = (rule == KL) & (loop > 0), (rule == KL) | (tl.load(slots.loop_logprobs + slot) >= 0)
        if keeps | (rule >= ENTROPY):
            logits = all_logits + logit_row.to(tl.int64) * VOCAB
            before = _kept(kept_logits, kept_rows + slot * loops + loop - 1, compares, VOCAB)
            kept = _kept(kept_logits, kept_rows + slot * loops + loop, keeps, VOCAB)
            high, low = max_and_min(logits, VOCAB, BLOCK)
            mass = mass_from(logits, high, low - high, 1.0, VOCAB, BLOCK)[0]
            log_mass, log_mass_before = tl.log(mass), tl.load(before + VOCAB, compares, 0.0)
            terms = tl.zeros((BLOCK,), tl.float32)
            for start in range(0, VOCAB, BLOCK):
                token, logit = load_block(logits, start, high, VOCAB, BLOCK)
                logprob = tl.where(token < VOCAB, logit - log_mass, 0.0)
                old = tl.load(before + token, compares & (token < VOCAB), log_mass_before) - log_mass_before
                terms += tl.exp(tl.where(compares, old, logprob)) * (old - logprob)
                tl.debug_barrier()  # the two rows may be one
                tl.store(kept + token, logit, keeps & (token < VOCAB))
            tl.store(kept + VOCAB, log_mass, keeps)
            total = tl.sum(terms)  # the KL divergence if there is an old distribution, and else the entropy
            signal = tl.where(compares | (rule == ENTROPY), tl.where(total < 0, 0.0, total), signal)
            signal = tl.where(rule == CONFIDENCE, 1 / mass, signal)
        tl.store(signals + slot, signal)
        decodes = row < tl.load(counts.decoding)
        exits = apply_exit_rule(rows, slots, decode, row, decodes, signal, trace, positions)
        tl.store(rows.last + row, exits, decodes)
        draws = (exits != 0) & (tl.load(rows.mask_number + row, decodes, 0) != 0)
        predicts = tl.load(slots.predicts + slot, decodes, 0) != 0
        tl.store(rows.task + row, tl.where(draws, SAMPLE, DRAFT), draws | predicts)


def read_logits(state: DeviceState) -> None:
    lists = state.counts, state.rows, state.slots, state.decode, state.report
    buffers = state.logits, state.kept_logits, state.kept_rows, state.gate, state.change, state.signal, state.trace
    sizes = {"PRELUDE": int(state.has_coda), "DRAFT_WIDTH": state.draft_width, **vocab_shape(state)}
    launch(_read_logits, (state.bucket.rows,), *lists, *buffers, *state.page_table.shape[1:], **sizes)


@triton.jit(do_not_specialize=["loops"])
def _report_loops(
    rows: Rows,
    slots: Slots,
    report: TickReport,
    kept_logits: Pointer,
    kept_rows: Pointer,
    signals: Pointer,
    hidden: Pointer,
    loops: Value,
    PRELUDE: tl.constexpr,
    WIDTH: tl.constexpr,
    PITCH: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    logit_row, logit_rows = tl.program_id(0), tl.load(report.logit_rows)
    row = tl.load(report.row + logit_row * RESULT_WORDS, logit_row < logit_rows, 0)
    has_waited = (tl.load(rows.exited + row) != 0) & (tl.load(rows.task + row) == SAMPLE)
    if (logit_row < logit_rows) & ((tl.load(rows.reads + row) != 0) | has_waited):
        slot, loops_run = tl.load(rows.slot + row), tl.load(report.loops_run + logit_row * RESULT_WORDS) - PRELUDE
        wanted, width = tl.load(slots.loop_logprobs + slot), tl.load(slots.loop_hidden_states + slot) * WIDTH
        if (wanted >= 0) | (width > 0):
            count, scored = (
                tl.maximum(wanted, 0),
                tl.where((wanted >= 0) & (tl.load(rows.task + row) != READ), loops_run, 0),
            )
            size = LOOP_HEADER + 2 * count + width + 2 * scored
            entry = report.body + logit_rows * RESULT_WORDS + tl.atomic_add(report.loop_words, size)
            tl.store(entry, size)
            tl.store(entry + 1, row)
            tl.store(entry + 2, _bits(tl.load(signals + slot)))

            entry += LOOP_HEADER
            if count > 0:
                kept = _kept(kept_logits, kept_rows + slot * loops + loops_run - 1, count > 0, VOCAB)
                best, best_token = best_by_lane(kept, 0.0, VOCAB, BLOCK)
                for place in range(count):
                    last, last_token, best, best_token = take_best(kept, 0.0, best, best_token, VOCAB)
                    tl.store(entry + place, last_token)
                    tl.store(entry + count + place, _bits(last - tl.load(kept + VOCAB)))

            entry += 2 * count
            for start in range(0, width, BLOCK):
                at = start + tl.arange(0, BLOCK)
                x = tl.load(hidden + tl.load(rows.hidden_row + row) * PITCH + at, at < WIDTH)
                tl.store(entry + at, _bits(x), at < WIDTH)

            entry += width
            for loop in range(scored):
                logits = _kept(kept_logits, kept_rows + slot * loops + loop, scored > 0, VOCAB)
                drawn_logit = tl.load(logits + tl.load(report.token + logit_row * RESULT_WORDS))
                tl.store(entry + loop, _bits(drawn_logit - tl.load(logits + VOCAB)))
                tl.store(entry + scored + loop, rank_of(logits, 0.0, drawn_logit, VOCAB, BLOCK))


def report_loops(state: DeviceState) -> None:
    buffers = state.kept_logits, state.kept_rows, state.signal, state.hidden
    sizes = {"PRELUDE": int(state.has_coda), "WIDTH": state.residual.shape[1], "PITCH": state.hidden.shape[1]}
    lists, loops = (state.rows, state.slots, state.report), state.kept_rows.shape[1]
    launch(_report_loops, (state.bucket.rows,), *lists, *buffers, loops, **sizes, **vocab_shape(state))
