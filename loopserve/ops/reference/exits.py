"""The exit rules, and the list of the rows that need logits."""

import torch
from torch import Tensor

from loopserve.ops.limits import STAMP_BITS
from loopserve.ops.reference.blocks import hidden_row_of
from loopserve.ops.state import DeviceState
from loopserve.planning.plan import DRAFT, NOTHING, READ, SAMPLE, ExitRule


def decide_exits(state: DeviceState) -> None:
    rows, report = state.rows, state.report
    decoding, scheduled = int(state.counts.decoding), int(state.counts.scheduled)
    report.loop_words.zero_()
    if not scheduled:
        report.logit_rows.zero_()
        return
    looping = rows.position[:decoding] >= 0
    reads = looping & (state.slots.reads[rows.slot[:decoding]] != 0)
    row, exited = (looping & ~reads).nonzero()[:, 0], rows.exited[:decoding].nonzero()[:, 0]
    if len(exited):
        rows.position[exited] = report.position[exited]
        rows.hidden_row[exited] = hidden_row_of(state, rows.slot[exited], report.position[exited])
    running = rows.position[:decoding] >= 0
    rows.reads[:decoding], rows.last[:decoding] = reads, 0
    if len(row):
        apply_exit_rule(state, row, state_signal(state, row))

    slot = rows.slot[:decoding]
    rows.mask_number[:decoding] = 1
    if len(row := (running & (state.slots.is_constrained[slot] != 0)).nonzero()[:, 0]):
        token, number = read_stamps(state, slot[row], rows.position[row])
        rows.mask_number[row] = number * (token == rows.token[row])
    ends = (rows.last[:decoding] | rows.exited[:decoding]) * (rows.mask_number[:decoding] != 0)
    drafts = running & (state.slots.predicts[slot] != 0)
    if state.has_coda:
        waited = state.counts.waited + ends.sum()
        due = (waited >= running.sum()) | rows.ends[decoding:scheduled].any() | reads.any() | drafts.any()
        state.counts.waited.copy_(waited * ~due)
        ends *= due
    rows.ends[:decoding] = ends | reads | drafts
    task = torch.where(ends != 0, SAMPLE, torch.where(drafts, DRAFT, NOTHING))
    rows.task[:decoding] = torch.where(reads, READ, task)
    with_logits = (rows.task[:scheduled] != NOTHING).nonzero()[:, 0]
    report.row[: len(with_logits)] = with_logits
    report.loops_run[: len(with_logits)] = rows.depth[with_logits] + 1 - rows.exited[with_logits]
    rows.logit_row[with_logits] = torch.arange(len(with_logits), dtype=torch.int32, device=with_logits.device)
    report.logit_rows.fill_(len(with_logits))


def read_stamps(state: DeviceState, slot: Tensor, position: Tensor) -> tuple[Tensor, Tensor]:
    """The token that the mask of each position assumes there, or -1 if it has none, and the mask's publication."""
    stamps, field = state.masks.stamps.to(slot.device), 2**STAMP_BITS
    stamp = stamps[slot, position % stamps.shape[1]]
    is_there = (stamp >= 0) & (stamp % field == position % field)
    return torch.where(is_there, stamp // field % field, -1).int(), (stamp // field**2).int()


def gate_survival(survival: Tensor, gate_logit: Tensor) -> Tensor:
    """The chance of not having exited, after one more loop. The gate's signal is 1 minus this."""
    return survival * (1 - torch.sigmoid(gate_logit))


def rule_holds(rule: Tensor, signal: Tensor, threshold: Tensor) -> Tensor:
    """A negative threshold turns any rule off, and a threshold of 1 turns the gate off."""
    rising = (rule == ExitRule.GATE) | (rule == ExitRule.CONFIDENCE)
    is_on = (threshold >= 0) & ((threshold < 1) | (rule != ExitRule.GATE))
    return is_on & torch.where(rising, signal >= threshold, signal < threshold)


def state_signal(state: DeviceState, row: Tensor) -> Tensor:
    """The signal of the rules that read no logits, and NaN for the others. It moves the gate's survival on."""
    rows, survival = state.rows, state.decode.survival
    rule = state.slots.exit_rule[rows.slot[row]]
    hidden_row, by_gate = hidden_row_of(state, rows.slot[row], rows.position[row]), rule == ExitRule.GATE
    before = survival[hidden_row]
    survival[hidden_row] = torch.where(by_gate, gate_survival(before, state.gate[row]), before)
    return torch.where(
        by_gate, 1 - survival[hidden_row], torch.where(rule == ExitRule.STATE_CHANGE, state.change[row], torch.nan)
    )


def apply_exit_rule(state: DeviceState, row: Tensor, signal: Tensor) -> Tensor:
    """Returns which of these decode rows exit after the loop that they have just run, and updates their windows."""
    rows, slots, decode = state.rows, state.slots, state.decode
    slot, position, loops, hidden_row = rows.slot[row], rows.position[row], rows.depth[row] + 1, rows.hidden_row[row]
    rule, threshold, since_rule = slots.exit_rule[slot], slots.exit_threshold[slot], decode.since_rule[hidden_row]
    since_rule = since_rule + ((since_rule > 0) | rule_holds(rule, signal, threshold))
    by_rule = (since_rule > slots.exit_delay[slot]) & (loops >= slots.min_loops[slot])
    exits = torch.where(position < slots.trace_end[slot], loops >= state.trace[slot, position], by_rule)
    exits |= loops >= slots.max_loops[slot]
    decode.since_rule[hidden_row], decode.depth[hidden_row] = since_rule, loops
    decode.exited[hidden_row] = rows.last[row] = exits.int()
    return exits
