"""Logits after every loop: the exit rules that read them, and per-loop outputs."""

import torch
from torch import Tensor

from loopserve.ops.limits import LOOP_HEADER, RESULT_WORDS
from loopserve.ops.reference.exits import apply_exit_rule, state_signal
from loopserve.ops.state import DeviceState
from loopserve.planning.plan import DRAFT, READ, SAMPLE, ExitRule


def _logit_rows(state: DeviceState, chosen: Tensor) -> Tensor:
    row = state.report.row[: int(state.report.logit_rows)]
    return row[chosen[row] != 0]


def read_logits(state: DeviceState) -> None:
    if not state.report.logit_rows or not len(row := _logit_rows(state, state.rows.reads)):
        return
    rows, slot, vocab = state.rows, state.rows.slot[row], state.logits.shape[1]
    rule, loop, signal = state.slots.exit_rule[slot], rows.depth[row] - int(state.has_coda), state_signal(state, row)
    logits = state.logits[rows.logit_row[row]]
    logits = logits - logits.amax(1, keepdim=True)
    log_mass = logits.logsumexp(1, keepdim=True)
    logprobs = logits - log_mass
    signal = torch.where(rule == ExitRule.ENTROPY, -(logprobs.exp() * logprobs).sum(1), signal)
    signal = torch.where(rule == ExitRule.CONFIDENCE, (-log_mass[:, 0]).exp(), signal)

    compares, keeps = (rule == ExitRule.KL) & (loop > 0), (rule == ExitRule.KL) | (state.slots.loop_logprobs[slot] >= 0)
    before = state.kept_logits[state.kept_rows[slot[compares], loop[compares] - 1]]
    before = before[:, :vocab] - before[:, vocab, None]
    signal[compares] = (before.exp() * (before - logprobs[compares])).sum(1).clamp(min=0)
    state.kept_logits[state.kept_rows[slot[keeps], loop[keeps]], : vocab + 1] = torch.cat([logits, log_mass], 1)[keeps]

    state.signal[slot], decodes = signal, row < state.counts.decoding
    exited = row[decodes][apply_exit_rule(state, row[decodes], signal[decodes])]
    rows.task[row[decodes & (state.slots.predicts[slot] != 0)]] = DRAFT
    rows.task[exited[rows.mask_number[exited] != 0]] = SAMPLE


def report_loops(state: DeviceState) -> None:
    if not state.report.logit_rows:
        return
    rows, slots, report, vocab = state.rows, state.slots, state.report, state.logits.shape[1]
    for row in _logit_rows(state, rows.reads | rows.exited * (rows.task == SAMPLE)).tolist():
        slot, loops = int(rows.slot[row]), int(report.loops_run[rows.logit_row[row]]) - state.has_coda
        wanted, parts = int(slots.loop_logprobs[slot]), [state.signal[slot, None]]
        if wanted >= 0:
            kept = state.kept_logits[state.kept_rows[slot, :loops]]
            logits, log_mass = kept[:, :vocab], kept[:, vocab]
            best = logits[-1].topk(wanted).indices.sort().values  # among equals, the lower token comes first
            best = best[logits[-1, best].argsort(descending=True, stable=True)]
            parts += [best.int(), logits[-1, best] - log_mass[-1]]
        if slots.loop_hidden_states[slot]:
            parts.append(state.hidden[rows.hidden_row[row], : state.residual.shape[1]])
        if wanted >= 0 and rows.task[row] != READ:
            drawn_logit = logits[:, report.token[rows.logit_row[row]]]
            parts += [drawn_logit - log_mass, (logits > drawn_logit[:, None]).sum(1).int() + 1]
        if len(parts) > 1:
            words = torch.cat([part.view(torch.int32) for part in parts])
            size = LOOP_HEADER - 1 + len(words)
            entry = report.body[int(report.logit_rows) * RESULT_WORDS + int(report.loop_words) :][:size]
            entry[0], entry[1], entry[2:] = size, row, words
            report.loop_words.add_(size)
