"""The end of a tick: which tokens are final, which drafts are rejected, and which positions start."""

import torch
from torch import Tensor

from loopserve.ops.limits import CONSTRAINED_WIDTH, COPY_WEIGHTS, MIN_EVIDENCE
from loopserve.ops.reference.blocks import first_place, hidden_row_of
from loopserve.ops.reference.exits import read_stamps
from loopserve.ops.state import FRESH_POSITION, DeviceState
from loopserve.planning.plan import COPIED, COPIED_RIGHT, DRAFT, FINAL, SAMPLE


def accept_tokens(state: DeviceState) -> None:
    rows, report = state.rows, state.report
    if state.draft_width == 1 and not report.logit_rows:
        return
    decoding, scheduled = int(state.counts.decoding), int(state.counts.scheduled)
    if len(row := rows.places[:decoding].nonzero()):
        _verify(state, row)
    if len(row := decoding + (rows.task[decoding:scheduled] == SAMPLE).nonzero()):  # the last rows of prompts
        slot, position = rows.slot[row], rows.position[row] + 1
        state.slots.position[slot] = position
        _start_positions(state, slot, position, report.token[rows.logit_row[row]])


def _verify(state: DeviceState, first_row: Tensor) -> None:
    """Tensors are indexed [slot, place in its draft window]."""
    rows, slots, decode, report = state.rows, state.slots, state.decode, state.report
    slot, place = rows.slot[first_row], state.row_index[: state.draft_width]
    first, count = slots.position[slot], slots.open_positions[slot]
    has_row = rows.places[first_row] >> place & 1
    row, hidden_row = first_row + (has_row.cumsum(1) - 1).clamp(min=0), hidden_row_of(state, slot, first + place)
    task, depth, earlier = rows.task[row] * has_row, decode.depth[hidden_row], decode.draft[hidden_row]
    has_logits = (task == SAMPLE) | (task == DRAFT)
    logit_row = rows.logit_row[row] * has_logits
    token = torch.where(has_logits, report.token[logit_row], earlier)
    since = torch.where(token == earlier, decode.drafted_at[hidden_row], depth)
    decode.draft[hidden_row[has_logits]] = token[has_logits]
    decode.drafted_at[hidden_row[has_logits]] = since[has_logits]

    trusts_exit = (slots.predicts[slot] != 0) | (place < first_place(task != SAMPLE))
    is_trusted = (depth >= slots.draft_pass[slot]) | (trusts_exit & (decode.exited[hidden_row] != 0))
    following = decode.token[hidden_row_of(state, slot, first + place + 1)]
    ran = first_place((place >= count) | (depth == 0))
    kept = torch.minimum(ran, first_place(has_logits & is_trusted & (token != following)) + 1)
    has_drawn = (task == SAMPLE) & (rows.mask_number[row] == rows.mask_number[first_row]) & (place < kept)
    finals, repeats = first_place(~has_drawn), torch.zeros_like(slot, dtype=torch.bool)
    if state.draft_width > 1:
        failed = first_place(has_drawn & report.logprob[logit_row].isnan())
        repeats = (failed < finals) & (slots.may_draft[slot] != 0) & (slots.runs_alone[slot] == 0)
        kept, finals = torch.where(repeats, failed, kept), torch.where(repeats, failed, finals)
        slots.runs_alone[slot] = repeats | slots.runs_alone[slot] * (finals == 0)

    final, copied = place < finals, decode.copied[hidden_row]
    report.outcome[row[final]] = (FINAL + COPIED * (copied >= 0) + COPIED_RIGHT * (copied == token)).int()[final]
    report.settled[row[final]] = (since * (earlier >= 0))[final]
    report.rejects_from[first_row] = (first + kept) * (kept < ran)
    slots.position[slot] = first + finals
    prediction = torch.where(is_trusted, token, -1).gather(1, (kept - 1).clamp(min=0).long())
    prediction = torch.where(repeats, decode.token[hidden_row_of(state, slot, first + kept)], prediction)
    _start_positions(state, slot, first + kept, prediction)


def _start_positions(state: DeviceState, slot: Tensor, position: Tensor, token: Tensor) -> None:
    """End each draft window before `position`. Then start that position, unless `token` is -1, and its followers."""
    slots, width = state.slots, state.draft_width
    slots.open_positions[slot] = kept = position - slots.position[slot]
    limit = torch.where(slots.is_constrained[slot] != 0, min(width, CONSTRAINED_WIDTH), width)
    starts = ((token >= 0) & (kept < torch.where(slots.runs_alone[slot] != 0, 1, limit)))[:, 0]
    if not starts.any():
        return
    slot, position, token, kept = slot[starts], position[starts], token[starts], kept[starts]
    nth, tokens = state.row_index[:width], token.new_full((len(token), width + 1), -1)
    is_forced = position < slots.forced_end[slot]
    tokens[:, :1] = token = torch.where(is_forced, state.history[slot, position * is_forced], token)
    if width > 1:
        for index in (slots.may_draft[slot] * (1 - slots.runs_alone[slot])).nonzero()[:, 0].tolist():
            followers = _followers(state, slot[index, 0], int(position[index]), int(token[index]))[:width]
            tokens[index, 1 : 1 + len(followers)] = followers

    position, token, copied = position + nth, tokens[:, :-1], tokens[:, 1:]
    listed = torch.arange(state.stops.shape[1], device=slot.device) < slots.stop_count[slot][..., None]
    stops = ((state.stops[slot] == token[..., None]) & listed).any(2) & (position >= slots.forced_end[slot])
    stops |= (token < 0) | (position >= slots.last_position[slot]) | (nth > slots.copies[slot]) | (kept + nth >= width)
    slots.open_positions[slot] = kept + first_place(stops)
    started = nth < first_place(stops)
    slot, position = slot.expand_as(started)[started], position[started]
    hidden_row = hidden_row_of(state, slot, position)
    state.decode.token[hidden_row] = state.history[slot, position] = token[started]
    for name, value in (FRESH_POSITION | {"copied": copied[started]}).items():
        getattr(state.decode, name)[hidden_row] = value


def _followers(state: DeviceState, slot: Tensor, position: int, token: int) -> Tensor:
    """Drafts of the tokens after the one at `position`."""
    history, nth = state.history[slot], state.row_index[: state.draft_width]
    if position < state.slots.forced_end[slot]:
        return history[position + 1 : int(state.slots.forced_end[slot])]
    if state.slots.is_constrained[slot]:
        forced = read_stamps(state, slot, position + nth)[0]
        return forced[1 : int(first_place(forced[None] < 0)) * bool(forced[0] == token)]
    at = (history[:position] == token).nonzero()
    back = 1 + torch.arange(min(len(COPY_WEIGHTS), position), device=at.device)
    is_equal = (at >= back) & (history[(at - back).clamp(min=0)] == history[position - back])
    evidence = (is_equal * back.new_tensor(COPY_WEIGHTS[: len(back)])).sum(1)
    best, source = max(zip(evidence.tolist(), at[:, 0].tolist(), strict=True), default=(0, 0))
    return history[source + (nth[: 2 * max(best + 1 - MIN_EVIDENCE, 0)] + 1) % (position - source)]
