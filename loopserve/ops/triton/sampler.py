"""Gumbel-max sampling with hashed noise, and log-probabilities. One program takes each logit row, without a sort."""

import triton
import triton.language as tl

from loopserve.ops.state import DeviceState, Rows, Slots, TickReport
from loopserve.ops.triton.launch import Pointer, Value, launch
from loopserve.ops.triton.slots import DRAFT, READ, RESULT_WORDS, SCORE

LOWEST = tl.constexpr(-float("inf"))


@triton.jit
def _mix(x: Value) -> Value:
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x ^ (x >> 15)


@triton.jit
def hashed(key_low: Value, key_high: Value, position: Value, index: Value) -> Value:
    """Random bits that depend on nothing but the key, the position and the index."""
    first = _mix(key_low.to(tl.uint32) ^ _mix(position.to(tl.uint32)))
    second = _mix(key_high.to(tl.uint32) + _mix(first))
    return _mix(_mix(index.to(tl.uint32) ^ first) ^ second)


@triton.jit
def _gumbel(bits: Value) -> Value:
    u = tl.minimum(((bits & 0x7FFFFFFF).to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    # -log(1 - u) is taken by its series where 1 - u would round, because those draws let a rare token win.
    return -tl.log(tl.where(u < 0.03125, u * (1 + u * (0.5 + u * (1 / 3 + u * 0.25))), -tl.log(1 - u)))


@triton.jit
def load_block(logits: Pointer, start: Value, high: Value, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> Value:
    token = start + tl.arange(0, BLOCK)
    return token, tl.load(logits + token, token < VOCAB, LOWEST) - high


@triton.jit
def max_and_min(logits: Pointer, VOCAB: tl.constexpr, BLOCK: tl.constexpr, HAS_MASK: tl.constexpr = False) -> Value:
    """The highest logit, and the lowest, which is -inf if any is not finite. With `HAS_MASK`, those are left out."""
    high, low = tl.full((BLOCK,), LOWEST, tl.float32), tl.full((BLOCK,), -LOWEST, tl.float32)
    for start in range(0, VOCAB, BLOCK):
        token, logit = load_block(logits, start, 0.0, VOCAB, BLOCK)
        logit = tl.where(tl.abs(logit) < -LOWEST, logit, LOWEST)
        counts = logit > LOWEST if HAS_MASK else token < VOCAB
        high, low = tl.maximum(high, logit), tl.minimum(low, tl.where(counts, logit, -LOWEST))
    return tl.max(high), tl.min(low)


@triton.jit
def mass_from(
    logits: Pointer,
    high: Value,
    pivot: Value,
    inverse_temperature: Value,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    STRICT: tl.constexpr = False,
) -> Value:
    """The mass of the logits from `pivot` up, and the nearest logit on either side of `pivot`.

    With an `inverse_temperature` of 0 the mass is their number.
    """
    mass, above = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    below = tl.full((BLOCK,), LOWEST, tl.float32)
    for start in range(0, VOCAB, BLOCK):
        _, logit = load_block(logits, start, high, VOCAB, BLOCK)
        kept = logit > pivot if STRICT else logit >= pivot
        mass += tl.where(kept, tl.exp(tl.maximum(logit, pivot) * inverse_temperature), 0.0)
        above, below = tl.minimum(above, tl.where(kept, logit, 0.0)), tl.maximum(below, tl.where(kept, LOWEST, logit))
    return tl.sum(mass), tl.min(above), tl.max(below)


@triton.jit
def _raise_cutoff(
    logits: Pointer,
    high: Value,
    cutoff: Value,
    inverse_temperature: Value,
    needed: Value,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> Value:
    """The highest cutoff that keeps a mass of `needed`, by bisection with both ends snapped to logits that occur."""
    ceiling = tl.zeros((), tl.float32)
    while cutoff < ceiling:
        pivot = 0.5 * cutoff + 0.5 * ceiling
        pivot = tl.where(pivot > cutoff, pivot, ceiling)
        mass, above, below = mass_from(logits, high, pivot, inverse_temperature, VOCAB, BLOCK)
        cutoff, ceiling = tl.where(mass >= needed, above, cutoff), tl.where(mass >= needed, ceiling, below)
    return cutoff


@triton.jit
def _first_best(value: Value, token: Value, VOCAB: tl.constexpr) -> Value:
    best = tl.max(value)
    return best, tl.min(tl.where(value == best, token, VOCAB - 1))


@triton.jit
def best_by_lane(logits: Pointer, high: Value, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> Value:
    """The highest logit and its first token, among the tokens that are equal modulo BLOCK."""
    best, best_token = tl.full((BLOCK,), LOWEST, tl.float32), tl.zeros((BLOCK,), tl.int32)
    for start in range(0, VOCAB, BLOCK):
        token, logit = load_block(logits, start, high, VOCAB, BLOCK)
        best, best_token = tl.where(logit > best, logit, best), tl.where(logit > best, token, best_token)
    return best, best_token


@triton.jit
def take_best(logits: Pointer, high: Value, best: Value, best_token: Value, VOCAB: tl.constexpr) -> Value:
    """The highest logit left and its first token, and `best_by_lane` without them. Only that lane is read again."""
    BLOCK: tl.constexpr = best.shape[0]
    taken, taken_token = _first_best(best, best_token, VOCAB)
    rest, rest_token = tl.full((), LOWEST, tl.float32), tl.zeros((), tl.int32)
    for start in tl.static_range(0, VOCAB, BLOCK):
        token = start + taken_token % BLOCK
        logit = tl.load(logits + token, token < VOCAB, LOWEST) - high
        better = ((logit < taken) | ((logit == taken) & (token > taken_token))) & (logit > rest)
        rest, rest_token = tl.where(better, logit, rest), tl.where(better, token, rest_token)
    in_lane = tl.arange(0, BLOCK) == taken_token % BLOCK
    return taken, taken_token, tl.where(in_lane, rest, best), tl.where(in_lane, rest_token, best_token)


@triton.jit
def rank_of(logits: Pointer, high: Value, logit: Value, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> Value:
    higher = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, VOCAB, BLOCK):
        higher += (load_block(logits, start, high, VOCAB, BLOCK)[1] > logit).to(tl.int32)
    return tl.sum(higher) + 1


@triton.jit
def _draw(
    logits: Pointer,
    high: Value,
    cutoff: Value,
    inverse_temperature: Value,
    slots: Slots,
    slot: Value,
    position: Value,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> Value:
    key_low, key_high = tl.load(slots.key_low + slot), tl.load(slots.key_high + slot)
    best, best_token = tl.full((BLOCK,), LOWEST, tl.float32), tl.zeros((BLOCK,), tl.int32)
    for start in range(0, VOCAB, BLOCK):
        token, logit = load_block(logits, start, high, VOCAB, BLOCK)
        score = logit * inverse_temperature + _gumbel(hashed(key_low, key_high, position, token))
        better = (logit >= cutoff) & (score > best)
        best, best_token = tl.where(better, score, best), tl.where(better, token, best_token)
    return _first_best(best, best_token, VOCAB)[1]


@triton.jit
def _choose(
    logits: Pointer,
    high: Value,
    cutoff: Value,
    slots: Slots,
    slot: Value,
    position: Value,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    FINDS_CUTOFF: tl.constexpr,
) -> Value:
    """The token, and with `FINDS_CUTOFF` the lowest logit that the filters kept. Logits are relative to `high`.

    Top-p needs no search for its cutoff. If the winner among more tokens is one that top-p keeps, it is the winner
    among those too. If it is not, it and all below it are out, and the draw is repeated with the same noise.
    """
    inverse_temperature = tl.load(slots.inverse_temperature + slot)
    if inverse_temperature == 0:
        best, best_token = best_by_lane(logits, high, VOCAB, BLOCK)
        token = _first_best(best, best_token, VOCAB)[1]
    else:
        cutoff = tl.maximum(cutoff, tl.load(slots.min_p_cutoff + slot))
        top_k, top_p = tl.load(slots.top_k + slot), tl.load(slots.top_p + slot)
        if top_k > 0:
            cutoff = _raise_cutoff(logits, high, cutoff, 0.0, top_k.to(tl.float32), VOCAB, BLOCK)
        needed = top_p
        if top_p < 1:
            needed *= mass_from(logits, high, cutoff, inverse_temperature, VOCAB, BLOCK)[0]
            if FINDS_CUTOFF:
                cutoff = _raise_cutoff(logits, high, cutoff, inverse_temperature, needed, VOCAB, BLOCK)
        token, drawing = tl.zeros((), tl.int32), tl.full((), True, tl.int1)
        while drawing:
            token = _draw(logits, high, cutoff, inverse_temperature, slots, slot, position, VOCAB, BLOCK)
            drawing = (top_p < 1) & (not FINDS_CUTOFF)
            if drawing:
                mass, above, _ = mass_from(
                    logits, high, tl.load(logits + token) - high, inverse_temperature, VOCAB, BLOCK, True
                )
                drawing, cutoff = mass >= needed, above
    return token, cutoff


@triton.jit
def _report(
    logits: Pointer,
    high: Value,
    cutoff: Value,
    inverse_temperature: Value,
    token: Value,
    chosen: Value,
    wanted: Value,
    report: TickReport,
    at: Value,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Report log-probabilities under this cutoff and inverse temperature. With the latter at 0, `chosen` is certain."""
    log_mass = tl.where(
        inverse_temperature == 0, 0.0, tl.log(mass_from(logits, high, cutoff, inverse_temperature, VOCAB, BLOCK)[0])
    )
    token_logit = tl.load(logits + token) - high
    is_kept = tl.where(inverse_temperature == 0, token == chosen, token_logit >= cutoff)  # a forced token may not be
    tl.store(report.logprob + at, tl.where(is_kept, token_logit * inverse_temperature - log_mass, LOWEST))
    if wanted >= 0:
        tl.store(report.rank + at, rank_of(logits, high, token_logit, VOCAB, BLOCK))
    if wanted > 0:
        best, best_token = best_by_lane(logits, high, VOCAB, BLOCK)
        for place in range(wanted):
            last, last_token, best, best_token = take_best(logits, high, best, best_token, VOCAB)
            possible = tl.where(inverse_temperature == 0, (last_token == chosen) & (last > LOWEST), last >= cutoff)
            tl.store(report.top_tokens + at + place, last_token)
            tl.store(
                report.top_logprobs + at + place, tl.where(possible, last * inverse_temperature - log_mass, LOWEST)
            )


@triton.jit(do_not_specialize=["positions"])
def _sample(
    all_logits: Pointer,
    penalised: Pointer,
    rows: Rows,
    slots: Slots,
    report: TickReport,
    history: Pointer,
    positions: Value,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    PROCESSED: tl.constexpr,
) -> None:
    logit_row = tl.program_id(0)
    has_logits, at = logit_row < tl.load(report.logit_rows), logit_row * RESULT_WORDS
    row = tl.load(report.row + at, has_logits, 0)
    if tl.load(rows.task + row, has_logits, READ) != READ:
        logits = all_logits + logit_row.to(tl.int64) * VOCAB
        slot, position = tl.load(rows.slot + row), tl.load(rows.position + row)
        high, low = max_and_min(logits, VOCAB, BLOCK)
        cutoff, inverse_temperature = low - high, tl.full((), 1.0, tl.float32)
        if cutoff > LOWEST:
            if tl.load(rows.task + row) == SCORE:
                in_prompt, token = position + 1 < tl.load(slots.prompt_length + slot), tl.load(rows.target + row)
                wanted = tl.where(in_prompt, tl.load(slots.prompt_logprobs + slot), tl.load(slots.logprobs + slot))
                chosen = token
            else:
                drawn, top, bottom = logits, high, low
                if tl.load(slots.has_penalties + slot) != 0:
                    row_logits = penalised + tl.load(rows.penalised_row + row).to(tl.int64) * VOCAB
                    row_top, row_bottom = max_and_min(row_logits, VOCAB, BLOCK, True)
                    if row_top > LOWEST:  # with nothing to draw from, top-p's search would never end
                        drawn, top, bottom = row_logits, row_top, row_bottom
                is_forced = position + 1 < tl.load(slots.forced_end + slot)
                chosen, kept = _choose(drawn, top, bottom - top, slots, slot, position, VOCAB, BLOCK, PROCESSED)
                token = tl.load(history + slot * positions + position + 1, is_forced, chosen)
                wanted = tl.load(slots.logprobs + slot)
                if PROCESSED:
                    logits, high, cutoff, inverse_temperature = (
                        drawn,
                        top,
                        kept,
                        tl.load(slots.inverse_temperature + slot),
                    )
            tl.store(report.token + at, token)
            if tl.load(rows.task + row) != DRAFT:
                _report(logits, high, cutoff, inverse_temperature, token, chosen, wanted, report, at, VOCAB, BLOCK)
        else:
            tl.store(report.token + at, 0)
            tl.store(report.logprob + at, float("nan"))


def vocab_shape(state: DeviceState) -> dict[str, int]:
    """Kernels that share it sum a row of logits in the same order."""
    vocab = state.logits.shape[1]
    block = min(8192, triton.next_power_of_2(vocab))
    return {"VOCAB": vocab, "BLOCK": block, "num_warps": max(1, block // 512)}


def sample(state: DeviceState) -> None:
    launch(
        _sample,
        (state.bucket.rows,),
        state.logits,
        state.penalised_logits,
        state.rows,
        state.slots,
        state.report,
        state.history,
        state.history.shape[1],
        PROCESSED=state.processed_logprobs,
        **vocab_shape(state),
    )
