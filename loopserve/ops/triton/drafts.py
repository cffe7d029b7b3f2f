"""The end of a tick: which tokens are final, which drafts are rejected, and which positions start."""

import triton
import triton.language as tl

from loopserve.ops import limits
from loopserve.ops.state import Counts, DecodePositions, DeviceState, Rows, Slots, TickReport
from loopserve.ops.triton.exits import read_stamps
from loopserve.ops.triton.launch import Pointer, Value, launch
from loopserve.ops.triton.slots import DRAFT, NOTHING, RESULT_WORDS, SAMPLE, STOP_WIDTH
from loopserve.planning import plan

FINAL, COPIED, COPIED_RIGHT = (tl.constexpr(flag) for flag in (plan.FINAL, plan.COPIED, plan.COPIED_RIGHT))
CONSTRAINED_WIDTH = tl.constexpr(limits.CONSTRAINED_WIDTH)
MIN_EVIDENCE = tl.constexpr(limits.MIN_EVIDENCE)
COMPARED = tl.constexpr(len(limits.COPY_WEIGHTS))
WEIGHTS = tl.constexpr(sum(weight << 4 * index for index, weight in enumerate(limits.COPY_WEIGHTS)))  # 4 bits each
SOURCES = tl.constexpr(2**27)  # a candidate's evidence and its position are compared as one word
SEARCHED = tl.constexpr(2048)  # positions at a time


@triton.jit
def _first_place(chosen: Value) -> Value:
    return tl.min(tl.where(chosen, tl.arange(0, chosen.shape[0]), chosen.shape[0]))


@triton.jit
def _at_place(values: Value, place: Value) -> Value:
    return tl.sum(tl.where(tl.arange(0, values.shape[0]) == place, values, 0))


@triton.jit
def _verify(
    rows: Rows, slots: Slots, decode: DecodePositions, report: TickReport, first_row: Value, WIDTH: tl.constexpr
) -> Value:
    """Returns the window's new first position, the position after its last, and that one's token or -1."""
    slot, place = tl.load(rows.slot + first_row), tl.arange(0, WIDTH)
    first, is_open = tl.load(slots.position + slot), place < tl.load(slots.open_positions + slot)
    has_row = tl.load(rows.places + first_row) >> place & 1
    row, hidden_row = first_row + tl.cumsum(has_row, 0) - 1, slot * WIDTH + (first + place) % WIDTH
    task = tl.load(rows.task + row, has_row != 0, NOTHING)
    depth, earlier = tl.load(decode.depth + hidden_row, is_open, 0), tl.load(decode.draft + hidden_row)
    has_logits = (task == SAMPLE) | (task == DRAFT)
    at = tl.load(rows.logit_row + row, has_logits, 0) * RESULT_WORDS
    token = tl.where(has_logits, tl.load(report.token + at, has_logits, 0), earlier)
    since = tl.where(token == earlier, tl.load(decode.drafted_at + hidden_row), depth)

    trusts_exit = (tl.load(slots.predicts + slot) != 0) | (place < _first_place(task != SAMPLE))
    is_trusted = (depth >= tl.load(slots.draft_pass + slot)) | (
        trusts_exit & (tl.load(decode.exited + hidden_row) != 0)
    )
    following, ran = tl.load(decode.token + slot * WIDTH + (first + place + 1) % WIDTH), _first_place(depth == 0)
    kept = tl.minimum(ran, _first_place(has_logits & is_trusted & (token != following)) + 1)
    has_drawn = (task == SAMPLE) & (place < kept)
    has_drawn &= tl.load(rows.mask_number + row, has_drawn, 0) == tl.load(rows.mask_number + first_row)
    finals, prediction = _first_place(~has_drawn), _at_place(tl.where(is_trusted, token, -1), kept - 1)
    copied, alone = tl.load(decode.copied + hidden_row), tl.load(slots.runs_alone + slot)
    if WIDTH > 1:
        logprob = tl.load(report.logprob + at, has_drawn, 0.0)
        failed = _first_place(logprob != logprob)
        repeats = (failed < finals) & (tl.load(slots.may_draft + slot) != 0) & (alone == 0)
        kept, finals = tl.where(repeats, failed, kept), tl.where(repeats, failed, finals)
        prediction = tl.where(repeats, tl.load(decode.token + slot * WIDTH + (first + kept) % WIDTH), prediction)
        alone = tl.where(repeats, 1, tl.where(finals > 0, 0, alone))

    tl.debug_barrier()
    tl.store(slots.runs_alone + slot, alone)
    tl.store(decode.draft + hidden_row, token, has_logits)
    tl.store(decode.drafted_at + hidden_row, since, has_logits)
    outcome = FINAL + tl.where(copied >= 0, COPIED, 0) + tl.where(copied == token, COPIED_RIGHT, 0)
    tl.store(report.outcome + row, outcome, place < finals)
    tl.store(report.settled + row, tl.where(earlier >= 0, since, 0), place < finals)
    tl.store(report.rejects_from + first_row, tl.where(kept < ran, first + kept, 0))
    tl.debug_barrier()
    return first + finals, first + kept, prediction


@triton.jit
def _find_source(history: Pointer, position: Value, token: Value) -> Value:
    """The latest of the earlier positions with this token that have the most evidence, and that evidence."""
    best = tl.zeros((SEARCHED,), tl.int32)
    for start in range(0, position, SEARCHED):
        at = start + tl.arange(0, SEARCHED)
        evidence = tl.zeros((SEARCHED,), tl.int32)
        for back in tl.static_range(1, COMPARED + 1):
            before = tl.load(history + at - back, (at < position) & (at >= back), -1)
            is_equal = before == tl.load(history + position - back, position >= back, -2)
            evidence += tl.where(is_equal, WEIGHTS >> 4 * (back - 1) & 15, 0)
        is_candidate = tl.load(history + at, at < position, -1) == token
        best = tl.maximum(best, tl.where(is_candidate, evidence * SOURCES + at, 0))
    found = tl.max(best)
    return found % SOURCES, found // SOURCES


@triton.jit
def _followers(
    slots: Slots,
    stamps: Pointer,
    history: Pointer,
    slot: Value,
    position: Value,
    token: Value,
    WIDTH: tl.constexpr,
    MASKS: tl.constexpr,
) -> Value:
    """Drafts of the tokens after the one at `position`, and then -1."""
    nth, forced_end = tl.arange(0, WIDTH), tl.load(slots.forced_end + slot)
    if position < forced_end:
        followers = tl.load(history + position + 1 + nth, position + 1 + nth < forced_end, -1)
    elif tl.load(slots.is_constrained + slot) != 0:
        forced = read_stamps(stamps, slot, position + nth, nth < MASKS, MASKS)[0]
        count = tl.where(_at_place(forced, 0) == token, _first_place(forced < 0), 0)
        followers = tl.where(nth + 1 < count, tl.gather(forced, (nth + 1) % WIDTH, 0), -1)
    else:
        source, evidence = _find_source(history, position, token)
        count = 2 * (evidence + 1 - MIN_EVIDENCE)
        followers = tl.load(history + source + (nth + 1) % (position - source), nth < count, -1)
    return followers


@triton.jit(do_not_specialize=["positions"])
def _accept_tokens(
    counts: Counts,
    rows: Rows,
    slots: Slots,
    decode: DecodePositions,
    report: TickReport,
    stops: Pointer,
    histories: Pointer,
    stamps: Pointer,
    positions: Value,
    WIDTH: tl.constexpr,
    MASKS: tl.constexpr,
) -> None:
    """The program of a slot's first decode row takes its draft window. That of a prompt's last row opens one."""
    row, decoding = tl.program_id(0), tl.load(counts.decoding)
    ends_prompt = tl.load(rows.task + row, (row >= decoding) & (row < tl.load(counts.scheduled)), NOTHING) == SAMPLE
    if ends_prompt | (tl.load(rows.places + row, row < decoding, 0) != 0):
        if ends_prompt:
            first = tl.load(rows.position + row) + 1
            position, token = first, tl.load(report.token + tl.load(rows.logit_row + row) * RESULT_WORDS)
        else:
            first, position, token = _verify(rows, slots, decode, report, row, WIDTH)
        slot, nth, count = tl.load(rows.slot + row), tl.arange(0, WIDTH), position - first
        alone, history = tl.load(slots.runs_alone + slot) != 0, histories + slot * positions
        limit = tl.where(alone, 1, tl.where(tl.load(slots.is_constrained + slot) != 0, CONSTRAINED_WIDTH, WIDTH))
        if (token >= 0) & (count < tl.minimum(limit, WIDTH)):
            token = tl.load(history + position, position < tl.load(slots.forced_end + slot), token)
            tokens, copied = tl.full((WIDTH,), token, tl.int32), tl.full((WIDTH,), -1, tl.int32)
            if WIDTH > 1:
                if (tl.load(slots.may_draft + slot) != 0) & ~alone:
                    copied = _followers(slots, stamps, history, slot, position, token, WIDTH, MASKS)
                tokens = tl.where(nth == 0, token, tl.gather(copied, tl.maximum(nth - 1, 0), 0))

            entry, at = tl.arange(0, STOP_WIDTH), position + nth
            stop = tl.load(stops + slot * STOP_WIDTH + entry, entry < tl.load(slots.stop_count + slot), -2)
            ends = tl.max((stop[None, :] == tokens[:, None]).to(tl.int32), 1) != 0
            ends &= at >= tl.load(slots.forced_end + slot)
            ends |= (tokens < 0) | (at >= tl.load(slots.last_position + slot)) | (nth > tl.load(slots.copies + slot))
            started, hidden_row = nth < _first_place(ends | (count + nth >= WIDTH)), slot * WIDTH + at % WIDTH
            count += tl.sum(started.to(tl.int32))
            tl.store(history + at, tokens, started)
            tl.store(decode.token + hidden_row, tokens, started)
            tl.store(decode.copied + hidden_row, copied, started)
            tl.store(decode.depth + hidden_row, 0, started)
            tl.store(decode.survival + hidden_row, 1.0, started)
            tl.store(decode.since_rule + hidden_row, 0, started)
            tl.store(decode.exited + hidden_row, 0, started)
            tl.store(decode.draft + hidden_row, -1, started)
            tl.store(decode.drafted_at + hidden_row, 0, started)
        tl.store(slots.position + slot, first)
        tl.store(slots.open_positions + slot, count)


def accept_tokens(state: DeviceState) -> None:
    lists = state.counts, state.rows, state.slots, state.decode, state.report
    launch(
        _accept_tokens,
        (state.bucket.rows,),
        *lists,
        state.stops,
        state.history,
        state.masks.stamps,
        state.history.shape[1],
        WIDTH=state.draft_width,
        MASKS=state.masks.stamps.shape[1],
        num_warps=8 if state.draft_width > 1 else 1,
        num_stages=1,
    )
