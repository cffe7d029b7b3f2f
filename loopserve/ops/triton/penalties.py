"""`logit_bias`, the penalties and the masks. Tokens are counted from the slot's history each time."""

import triton
import triton.language as tl

from loopserve import sampling_params
from loopserve.ops.state import DeviceState, Rows, Slots, TickReport
from loopserve.ops.triton.launch import Pointer, Value, launch
from loopserve.ops.triton.slots import DRAFT, RESULT_WORDS, SAMPLE, STOP_WIDTH

BIAS_WIDTH = tl.constexpr(sampling_params.MAX_LOGIT_BIAS)
ALLOWED_WIDTH = tl.constexpr(sampling_params.MAX_ALLOWED_TOKEN_IDS)
MASKED = tl.constexpr(-float("inf"))
IN_PROMPT = tl.constexpr(1 << 30)  # a flag in a token's tally, whose lower bits count its uses in the output


@triton.jit
def _penalise(logit: Value, tally: Value, slots: Slots, slot: Value) -> Value:
    repetition = tl.load(slots.repetition_penalty + slot)
    logit = tl.where(tally == 0, logit, tl.where(logit > 0, logit / repetition, logit * repetition))
    count = (tally & (IN_PROMPT - 1)).to(tl.float32)
    return logit - tl.where(
        count > 0, count * tl.load(slots.frequency_penalty + slot) + tl.load(slots.presence_penalty + slot), 0.0
    )


@triton.jit
def _keep_only(logits: Pointer, tokens: Pointer, count: Value, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> None:
    entry = tl.arange(0, ALLOWED_WIDTH)
    allowed = logits + tl.load(tokens + entry, entry < count, 0)
    tl.debug_barrier()
    kept = tl.load(allowed, cache_modifier=".cg")
    tl.debug_barrier()
    for start in range(0, VOCAB, BLOCK):
        token = start + tl.arange(0, BLOCK)
        tl.store(logits + token, MASKED, token < VOCAB)
    tl.debug_barrier()
    tl.store(allowed, kept, entry < count)


@triton.jit
def _apply_mask(logits: Pointer, mask: Pointer, copy: Pointer, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> None:
    for start in range(0, tl.cdiv(VOCAB, 32), BLOCK):
        word = start + tl.arange(0, BLOCK)
        tl.store(copy + word, tl.load(mask + word, word * 32 < VOCAB, volatile=True), word * 32 < VOCAB)
    tl.debug_barrier()
    for start in range(0, VOCAB, BLOCK):
        token = start + tl.arange(0, BLOCK)
        bits = tl.load(copy + token // 32, token < VOCAB, -1, cache_modifier=".cg")
        tl.store(logits + token, MASKED, (bits >> token % 32) & 1 == 0)


@triton.jit(do_not_specialize=["positions"])
def _apply_penalties(
    all_logits: Pointer,
    all_penalised: Pointer,
    decoding: Pointer,
    rows: Rows,
    slots: Slots,
    report: TickReport,
    history: Pointer,
    bias_tokens: Pointer,
    bias_values: Pointer,
    allowed_tokens: Pointer,
    stops: Pointer,
    masks: Pointer,
    mask_copies: Pointer,
    positions: Value,
    MASKS: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    logit_row = tl.program_id(0)
    has_logits = logit_row < tl.load(report.logit_rows)
    row = tl.load(report.row + logit_row * RESULT_WORDS, has_logits, 0)
    slot = tl.load(rows.slot + row, has_logits, 0)
    task = tl.load(rows.task + row)
    if has_logits & ((task == SAMPLE) | (task == DRAFT)) & (tl.load(slots.has_penalties + slot) != 0):
        logits = all_logits + logit_row.to(tl.int64) * VOCAB
        penalised = all_penalised + tl.load(rows.penalised_row + row).to(tl.int64) * VOCAB
        tallies = penalised.to(tl.pointer_type(tl.int32))  # the row holds the counts until it is overwritten
        for start in range(0, VOCAB, BLOCK):
            token = start + tl.arange(0, BLOCK)
            tl.store(tallies + token, 0, token < VOCAB)
        tl.debug_barrier()
        length, prompt = tl.load(rows.position + row) + 1, tl.load(slots.prompt_length + slot)
        for start in range(0, length, BLOCK):
            position = start + tl.arange(0, BLOCK)
            seen = tallies + tl.load(history + slot * positions + position, position < length, 0)
            tl.atomic_or(seen, IN_PROMPT, position < prompt, sem="relaxed")
            tl.atomic_add(seen, 1, (position >= prompt) & (position < length), sem="relaxed")
        tl.debug_barrier()

        entry = tl.arange(0, BIAS_WIDTH)
        listed = entry < tl.load(slots.bias_count + slot)
        biased = tl.load(bias_tokens + slot * BIAS_WIDTH + entry, listed, 0)
        value = tl.load(logits + biased) + tl.load(bias_values + slot * BIAS_WIDTH + entry, listed, 0.0)
        value = _penalise(value, tl.load(tallies + biased, cache_modifier=".cg"), slots, slot)
        for start in range(0, VOCAB, BLOCK):
            token = start + tl.arange(0, BLOCK)
            tally = tl.load(tallies + token, token < VOCAB, 0, cache_modifier=".cg")
            result = _penalise(tl.load(logits + token, token < VOCAB, 0.0), tally, slots, slot)
            tl.debug_barrier()
            tl.store(penalised + token, result, token < VOCAB)
        tl.debug_barrier()
        tl.store(penalised + biased, value, listed)

        if tl.load(slots.allowed_count + slot) > 0:
            _keep_only(
                penalised, allowed_tokens + slot * ALLOWED_WIDTH, tl.load(slots.allowed_count + slot), VOCAB, BLOCK
            )
        if length - prompt < tl.load(slots.min_tokens + slot):
            place = tl.arange(0, STOP_WIDTH)
            is_stop = place < tl.load(slots.stop_count + slot)
            tl.debug_barrier()
            tl.store(penalised + tl.load(stops + slot * STOP_WIDTH + place, is_stop, 0), MASKED, is_stop)
        has_mask = tl.load(rows.mask_number + row, row < tl.load(decoding), 1) != 0
        if has_mask & (tl.load(slots.is_constrained + slot) != 0):
            words, copy = tl.cdiv(VOCAB, 32), tl.load(rows.penalised_row + row)
            mask = masks + (slot * MASKS + (length - 1) % MASKS) * words
            _apply_mask(penalised, mask, mask_copies + copy * words, VOCAB, BLOCK)


def apply_penalties(state: DeviceState) -> None:
    vocab = state.logits.shape[1]
    block = min(8192, triton.next_power_of_2(vocab))
    launch(
        _apply_penalties,
        (state.bucket.rows,),
        state.logits,
        state.penalised_logits,
        state.counts.decoding,
        state.rows,
        state.slots,
        state.report,
        state.history,
        state.bias_tokens,
        state.bias_values,
        state.allowed_tokens,
        state.stops,
        state.masks.words,
        state.mask_copies,
        state.history.shape[1],
        MASKS=state.masks.words.shape[1],
        VOCAB=vocab,
        BLOCK=block,
        num_warps=max(4, block // 512),
        num_stages=1,
    )
