"""Gives a tick's decode rows to the positions of the draft windows."""

import torch
from torch import Tensor

from loopserve.ops.state import DeviceState


def hidden_row_of(state: DeviceState, slot: Tensor, position: Tensor) -> Tensor:
    return slot * state.draft_width + position % state.draft_width


def first_place(chosen: Tensor) -> Tensor:
    """[slot, 1]: the first place in each draft window that is chosen, or the window's width."""
    return (chosen.cumsum(1) == 0).sum(1, keepdim=True, dtype=torch.int32)


def _wanted_places(state: DeviceState, slot: Tensor, place: Tensor) -> tuple[Tensor, Tensor]:
    """By [slot, place]: the positions that could use a row, and those that need one."""
    slots, count = state.slots, state.slots.open_positions[slot]
    hidden_row = hidden_row_of(state, slot, slots.position[slot] + place)
    depth, draft_pass = state.decode.depth[hidden_row], slots.draft_pass[slot]
    looping = (place < count) & (state.decode.exited[hidden_row] == 0)
    shallow, parked = looping & (depth < draft_pass), looping & (depth == draft_pass)
    drafting = shallow & (depth == torch.where(shallow, depth, -1).amax(1, keepdim=True))
    first_drafting = first_place(drafting)
    is_released = (first_drafting == len(place)) | (first_drafting - first_place(parked) >= slots.block[slot])
    runs = (looping & (depth > draft_pass)) | (parked & is_released) | drafting
    wanted = runs | (place < torch.minimum(first_place(looping & ~runs), count.clamp(min=1)))
    return wanted, wanted & (place <= first_drafting)


def give_out_rows(state: DeviceState) -> tuple[Tensor, Tensor, Tensor]:
    """Each decode row's slot, its place in that slot's draft window, and its `Rows.places`.

    A slot that has stopped gets one row, for a place that is not open. So do the rows that are left over.
    """
    rows, decoding, width = state.rows, int(state.counts.decoding), state.draft_width
    slot = rows.decode_slot[: int(state.counts.decode_seqs)]
    if width == 1:
        return slot, torch.zeros_like(slot), torch.ones_like(slot)
    if state.counts.drops_drafts:
        state.slots.open_positions[slot] = state.slots.open_positions[slot].clamp(max=1)
    place = torch.arange(width, dtype=torch.int32, device=slot.device)
    wanted, needed = _wanted_places(state, slot[:, None], place)
    optional = wanted & ~needed
    rows.wanted_places[: len(slot)], rows.needed_rows[: len(slot)] = (wanted.int() << place).sum(1), needed.sum(1)
    state.report.needed_rows.copy_(needed.sum())
    state.report.optional_rows.copy_(optional.sum())

    ranked = torch.stack([needed, optional])
    given = (ranked & (ranked.flatten().cumsum(0) <= decoding).view_as(ranked)).any(0)
    index, at = given.nonzero(as_tuple=True)
    by_row = torch.zeros((3, decoding), dtype=torch.int32, device=slot.device)
    by_row[1] = width
    places = (given.int() << place).sum(1)[index] * (at == first_place(given)[index, 0])
    by_row[:, : len(index)] = torch.stack([slot[index], at, places])
    return by_row[0], by_row[1], by_row[2]
