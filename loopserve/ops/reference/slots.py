"""The bookkeeping of a tick: messages, rows, exits and slots."""

import torch
from torch import Tensor

from loopserve.ops.state import PICK_WORDS, SCRATCH_RECORD, Batch, ExitRule
from loopserve.tasks import NOTHING, SAMPLE


def receive(ring: Tensor, turn: Tensor, words: Tensor) -> None:
    message = ring[int(turn)]
    count = int(message[0])
    addresses, values = message[1 : 1 + 2 * count].to(words.device).view(2, count)
    words[addresses] = values


def send(outbox: Tensor, head: int, ring: Tensor, turn: Tensor) -> None:
    size = head + int(outbox[0]) * PICK_WORDS
    ring[int(turn), :size] = outbox[:size]
    turn.add_(1).remainder_(len(ring))


def open_rows(batch: Batch) -> None:
    rows, slots, table = batch.rows, batch.slots, batch.table
    live, listed = int(batch.counts.live), int(batch.counts.listed)
    scratch_slot, loops, positions = table.shape

    slot = rows.slot[:live]
    running = slots.running[slot] != 0
    rows.position[:live] = position = torch.where(running, slots.position[slot], -1)
    rows.depth[:live] = depth = slots.depth[slot] * running
    rows.token[:live] = slots.token[slot] * running
    rows.home[:live] = torch.where(running, slot, scratch_slot)
    rows.parked[:live] = parked = slots.left[slot] * running
    running &= parked == 0

    level = torch.arange(loops, device=table.device)
    if batch.copies_kv:
        used = slots.max_loops[slot] * (running & (depth == 0))
        entered = level < used[:, None]
    else:
        used = running.int()
        entered = running[:, None] & (level >= depth[:, None])
    row, at = entered.nonzero(as_tuple=True)
    table[slot[row], at, position[row]] = batch.grants[:live].expand(live, loops)[row, at]
    batch.report.used[:live] = used
    batch.report.loops[:live] = (depth + 1) * running

    position = rows.position[:listed]
    looping = (position >= 0) & (rows.parked[:listed] == 0)
    rows.plane[:listed] = plane = (rows.slot[:listed] * loops + rows.depth[:listed]) * positions
    rows.record[:listed] = torch.where(looping, table.view(-1)[(plane + position) * looping], SCRATCH_RECORD)
    alive = (position >= 0).nonzero()
    batch.counts.computed.fill_(int(alive[-1]) + 1 if len(alive) else 0)


def decide(batch: Batch, rule: ExitRule) -> None:
    rows, report, live, listed = batch.rows, batch.report, int(batch.counts.live), int(batch.counts.listed)
    running = rows.position[:live] >= 0
    row = (running & (rows.parked[:live] == 0)).nonzero()[:, 0]
    rows.last[:live] = 0
    rows.last[row] = _leave(batch, row, rule).int()

    ends = rows.last[:live] | rows.parked[:live]
    if batch.has_coda:
        waited = batch.counts.waited + ends.sum()
        due = (waited >= running.sum()) | rows.ends[live:listed].any()
        batch.counts.waited.copy_(waited * ~due)
        ends *= due
    rows.ends[:live] = ends
    rows.task[:live] = torch.where(ends != 0, SAMPLE, NOTHING)
    picked = (rows.task[:listed] != NOTHING).nonzero()[:, 0]
    report.row[: len(picked)], report.depth[: len(picked)] = picked, rows.depth[picked] + 1 - rows.parked[picked]
    report.picks.fill_(len(picked))


def _leave(batch: Batch, row: Tensor, rule: ExitRule) -> Tensor:
    """Which of these rows, each of which has just run a loop, leave."""
    rows, slots, gate = batch.rows, batch.slots, batch.gate[row]
    slot, position, loops = rows.slot[row], rows.position[row], rows.depth[row] + 1
    held, threshold, judged = slots.held[slot], slots.threshold[slot], loops > batch.has_coda
    if rule == ExitRule.HAZARD:
        slots.survival[slot] = survival = slots.survival[slot] * torch.where(judged, 1 - torch.sigmoid(gate), 1)
        holds = (1 - survival >= threshold) & (threshold < 1)
    else:
        holds = (gate < threshold) & (rule == ExitRule.CHANGE)
    held = held + ((held > 0) | (holds & judged))
    by_rule = (held > slots.delay[slot]) & (loops >= slots.min_loops[slot])
    leaves = torch.where(position < slots.trace_end[slot], loops >= batch.trace[slot, position], by_rule)
    leaves |= loops >= slots.max_loops[slot]
    slots.held[slot], slots.depth[slot], slots.left[slot] = held, loops, leaves.int()
    return leaves


def advance(batch: Batch) -> None:
    rows, slots, report = batch.rows, batch.slots, batch.report
    picks = int(report.picks)
    drawn = rows.task[report.row[:picks]] == SAMPLE
    row, token = report.row[:picks][drawn], report.token[:picks][drawn]
    slot, position = rows.slot[row], rows.position[row] + 1
    listed = torch.arange(batch.stops.shape[1], device=slot.device) < slots.stop_count[slot, None]
    stops = ((batch.stops[slot] == token[:, None]) & listed).any(1) | (position >= slots.last_position[slot])
    slots.running[slot] = (~stops).int()
    slots.token[slot], slots.position[slot] = token, position
    batch.history[slot, position] = token
    slots.depth[slot], slots.held[slot], slots.left[slot], slots.survival[slot] = 0, 0, 0, 1.0


def copy_skipped(batch: Batch) -> None:
    rows = batch.rows
    row = rows.last[: int(batch.counts.stepped)].nonzero()[:, 0]
    level = torch.arange(batch.table.shape[1], device=row.device)
    skipped = (level > rows.depth[row, None]) & (level < batch.slots.max_loops[rows.slot[row], None])
    index, at = skipped.nonzero(as_tuple=True)
    row = row[index]
    batch.pool[batch.table[rows.slot[row], at, rows.position[row]]] = batch.pool[rows.record[row]]
