"""The bookkeeping of a tick: messages, rows, exits and slots."""

import torch
from torch import Tensor

from loopserve.ops.state import FRESH_POSITION, PICK_WORDS, SCRATCH_RECORD, Batch, ExitRule
from loopserve.tasks import DROPPED, GOES_ON, GUESS, NOTHING, SAMPLE


def receive(ring: Tensor, turn: Tensor, words: Tensor) -> None:
    message = ring[int(turn)]
    count = int(message[0])
    addresses, values = message[1 : 1 + 2 * count].to(words.device).view(2, count)
    words[addresses] = values


def send(outbox: Tensor, head: int, ring: Tensor, turn: Tensor) -> None:
    size = head + int(outbox[0]) * PICK_WORDS
    ring[int(turn), :size] = outbox[:size]
    turn.add_(1).remainder_(len(ring))


def _home(batch: Batch, slot: Tensor, position: Tensor) -> Tensor:
    return slot * batch.wave + position % batch.wave


def _wave_of(batch: Batch) -> tuple[Tensor, Tensor]:
    """Each live row's slot, and its place in that slot's wave."""
    live = int(batch.counts.live)
    place = torch.arange(live, dtype=torch.int32, device=batch.table.device) // max(int(batch.counts.fronts), 1)
    return batch.rows.slot[:live], place


def open_rows(batch: Batch) -> None:
    rows, slots, waves, table = batch.rows, batch.slots, batch.waves, batch.table
    live, listed = int(batch.counts.live), int(batch.counts.listed)
    slot_count, loops, positions = table.shape

    slot, place = _wave_of(batch)
    slots.running[slot] = slots.running[slot].clamp(max=live // max(int(batch.counts.fronts), 1))
    present, position = place < slots.running[slot], slots.position[slot] + place
    home = _home(batch, slot, position)
    rows.depth[:live] = depth = waves.depth[home] * present
    rows.token[:live] = waves.token[home] * present
    rows.parked[:live] = parked = waves.left[home] * present
    running = present & (parked == 0)
    rows.position[:live] = torch.where(running, position, -1)
    rows.home[:live] = torch.where(running, home, slot_count * batch.wave)
    rows.adjusted[:listed] = rows.slot[:listed]
    rows.adjusted[:live][place > 0] = slot_count + (place > 0).nonzero()[:, 0].int()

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
    batch.report.loops[:live] = torch.where(running, depth + 1, -depth)
    batch.report.fates[:live] = torch.where(present, GOES_ON, DROPPED)

    position = rows.position[:listed]
    looping = (position >= 0) & (rows.parked[:listed] == 0)
    rows.plane[:listed] = plane = (rows.slot[:listed] * loops + rows.depth[:listed]) * positions
    rows.record[:listed] = torch.where(looping, table.view(-1)[(plane + position) * looping], SCRATCH_RECORD)
    alive = ((position >= 0) | (rows.parked[:listed] != 0)).nonzero()
    batch.counts.computed.fill_(int(alive[-1]) + 1 if len(alive) else 0)


def decide(batch: Batch, rule: ExitRule) -> None:
    rows, report, live, listed = batch.rows, batch.report, int(batch.counts.live), int(batch.counts.listed)
    row, parked = (rows.position[:live] >= 0).nonzero()[:, 0], rows.parked[:live].nonzero()[:, 0]
    slot, place = (each[parked] for each in _wave_of(batch))
    rows.position[parked] = position = batch.slots.position[slot] + place
    rows.home[parked] = _home(batch, slot, position)
    running = rows.position[:live] >= 0
    rows.last[:live] = 0
    rows.last[row] = _leave(batch, row, rule).int()

    ends = rows.last[:live] | rows.parked[:live]
    if batch.has_coda:
        waited = batch.counts.waited + ends.sum()
        due = (waited >= running.sum()) | rows.ends[live:listed].any()
        batch.counts.waited.copy_(waited * ~due)
        ends *= due
    rows.ends[:live] = ends
    rows.task[:live] = torch.where(
        ends != 0, SAMPLE, torch.where(running & (live > batch.counts.fronts), GUESS, NOTHING)
    )
    picked = (rows.task[:listed] != NOTHING).nonzero()[:, 0]
    report.row[: len(picked)], report.depth[: len(picked)] = picked, rows.depth[picked] + 1 - rows.parked[picked]
    rows.pick[picked] = torch.arange(len(picked), dtype=torch.int32, device=picked.device)
    report.picks.fill_(len(picked))


def _leave(batch: Batch, row: Tensor, rule: ExitRule) -> Tensor:
    """Which of these rows, each of which has just run a loop, leave."""
    rows, slots, waves, gate, home = batch.rows, batch.slots, batch.waves, batch.gate[row], batch.rows.home[row]
    slot, position, loops = rows.slot[row], rows.position[row], rows.depth[row] + 1
    held, threshold, judged = waves.held[home], slots.threshold[slot], loops > batch.has_coda
    if rule == ExitRule.HAZARD:
        waves.survival[home] = survival = waves.survival[home] * torch.where(judged, 1 - torch.sigmoid(gate), 1)
        holds = (1 - survival >= threshold) & (threshold < 1)
    else:
        holds = (gate < threshold) & (rule == ExitRule.CHANGE)
    held = held + ((held > 0) | (holds & judged))
    by_rule = (held > slots.delay[slot]) & (loops >= slots.min_loops[slot])
    leaves = torch.where(position < slots.trace_end[slot], loops >= batch.trace[slot, position], by_rule)
    leaves |= loops >= slots.max_loops[slot]
    waves.held[home], waves.depth[home], waves.left[home] = held, loops, leaves.int()
    return leaves


def advance(batch: Batch) -> None:
    rows, slots, waves, report = batch.rows, batch.slots, batch.waves, batch.report
    live, fronts = int(batch.counts.live), int(batch.counts.fronts)
    row = report.row[: int(report.picks)]
    row = row[(row < fronts) | ((row >= live) & (rows.task[row] == SAMPLE))]  # where each walk starts
    final = torch.ones_like(row, dtype=torch.bool)
    count = torch.where(row < live, slots.running[rows.slot[row]], 1)  # of the positions from this one on
    while len(row):
        slot, position, pick = rows.slot[row], rows.position[row] + 1, rows.pick[row]
        token, final, own = report.token[pick], final & (rows.task[row] == SAMPLE), row < live
        home = rows.home[row[own]]
        kept = waves.guess[home] == token[own]
        waves.guessed_at[home] = torch.where(kept, waves.guessed_at[home], report.depth[pick[own]])
        waves.guess[home] = token[own]
        report.fates[row[own & final]] = waves.guessed_at[home][final[own]]
        slots.position[slot[final]] = position[final]

        holds = (count > 1) & (waves.token[_home(batch, slot, position)] == token)
        for behind in range(1, batch.wave):
            report.fates[row[~holds & (behind < count)] + behind * fronts] = DROPPED
        _start(batch, slot[~holds], position[~holds], token[~holds])
        row, final, count = row[holds] + fronts, final[holds], count[holds] - 1


def _start(batch: Batch, slot: Tensor, position: Tensor, token: Tensor) -> None:
    """End each wave with this position, or just before it."""
    slots, ahead = batch.slots, position - batch.slots.position[slot]
    listed = torch.arange(batch.stops.shape[1], device=slot.device) < slots.stop_count[slot, None]
    stops = ((batch.stops[slot] == token[:, None]) & listed).any(1) | (position >= slots.last_position[slot])
    starts = ~stops & ((ahead == 0) | (ahead * batch.counts.fronts < batch.counts.live))
    slots.running[slot] = ahead + starts
    slot, position, token = slot[starts], position[starts], token[starts]
    home = _home(batch, slot, position)
    batch.waves.token[home] = batch.history[slot, position] = token
    for name, value in FRESH_POSITION.items():
        getattr(batch.waves, name)[home] = value


def copy_skipped(batch: Batch) -> None:
    rows = batch.rows
    row = rows.last[: int(batch.counts.stepped)].nonzero()[:, 0]
    level = torch.arange(batch.table.shape[1], device=row.device)
    skipped = (level > rows.depth[row, None]) & (level < batch.slots.max_loops[rows.slot[row], None])
    index, at = skipped.nonzero(as_tuple=True)
    row = row[index]
    batch.pool[batch.table[rows.slot[row], at, rows.position[row]]] = batch.pool[rows.record[row]]
