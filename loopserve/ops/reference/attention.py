"""Attention over records, through PyTorch's fused attention."""

from collections import defaultdict
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from loopserve.ops.reference.int8 import working
from loopserve.ops.state import DeviceState


class PaddedRows(NamedTuple):
    """Sequences of similar length, with equally many rows each, that are padded and attended together."""

    rows: Tensor  # [sequence, query]
    records: Tensor  # [sequence, position]
    visible: Tensor | None  # [sequence, 1, query, position]; None if every query sees everything


def plan_attention(state: DeviceState) -> list[PaddedRows]:
    count, rows = int(state.counts.computed), state.rows
    table_starts, positions = rows.table_start[:count].tolist(), rows.position[:count].tolist()
    alike: defaultdict[tuple[int, int], list[list[int]]] = defaultdict(list)
    for _, same in groupby((row for row in range(count) if positions[row] >= 0), table_starts.__getitem__):
        run = list(same)
        alike[len(run), max(positions[run[-1]], 63).bit_length()].append(run)
    return [_group(state, torch.tensor(runs, device=rows.table_start.device)) for runs in alike.values()]


def _group(state: DeviceState, rows: Tensor) -> PaddedRows:
    own = state.rows.position[rows]
    last = own.amax(1, keepdim=True)
    position = torch.arange(int(last.max()) + 1, device=rows.device)
    # Padding repeats the last record, because even a masked NaN would reach the output.
    records = state.page_table.view(-1)[state.rows.table_start[rows[:, :1]] + torch.minimum(position, last)]
    visible = position <= own[:, None, :, None]
    return PaddedRows(rows, records, None if visible.all() else visible)


def attend(state: DeviceState, plan: list[PaddedRows], layer: int, scale: float) -> None:
    pool = state.pool[:, layer]
    kv_heads, head_dim = pool.shape[2:]
    for rows, records, visible in plan:
        sequences, queries = rows.shape
        query, kv = working(state, state.query[rows]), pool.index_select(0, records.view(-1))
        if state.pool_scales is not None:
            kv = kv * working(state, state.pool_scales[records.view(-1), layer, ..., None])
        keys, values = kv.unflatten(0, records.shape).permute(2, 0, 3, 1, 4)
        if queries == 1:  # the query heads of one KV head are passed as its queries, so that K and V are read once
            out = functional.scaled_dot_product_attention(
                query.view(sequences, kv_heads, -1, head_dim), keys, values, visible, scale=scale
            )
        else:
            out = functional.scaled_dot_product_attention(
                query.unflatten(2, (-1, head_dim)).transpose(1, 2), keys, values, visible, scale=scale, enable_gqa=True
            ).transpose(1, 2)
        state.attended[rows] = out.reshape(sequences, queries, -1).to(state.attended.dtype)
