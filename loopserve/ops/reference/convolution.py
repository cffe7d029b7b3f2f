"""Short convolutions, whose earlier inputs are in other rows of the tick or in the slot's history."""

import torch
from torch import Tensor

from loopserve.ops import Convolution
from loopserve.ops.reference.int8 import working
from loopserve.ops.state import DeviceState


def plan_history(state: DeviceState) -> None:
    if not (count := int(state.counts.computed)):
        return
    conv, position, table_start = state.conv, state.rows.position[:count, None], state.rows.table_start[:count, None]
    entries, reach = conv.entries.shape[2], conv.earlier_rows.shape[1]
    ring, first_entry = entries - reach, table_start // state.page_table.shape[2] * entries
    tables = table_start.long() << 32
    keys, order = (tables + position)[:, 0].sort()

    def row_at(wanted: Tensor) -> Tensor:
        """The row of the same slot and pass at each position, or -1."""
        place = torch.searchsorted(keys, tables + wanted).clamp(max=count - 1)
        return torch.where(keys[place] == tables + wanted, order[place], -1)

    earlier = position + torch.arange(-reach, 0, device=position.device)
    conv.earlier_rows[:count] = earlier_rows = row_at(earlier)
    is_stored = (earlier >= 0) & (earlier_rows < 0)
    is_moved = is_stored & (row_at(earlier + ring) >= 0)
    in_ring, spare = first_entry + earlier % ring, first_entry + ring + earlier % reach
    conv.entries.flatten(0, 2)[spare[is_moved]] = conv.entries.flatten(0, 2)[in_ring[is_moved]]
    conv.earlier_entries[:count] = torch.where(is_moved, spare, torch.where(is_stored, in_ring, -1))
    conv.own_entry[:count] = torch.where(row_at(position + ring) < 0, first_entry + position % ring, -1)[:, 0]


def convolve(state: DeviceState, x: Tensor, convolution: Convolution, own_taps: Tensor | None = None) -> Tensor:
    """`x` has a row for each of the state's. `own_taps` [row, tap, channel] are added to the convolution's."""
    history, count = convolution.history(state), len(x)
    own, rows, entries = (part[:count] for part in state.conv[1:])
    x = x.to(history.dtype)
    stored = torch.where(entries[..., None] >= 0, history[entries], 0)
    inputs = torch.cat([torch.where(rows[..., None] >= 0, x[rows], stored), x[:, None]], 1).float()
    inputs = working(state, inputs)
    history[own[own >= 0]] = x[own >= 0]
    taps = convolution.taps if own_taps is None else convolution.taps + own_taps
    return ((inputs * taps).sum(1) + inputs[:, -1]) * convolution.scale
