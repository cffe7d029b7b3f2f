"""The bookkeeping of a tick: messages, rows, exits and slots."""

import torch
from torch import Tensor

from loopserve.ops.state import PICK_WORDS, SCRATCH_RECORD, Batch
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
    rows.source[:live] = rows.home[:live] = torch.where(running, slot, scratch_slot)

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
    rows.plane[:listed] = plane = (rows.slot[:listed] * loops + rows.depth[:listed]) * positions
    rows.record[:listed] = torch.where(position >= 0, table.view(-1)[plane + position.clamp(min=0)], SCRATCH_RECORD)
    alive = (position >= 0).nonzero()
    batch.counts.computed.fill_(int(alive[-1]) + 1 if len(alive) else 0)


def decide(batch: Batch) -> None:
    rows, slots = batch.rows, batch.slots
    live, listed = int(batch.counts.live), int(batch.counts.listed)
    row = (rows.position[:live] >= 0).nonzero()[:, 0]
    slot, position, loops = rows.slot[row], rows.position[row], rows.depth[row] + 1

    survival = slots.survival[slot] * (1 - torch.sigmoid(batch.gate[row]))
    held = slots.held[slot]
    held = held + ((held > 0) | (1 - survival >= slots.threshold[slot]))
    by_gate = (held > slots.delay[slot]) & (loops >= slots.min_loops[slot])
    leaves = torch.where(position < slots.trace_end[slot], loops >= batch.trace[slot, position], by_gate)
    leaves |= loops >= slots.max_loops[slot]
    slots.survival[slot], slots.held[slot], slots.depth[slot] = survival, held, loops

    rows.last[:live] = 0
    rows.last[row] = leaves.int()
    rows.task[:live] = torch.where(rows.last[:live] != 0, SAMPLE, NOTHING)
    picked = (rows.task[:listed] != NOTHING).nonzero()[:, 0]
    batch.report.row[: len(picked)] = picked
    batch.report.picks.fill_(len(picked))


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
    slots.depth[slot], slots.held[slot], slots.survival[slot] = 0, 0, 1.0


def copy_skipped(batch: Batch) -> None:
    rows = batch.rows
    row = rows.last[: int(batch.counts.stepped)].nonzero()[:, 0]
    level = torch.arange(batch.table.shape[1], device=row.device)
    skipped = (level > rows.depth[row, None]) & (level < batch.slots.max_loops[rows.slot[row], None])
    index, at = skipped.nonzero(as_tuple=True)
    row = row[index]
    batch.pool[batch.table[rows.slot[row], at, rows.position[row]]] = batch.pool[rows.record[row]]
