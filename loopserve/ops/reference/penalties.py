"""`logit_bias` and the penalties."""

import torch

from loopserve.ops.state import Batch
from loopserve.tasks import SCORE


def adjust(batch: Batch) -> None:
    rows, slots = batch.rows, batch.slots
    picked = batch.report.row[: int(batch.report.picks)]
    wanted = (rows.task[picked] != SCORE) & (slots.adjusts[rows.slot[picked]] != 0)
    for pick in wanted.nonzero()[:, 0].tolist():
        slot, position = int(rows.slot[picked[pick]]), int(rows.position[picked[pick]])
        history, biases = batch.history[slot, : position + 1], int(slots.bias_count[slot])
        logits = batch.logits[pick].clone()
        logits[batch.bias_tokens[slot, :biases]] += batch.bias_values[slot, :biases]
        seen, repetition = logits[history], slots.repetition[slot]
        logits[history] = torch.where(seen > 0, seen / repetition, seen * repetition)
        count = history[int(slots.prompt_length[slot]) :].bincount(minlength=len(logits))
        penalty = (count > 0) * (count * slots.frequency[slot] + slots.presence[slot])
        batch.adjusted[rows.adjusted[picked[pick]]] = logits - penalty
