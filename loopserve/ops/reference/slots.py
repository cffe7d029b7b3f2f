"""The bookkeeping of a tick: messages, rows and slots."""

import torch
from torch import Tensor

from loopserve.ops.limits import RESULT_WORDS, SCRATCH_RECORD
from loopserve.ops.reference.blocks import give_out_rows, hidden_row_of
from loopserve.ops.state import DeviceState


def apply_commands(ring: Tensor, turn: Tensor, words: Tensor) -> None:
    message = ring[int(turn)]
    count = int(message[0])
    addresses, values = message[1 : 1 + 2 * count].to(words.device).view(2, count)
    words[addresses] = values


def send_report(report: Tensor, header: int, ring: Tensor, turn: Tensor) -> None:
    size = header + int(report[0]) * RESULT_WORDS + int(report[1])
    ring[int(turn), :size] = report[:size]
    turn.add_(1).remainder_(len(ring))


def prepare_rows(state: DeviceState) -> None:
    rows, slots, decode, page_table = state.rows, state.slots, state.decode, state.page_table
    decoding, scheduled = int(state.counts.decoding), int(state.counts.scheduled)
    slot_count, loops, positions = page_table.shape
    if not scheduled:
        state.counts.computed.zero_()
        state.counts.read.zero_()
        return

    slot, place, places = give_out_rows(state)
    present, position = place < slots.open_positions[slot], slots.position[slot] + place
    rows.slot[:decoding], rows.places[:decoding] = slot, places * present
    hidden_row = hidden_row_of(state, slot, position)
    depth = decode.depth[hidden_row] * present
    rows.token[:decoding] = decode.token[hidden_row] * present
    rows.exited[:decoding] = exited = decode.exited[hidden_row] * present
    running = present & (exited == 0)
    rows.position[:decoding] = torch.where(running, position, -1)
    rows.hidden_row[:decoding] = torch.where(running, hidden_row, slot_count * state.draft_width)
    rows.penalised_row[:scheduled] = rows.slot[:scheduled]
    rows.penalised_row[:decoding] = torch.where(present & (place > 0), slot_count + state.row_index[:decoding], slot)
    state.report.slot[:decoding], state.report.position[:decoding] = slot, position * present

    loop, starts = torch.arange(loops, device=page_table.device), running & (depth == 0)
    if state.copies_kv:
        used = slots.max_loops[slot] * starts
        entered = loop < used[:, None]
    else:
        used = running.int() + starts * state.has_coda
        entered = running[:, None] & (loop >= depth[:, None])
    row, at = entered.nonzero(as_tuple=True)
    page_table[slot[row], at, position[row]] = state.new_records[row, torch.minimum(at - depth[row], used[row] - 1)]
    rows.depth[:decoding] = depth = depth + starts * state.has_coda
    state.report.used[:decoding] = used
    state.report.loops[:decoding] = torch.where(running, depth + 1, -depth)
    state.report.outcome[:decoding] = state.report.settled[:decoding] = state.report.rejects_from[:decoding] = 0

    position = rows.position[:scheduled]
    writes = (position >= slots.cached_end[rows.slot[:scheduled]].clamp(min=0)) & (rows.exited[:scheduled] == 0)
    rows.table_start[:scheduled] = table_start = (rows.slot[:scheduled] * loops + rows.depth[:scheduled]) * positions
    rows.record[:scheduled] = torch.where(
        writes, page_table.view(-1)[(table_start + position) * writes], SCRATCH_RECORD
    )
    alive = ((position >= 0) | (rows.exited[:scheduled] != 0)).nonzero()
    state.counts.computed.fill_(int(alive[-1]) + 1 if len(alive) else 0)
    torch.sub(state.counts.computed, state.counts.unread, out=state.counts.read)


def copy_skipped(state: DeviceState) -> None:
    rows = state.rows
    row = rows.last[: int(state.counts.prompt_start)].nonzero()[:, 0]
    loop = torch.arange(state.page_table.shape[1], device=row.device)
    skipped = (loop > rows.depth[row, None]) & (loop < state.slots.max_loops[rows.slot[row], None])
    index, at = skipped.nonzero(as_tuple=True)
    row = row[index]
    source, target = rows.record[row], state.page_table[rows.slot[row], at, rows.position[row]]
    if state.sliding_window:
        source, target = state.record_pages[:, source], state.record_pages[:, target]
    for view in (state.pool, state.pool_scales):
        if view is not None:
            view[target] = view[source]
