"""The bookkeeping of a tick: messages, rows and slots."""

import torch
from torch import Tensor

from loopserve.ops.limits import RESULT_WORDS, SCRATCH_RECORD
from loopserve.ops.state import FRESH_POSITION, DeviceState
from loopserve.planning.plan import CONTINUES, READ, REJECTED, SAMPLE


def apply_commands(ring: Tensor, turn: Tensor, words: Tensor) -> None:
    message = ring[int(turn)]
    count = int(message[0])
    addresses, values = message[1 : 1 + 2 * count].to(words.device).view(2, count)
    words[addresses] = values


def send_report(report: Tensor, header: int, ring: Tensor, turn: Tensor) -> None:
    size = header + int(report[0]) * RESULT_WORDS + int(report[1])
    ring[int(turn), :size] = report[:size]
    turn.add_(1).remainder_(len(ring))


def hidden_row_of(state: DeviceState, slot: Tensor, position: Tensor) -> Tensor:
    return slot * state.draft_width + position % state.draft_width


def slots_and_places(state: DeviceState) -> tuple[Tensor, Tensor]:
    """Each decode row's slot, and its place in that slot's draft window."""
    decoding = int(state.counts.decoding)
    place = torch.arange(decoding, dtype=torch.int32, device=state.page_table.device) // max(
        int(state.counts.decode_seqs), 1
    )
    return state.rows.slot[:decoding], place


def prepare_rows(state: DeviceState) -> None:
    rows, slots, decode, page_table = state.rows, state.slots, state.decode, state.page_table
    decoding, scheduled = int(state.counts.decoding), int(state.counts.scheduled)
    slot_count, loops, positions = page_table.shape

    slot, place = slots_and_places(state)
    slots.open_positions[slot] = slots.open_positions[slot].clamp(max=decoding // max(int(state.counts.decode_seqs), 1))
    present, position = place < slots.open_positions[slot], slots.position[slot] + place
    hidden_row = hidden_row_of(state, slot, position)
    depth = decode.depth[hidden_row] * present
    rows.token[:decoding] = decode.token[hidden_row] * present
    rows.exited[:decoding] = exited = decode.exited[hidden_row] * present
    running = present & (exited == 0)
    rows.position[:decoding] = torch.where(running, position, -1)
    rows.hidden_row[:decoding] = torch.where(running, hidden_row, slot_count * state.draft_width)
    rows.penalised_row[:scheduled] = rows.slot[:scheduled]
    if decoding > state.counts.decode_seqs:
        rows.penalised_row[:decoding][place > 0] = slot_count + (place > 0).nonzero()[:, 0].int()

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
    state.report.outcomes[:decoding] = torch.where(present, CONTINUES, REJECTED)

    position = rows.position[:scheduled]
    looping = (position >= 0) & (rows.exited[:scheduled] == 0)
    rows.table_start[:scheduled] = table_start = (rows.slot[:scheduled] * loops + rows.depth[:scheduled]) * positions
    rows.record[:scheduled] = torch.where(
        looping, page_table.view(-1)[(table_start + position) * looping], SCRATCH_RECORD
    )
    alive = ((position >= 0) | (rows.exited[:scheduled] != 0)).nonzero()
    state.counts.computed.fill_(int(alive[-1]) + 1 if len(alive) else 0)


def accept_tokens(state: DeviceState) -> None:
    if not state.report.logit_rows:
        return
    rows, slots, decode, report = state.rows, state.slots, state.decode, state.report
    decoding, decode_seqs = int(state.counts.decoding), int(state.counts.decode_seqs)
    row = report.row[: int(report.logit_rows)]
    row = row[torch.where(row < decoding, (row < decode_seqs) & (rows.task[row] != READ), rows.task[row] == SAMPLE)]
    final = torch.ones_like(row, dtype=torch.bool)  # of each window's first row
    count = torch.where(row < decoding, slots.open_positions[rows.slot[row]], 1)  # of the positions from this one on
    while len(row):
        slot, position, logit_row = rows.slot[row], rows.position[row] + 1, rows.logit_row[row]
        token, final, is_decode = report.token[logit_row], final & (rows.task[row] == SAMPLE), row < decoding
        hidden_row = rows.hidden_row[row[is_decode]]
        kept = decode.draft[hidden_row] == token[is_decode]
        decode.drafted_at[hidden_row] = torch.where(
            kept, decode.drafted_at[hidden_row], report.loops_run[logit_row[is_decode]]
        )
        decode.draft[hidden_row] = token[is_decode]
        report.outcomes[row[is_decode & final]] = decode.drafted_at[hidden_row][final[is_decode]]
        slots.position[slot[final]] = position[final]

        accepted = (count > 1) & (decode.token[hidden_row_of(state, slot, position)] == token)
        for behind in range(1, min(state.draft_width, int(count.max()))):
            report.outcomes[row[~accepted & (behind < count)] + behind * decode_seqs] = REJECTED
        _start_position(state, slot[~accepted], position[~accepted], token[~accepted])
        row, final, count = row[accepted] + decode_seqs, final[accepted], count[accepted] - 1


def _start_position(state: DeviceState, slot: Tensor, position: Tensor, token: Tensor) -> None:
    """Start this position as the last of its draft window, unless the sample ends or the window is full."""
    slots, place = state.slots, position - state.slots.position[slot]
    listed = torch.arange(state.stops.shape[1], device=slot.device) < slots.stop_count[slot, None]
    stops = ((state.stops[slot] == token[:, None]) & listed).any(1) & (position >= slots.forced_end[slot])
    stops |= position >= slots.last_position[slot]
    starts = ~stops & ((place == 0) | (place * state.counts.decode_seqs < state.counts.decoding))
    slots.open_positions[slot] = place + starts
    slot, position, token = slot[starts], position[starts], token[starts]
    hidden_row = hidden_row_of(state, slot, position)
    state.decode.token[hidden_row] = state.history[slot, position] = token
    for name, value in FRESH_POSITION.items():
        getattr(state.decode, name)[hidden_row] = value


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
