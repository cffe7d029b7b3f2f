"""Gumbel-max sampling with hashed noise, and log-probabilities."""

import torch
from torch import Tensor

from loopserve.ops.state import DeviceState
from loopserve.planning.plan import DRAFT, READ, SCORE

_BLOCK = 64  # logit rows at a time, which bounds the temporaries


def _mix(x: Tensor) -> Tensor:
    """A 32-bit bijective hash. The masks make int32 shifts logical, and multiplications wrap."""
    x = (x ^ ((x >> 16) & 0xFFFF)) * 0x21F0AAAD
    x = (x ^ ((x >> 15) & 0x1FFFF)) * 0x735A2D97
    return x ^ ((x >> 15) & 0x1FFFF)


def hashed(key_low: Tensor, key_high: Tensor, position: Tensor, count: int) -> Tensor:
    """Bits [row, index] that depend on nothing but the row's key and position and the index."""
    first = _mix(key_low ^ _mix(position))
    second = _mix(key_high + _mix(first))
    index = torch.arange(count, dtype=torch.int32, device=position.device)
    return _mix(_mix(index ^ first[:, None]) ^ second[:, None])


def gumbel(key_low: Tensor, key_high: Tensor, position: Tensor, vocab: int) -> Tensor:
    bits = hashed(key_low, key_high, position, vocab)
    uniform = (((bits & 0x7FFFFFFF).float() + 0.5) * 2.0**-31).clamp(max=1 - 2.0**-24)
    return -torch.log(-torch.log1p(-uniform))


def with_penalties(state: DeviceState, raw: Tensor, row: Tensor, has_penalties: Tensor) -> Tensor:
    """The logits that these rows draw from. A row whose masks leave no token keeps its raw ones."""
    if not has_penalties.any():
        return raw
    logits = torch.where(has_penalties[:, None], state.penalised_logits[state.rows.penalised_row[row]], raw)
    return torch.where(logits.amax(1, keepdim=True) > -torch.inf, logits, raw)


def filtered(state: DeviceState, slot: Tensor, logits: Tensor) -> Tensor:
    """The logits after temperature, with -inf for what min-p, top-k and top-p drop. The highest logit is 0."""
    slots = state.slots
    inverse_temperature, cutoff = slots.inverse_temperature[slot, None], slots.min_p_cutoff[slot, None]
    top_k, top_p = slots.top_k[slot, None].long(), slots.top_p[slot, None]
    if (top_k > 0).any() or (top_p < 1).any():
        ordered = logits.sort(descending=True).values
        cutoff = torch.maximum(cutoff, ordered.gather(1, (top_k - 1) % logits.shape[1]))
        mass = ((ordered * inverse_temperature).exp() * (ordered >= cutoff)).cumsum(1)
        needed = (mass < top_p * mass[:, -1:]).sum(1, keepdim=True)
        cutoff = torch.where(top_p < 1, torch.maximum(cutoff, ordered.gather(1, needed)), cutoff)
    return torch.where(logits >= cutoff, logits * inverse_temperature, -torch.inf)


def _sample_block(state: DeviceState, block: Tensor) -> None:
    rows, slots, report = state.rows, state.slots, state.report
    row = report.row[block]
    slot, scored = rows.slot[row], rows.task[row] == SCORE
    raw, has_penalties = state.logits[block], (slots.has_penalties[slot] != 0) & ~scored
    not_finite = ~(raw.amax(1).isfinite() & raw.amin(1).isfinite())
    logits = with_penalties(state, raw, row, has_penalties)
    high, token = logits.max(1)
    logits = logits - high[:, None]
    logits[not_finite] = 0

    ranked = reported = raw
    if state.processed_logprobs:
        ranked, reported = logits, torch.where(scored[:, None], raw, -torch.inf)
        reported[~scored, token[~scored]] = 0
    drawn = ((slots.inverse_temperature[slot] > 0) & ~scored).nonzero()[:, 0]
    if len(drawn):
        drawn_slot = slot[drawn]
        kept = filtered(state, drawn_slot, logits[drawn])
        noise = gumbel(
            slots.key_low[drawn_slot], slots.key_high[drawn_slot], rows.position[row[drawn]], logits.shape[1]
        )
        token[drawn] = (kept + noise).argmax(1)
        if state.processed_logprobs:
            reported[drawn] = kept
    following = rows.position[row] + 1
    forced = following < slots.forced_end[slot]
    token[forced] = state.history[slot[forced], following[forced]].long()
    token = torch.where(scored, rows.target[row], token).masked_fill(not_finite, 0)[:, None]

    report.token[block] = token[:, 0].int()
    full = ((rows.task[row] != DRAFT) | not_finite).nonzero()[:, 0]  # a draft needs only its token
    in_prompt = scored & (following < slots.prompt_length[slot])
    logit_rows, slot, in_prompt, not_finite = block[full], slot[full], in_prompt[full], not_finite[full]
    token, ranked, logprobs = token[full], ranked[full], reported[full].log_softmax(1)
    report.logprob[logit_rows] = logprobs.gather(1, token)[:, 0].masked_fill(not_finite, torch.nan)
    wanted = max(torch.where(in_prompt, slots.prompt_logprobs[slot], slots.logprobs[slot]).tolist(), default=-1)
    if wanted >= 0:
        report.rank[logit_rows] = (ranked > ranked.gather(1, token)).sum(1).int() + 1
        best = ranked.topk(wanted).indices.sort().values  # among equals, the lower token comes first
        best = best.gather(1, ranked.gather(1, best).argsort(descending=True, stable=True))
        report.top_tokens[logit_rows, :wanted] = best.int() * (ranked.gather(1, best) > -torch.inf)  # 0 if masked
        report.top_logprobs[logit_rows, :wanted] = logprobs.gather(1, best)


def sample(state: DeviceState) -> None:
    if not state.report.logit_rows:
        return
    logit_rows = (state.rows.task[state.report.row[: int(state.report.logit_rows)]] != READ).nonzero()[:, 0]
    for start in range(0, len(logit_rows), _BLOCK):
        _sample_block(state, logit_rows[start : start + _BLOCK])
