"""`logit_bias`, the penalties and the masks."""

import torch

from loopserve.ops.state import DeviceState
from loopserve.planning.plan import DRAFT, SAMPLE


def apply_penalties(state: DeviceState) -> None:
    if not (logit_rows := int(state.report.logit_rows)):
        return
    rows, slots, tick_rows = state.rows, state.slots, state.report.row[:logit_rows]
    draws = (rows.task[tick_rows] == SAMPLE) | (rows.task[tick_rows] == DRAFT)
    wanted = draws & (slots.has_penalties[rows.slot[tick_rows]] != 0)
    for logit_row in wanted.nonzero()[:, 0].tolist():
        slot, position = int(rows.slot[tick_rows[logit_row]]), int(rows.position[tick_rows[logit_row]])
        history, biases = state.history[slot, : position + 1], int(slots.bias_count[slot])
        logits = state.logits[logit_row].clone()
        logits[state.bias_tokens[slot, :biases]] += state.bias_values[slot, :biases]
        seen, repetition = logits[history], slots.repetition_penalty[slot]
        logits[history] = torch.where(seen > 0, seen / repetition, seen * repetition)
        count = history[int(slots.prompt_length[slot]) :].bincount(minlength=len(logits))
        penalty = (count > 0) * (count * slots.frequency_penalty[slot] + slots.presence_penalty[slot])
        if allowed := int(slots.allowed_count[slot]):
            penalty[
                ~torch.isin(torch.arange(len(logits), device=logits.device), state.allowed_tokens[slot, :allowed])
            ] = torch.inf
        if position + 1 - slots.prompt_length[slot] < slots.min_tokens[slot]:
            penalty[state.stops[slot, : int(slots.stop_count[slot])]] = torch.inf
        has_mask = tick_rows[logit_row] >= state.counts.decoding or rows.mask_number[tick_rows[logit_row]]
        if slots.is_constrained[slot] and has_mask:
            words = state.masks.words[slot, position % state.masks.words.shape[1]]
            bits = words.to(logits.device)[:, None] >> torch.arange(32, device=logits.device) & 1
            penalty[bits.view(-1)[: len(logits)] == 0] = torch.inf
        state.penalised_logits[rows.penalised_row[tick_rows[logit_row]]] = logits - penalty
