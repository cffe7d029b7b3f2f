"""Differentiable attention over packed positions. Later positions see the KV of the last loop that a position ran."""

from itertools import groupby

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from loopserve.planning.plan import Ints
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
        self.table = self.indices(table)
        """The position in each padded place."""
        self.places = self.indices(starts[packing.sample] + packing.place)
        """Where each position's query goes."""
        both = torch.stack([frequencies, frequencies if sliding_frequencies is None else sliding_frequencies])
        angles = self.indices(packing.place)[:, None, None] * both.to(device)
        self.cos_sin = torch.complex(angles.cos(), angles.sin())
        """[position, without a window or with one, pair of channels]."""

    def indices(self, values: NDArray[np.integer]) -> Tensor:
        return torch.from_numpy(values.astype(np.int64)).to(self.device, non_blocking=True)

    def rectangles(self, padded: Tensor) -> list[Tensor]:
        """From [place, ..., channel] to [sample, ..., position, channel] for each group."""
        groups = padded.split([samples * width for samples, width in self.shapes])
        return [group.unflatten(0, shape).movedim(1, -2) for group, shape in zip(groups, self.shapes, strict=True)]


class Rows:
    """The positions that run one loop."""

    def __init__(self, padding: Padding, positions: Ints, exited: Tensor | None = None) -> None:
        """A row that has `exited` still runs, but only it sees its new KV. Others see the KV that it exited with."""
        self.positions, self.index, self._padding, self._exited = positions, padding.indices(positions), padding, exited
        self._places, self._cos_sin = padding.places[self.index], padding.cos_sin[self.index]

    def rotate(self, heads: Tensor, window: int) -> Tensor:
        """RoPE on adjacent channels."""
        wide = heads.to(torch.promote_types(heads.dtype, torch.float32)).contiguous()
        turned = torch.view_as_complex(wide.unflatten(2, (-1, 2))) * self._cos_sin[:, int(window > 0), None]
        return torch.view_as_real(turned).flatten(2).to(heads.dtype)

    def attend(
        self, query: Tensor, fresh: Tensor, earlier: Tensor | None, scale: float, window: int
    ) -> tuple[Tensor, Tensor]:
        """Also returns the KV for the next loop. Like `earlier`, that is [position, K or V, head, channel]."""
        padding, latest = self._padding, fresh
        if earlier is not None:
            if self._exited is not None:
                latest = torch.where(self._exited[:, None, None, None], earlier.index_select(0, self.index), fresh)
            latest = earlier.index_copy(0, self.index, latest)
        seen = padding.rectangles(latest.index_select(0, padding.table))
        if self._exited is not None:
            seen = [torch.cat(pair, 3) for pair in zip(seen, self._padded(fresh), strict=True)]
        with sdpa_kernel(_BACKENDS):
            groups = [_attend(*pair, scale, window) for pair in zip(self._padded(query), seen, strict=True)]
        attended = groups[0] if len(groups) == 1 else torch.cat(groups)
        return attended.index_select(0, self._places), latest

    def _padded(self, rows: Tensor) -> list[Tensor]:
        padded = rows.new_zeros(len(self._padding.table), *rows.shape[1:])
        return self._padding.rectangles(padded.index_copy_(0, self._places, rows))


def _attend(query: Tensor, kv: Tensor, scale: float, window: int) -> Tensor:
    """If `kv` is twice as long as `query`, its second half is what each position sees of itself."""
    mask, group, length = None, query.shape[1] // kv.shape[2], query.shape[2]
    if kv.shape[3] > length or 0 < window < length:
        mask = torch.ones(length, length, dtype=torch.bool, device=query.device).tril().triu(1 - (window or length))
        if kv.shape[3] > length:
            mask = torch.cat([mask.tril(-1), mask.triu()], 1)
    keys, values = (kv.repeat_interleave(group, 2) if group > 1 else kv).unbind(1)
    attended = F.scaled_dot_product_attention(query, keys, values, mask, is_causal=mask is None, scale=scale)
    return attended.transpose(1, 2).flatten(0, 1).flatten(1)
