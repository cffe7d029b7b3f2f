"""Attention over records, through PyTorch's fused attention."""

from collections import defaultdict
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from loopserve.ops.limits import SCRATCH_RECORD
from loopserve.ops.reference.int8 import working
from loopserve.ops.state import DeviceState


class PaddedRows(NamedTuple):
    """Sequences of similar length, with equally many rows each, that are padded and attended together."""

    rows: Tensor  # [sequence, query]
    records: Tensor  # [sequence, position]
    visible: Tensor | None  # [sequence, 1, query, position]; None if every query sees everything

    def before(self, count: int) -> "PaddedRows":
        """Without the sequences that start at row `count` or later, which are unread in the model's last layer."""
        if self.rows[-1, 0] < count:
            return self
        kept = self.rows[:, 0] < count
        return PaddedRows(self.rows[kept], self.records[kept], None if self.visible is None else self.visible[kept])


def plan_attention(state: DeviceState) -> list[PaddedRows]:
    count, rows = int(state.counts.computed), state.rows
    table_starts, positions = rows.table_start[:count].tolist(), rows.position[:count].tolist()
    if state.sliding_window:
        record = rows.record[:count]
        state.row_pages[:, :count] = state.record_pages[:, record] * (record != SCRATCH_RECORD)
    alike: defaultdict[tuple[int, int], list[list[int]]] = defaultdict(list)
    # A run's positions are consecutive. Pages in a gap between two runs may be outside both windows, and so unwritten.
    present = (row for row in range(count) if positions[row] >= 0)
    for _, same in groupby(present, lambda row: (table_starts[row], positions[row] - row)):
        run = list(same)
        alike[len(run), max(positions[run[-1]], 63).bit_length()].append(run)
    return [_group(state, torch.tensor(runs, device=rows.table_start.device)) for runs in alike.values()]


def _group(state: DeviceState, rows: Tensor) -> PaddedRows:
    latest, table_start = state.rows.position[rows], state.rows.table_start[rows[:, :1]]
    earliest = (latest + 1 - state.attention_window).clamp(min=0) * bool(state.attention_window)
    if state.prefix_lm:
        whole_prompt = state.slots.prompt_length[table_start // state.page_table.stride(0)] - 1
        latest = torch.where(rows >= state.counts.prompt_start, whole_prompt, latest)
    first, last = earliest.amin(1, keepdim=True), latest.amax(1, keepdim=True)
    position = first + torch.arange(int((last - first).max()) + 1, device=rows.device)
    # Padding repeats the last record, because even a masked NaN would reach the output.
    records = state.page_table.view(-1)[table_start + torch.minimum(position, last)]
    visible = ((position[:, None] >= earliest[..., None]) & (position[:, None] <= latest[..., None]))[:, None]
    return PaddedRows(rows, records, None if visible.all() else visible)


def _with_bias(state: DeviceState, group: PaddedRows, scores: Tensor, extent: int) -> Tensor:
    """The shares of the positions. Both they and the scores are [sequence, head, query, position]."""
    position = state.rows.position[group.rows]
    first = (position[:, :1] + 1 - state.attention_window).clamp(min=0) * bool(state.attention_window)
    distance = (position - first)[:, None, :, None] - torch.arange(scores.shape[3], device=scores.device)
    tables, sinks = (buffer[group.rows].transpose(1, 2) for buffer in (state.relative.bias, state.relative.sinks))
    scores += torch.where(distance < extent, tables.gather(3, distance.clamp(0, extent - 1).expand_as(scores)), 0)
    if group.visible is not None:
        scores.masked_fill_(~group.visible, -torch.inf)
    return torch.cat([scores, sinks[..., None].to(scores)], 3).softmax(3)[..., :-1]


def attend(state: DeviceState, plan: list[PaddedRows], layer: int, scale: float, extent: int = 0) -> None:
    (pool, scales, record_pages, _), width = state.layer_kv(layer), state.attended.shape[1]
    kv_heads, head_dim = pool.shape[2:]
    count = int(state.counts.computed)
    for group in (each.before(count) for each in plan if each.rows[0, 0] < count):
        rows, records, visible = group
        sequences, queries = rows.shape
        pages = (records if record_pages is None else record_pages[records]).view(-1)
        query, kv = working(state, state.query[rows, :width]), pool.index_select(0, pages)
        if scales is not None:
            kv = kv * working(state, scales[pages, ..., None])
        keys, values = kv.unflatten(0, records.shape).permute(2, 0, 3, 1, 4)
        if extent:
            exact = torch.promote_types(query.dtype, torch.float32)
            query = query.to(exact).unflatten(2, (kv_heads, -1, head_dim))
            scores = torch.einsum("sqkgc,skpc->skgqp", query, keys.to(exact)).flatten(1, 2) * scale
            shares = _with_bias(state, group, scores, extent).unflatten(1, (kv_heads, -1))
            out = torch.einsum("skgqp,skpc->sqkgc", shares, values.to(exact))
        elif queries == 1:  # the query heads of one KV head are passed as its queries, so that K and V are read once
            out = functional.scaled_dot_product_attention(
                query.view(sequences, kv_heads, -1, head_dim), keys, values, visible, scale=scale
            )
        else:
            out = functional.scaled_dot_product_attention(
                query.unflatten(2, (-1, head_dim)).transpose(1, 2), keys, values, visible, scale=scale, enable_gqa=True
            ).transpose(1, 2)
        out = out.reshape(sequences, queries, -1)
        if state.query.shape[1] > width:
            out = out * working(state, state.query[rows, width:].float()).sigmoid()
        state.attended[rows] = out.to(state.attended.dtype)
