"""Differentiable attention over packed positions. Later positions see the KV of the last loop that a position ran."""

from itertools import groupby

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from loopserve.planning.plan import Ints
from loopserve.training.ops import LayerOps, Layout
from loopserve.training.packing import Packing

_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]  # cuDNN plans each new shape


class Padding:
    """PyTorch's attention takes rectangles, so samples within a factor of two in length are padded together."""

    def __init__(
        self, packing: Packing, frequencies: Tensor, sliding_frequencies: Tensor | None, device: torch.device
    ) -> None:
        self.device, self.shapes = device, list[tuple[int, int]]()
        tables, count = packing.tables, len(packing.token)
        order = sorted((index for index, table in enumerate(tables) if len(table)), key=lambda at: len(tables[at]))
        starts, end = np.zeros(len(tables), np.int64), 0
        for _, alike in groupby(order, lambda at: max(len(tables[at]) - 1, 15).bit_length()):
            members = list(alike)
            width = len(tables[members[-1]])
            self.shapes.append((len(members), width))
            starts[members], end = end + width * np.arange(len(members)), end + width * len(members)
        table = np.arange(end) % count  # nothing attends to the padding, so any position will do there
        for index in order:
            table[starts[index] : starts[index] + len(tables[index])] = tables[index]
        self._table, self._places = table, starts[packing.sample] + packing.place
        copy_starts = np.concatenate([[0], np.bincount(table, minlength=count).cumsum()])
        self._by_place = [self.indices(each) for each in (table, np.argsort(table, kind="stable"), copy_starts)]
        both = torch.stack([frequencies, frequencies if sliding_frequencies is None else sliding_frequencies])
        angles = self.indices(packing.place)[:, None] * both.to(device)[:, None]
        self.cos_sin = torch.complex(angles.cos(), angles.sin())
        """[without a window or with one, position, pair of channels]."""

    def layout(self, positions: Ints) -> Layout:
        """For a loop in which these positions run."""
        places, position_rows = self._places[positions], np.full(len(self._places), -1)
        place_rows = np.full(len(self._table), -1)
        position_rows[positions] = place_rows[places] = np.arange(len(positions))
        return Layout(*map(self.indices, (positions, places, position_rows, place_rows)), *self._by_place)

    def indices(self, values: NDArray[np.integer]) -> Tensor:
        return torch.from_numpy(values.astype(np.int64)).to(self.device, non_blocking=True)

    def rectangles(self, padded: Tensor) -> list[Tensor]:
        """From [place, head, channel] to [sample, head, position, channel] for each group."""
        sizes = [samples * width for samples, width in self.shapes]
        groups = padded.split(sizes) if len(sizes) > 1 else [padded]  # the gradient of a split is a copy
        return [group.unflatten(0, shape).transpose(1, 2) for group, shape in zip(groups, self.shapes, strict=True)]


class Rows:
    """The positions that run one loop."""

    def __init__(self, padding: Padding, positions: Ints, exited: Tensor | None = None) -> None:
        """A row that has `exited` still runs, but only it sees its new KV. Others see the KV that it exited with."""
        self.positions, self._padding, self._layout = positions, padding, padding.layout(positions)
        self.index, self._exited = self._layout.row_positions, exited

    def attend(
        self,
        ops: LayerOps,
        heads: Tensor,
        earlier: Tensor | None,
        *,
        kv_heads: int,
        gains: Tensor | None,
        scale: float,
        window: int,
    ) -> tuple[Tensor, Tensor]:
        """Takes the heads of Q, K and V before RoPE. `gains` multiply the queries after it.

        Also returns the KV for the next loop. Like `earlier`, that is [position, K or V, head, channel].
        """
        padding, layout = self._padding, self._layout
        cos_sin = padding.cos_sin[int(window > 0)]
        query, key, value, latest = ops.pad_heads(heads, earlier, cos_sin, layout, kv_heads)
        queries, keys, values = map(padding.rectangles, (query if gains is None else query * gains, key, value))
        if earlier is not None and self._exited is not None:
            exited = self._exited.new_zeros(len(latest)).index_copy_(0, self.index, self._exited)
            latest = torch.where(exited[:, None, None, None], earlier, latest)
            others = latest.index_select(0, layout.place_positions).unbind(1)
            keys, values = (
                [torch.cat(pair, 2) for pair in zip(padding.rectangles(seen), fresh, strict=True)]
                for seen, fresh in zip(others, (keys, values), strict=True)
            )
        with sdpa_kernel(_BACKENDS):
            groups = [_attend(*group, scale, window) for group in zip(queries, keys, values, strict=True)]
        return ops.unpad(groups[0] if len(groups) == 1 else torch.cat(groups), layout), latest


def _attend(query: Tensor, keys: Tensor, values: Tensor, scale: float, window: int) -> Tensor:
    """If `keys` and `values` are twice as long as `query`, their second half is what each position sees of itself."""
    mask, group, length = None, query.shape[1] // keys.shape[1], query.shape[2]
    if keys.shape[2] > length or 0 < window < length:
        mask = torch.ones(length, length, dtype=torch.bool, device=query.device).tril().triu(1 - (window or length))
        if keys.shape[2] > length:
            mask = torch.cat([mask.tril(-1), mask.triu()], 1)
    if group > 1:
        keys, values = keys.repeat_interleave(group, 1), values.repeat_interleave(group, 1)
    attended = F.scaled_dot_product_attention(query, keys, values, mask, is_causal=mask is None, scale=scale)
    return attended.transpose(1, 2).flatten(0, 1).flatten(1)
