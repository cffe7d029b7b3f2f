"""The one owner of the KV format. Apart from it and the kernels, everything treats a record as opaque bytes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import torch
from torch import Tensor

from loopserve.planning.shapes import ModelShape, SlidingShape

MOST_PADDING = 1 / 16  # of a record, for the sake of fewer and larger pages


def with_window(shape: ModelShape, window: int, layers: int, outer_layers: int = 0) -> ModelShape:
    """The shape with a sliding window in this many of its layers, and with the largest pages that waste little."""
    if not (sliding := max(layers, outer_layers)):
        return shape
    full = max(shape.num_layers - layers, shape.outer_layers - outer_layers)
    size = max(
        size
        for size in range(1, full + sliding + 1)
        if -full % size + -sliding % size <= MOST_PADDING * (full + sliding)
    )
    pages = {"full_pages": -(-full // size), "sliding_pages": -(-sliding // size)}
    return replace(shape, sliding=SlidingShape(window=window, layers=layers, outer_layers=outer_layers, **pages))


def page_layers(shape: ModelShape) -> int:
    sliding = shape.sliding
    full = max(shape.num_layers - sliding.layers, shape.outer_layers - sliding.outer_layers)
    kinds = (full, sliding.full_pages), (max(sliding.layers, sliding.outer_layers), sliding.sliding_pages)
    return max(1, *(-(-layers // pages) for layers, pages in kinds if pages))


def places_in_record(shape: ModelShape, slides: Sequence[bool]) -> list[int]:
    """The index within a record for each of the layers that share it, given which of them have the window."""
    places = {False: count(), True: count(shape.sliding.full_pages * page_layers(shape))}
    return [next(places[has_window]) for has_window in slides]


@dataclass(frozen=True)
class KVCache:
    """A record is the K and V of one position at one loop, in all layers. A prelude and a coda share one.

    The pool is made of pages. Without a sliding window a record is one page, and has that page's id. Keeping it in one
    piece makes it cheap to move. A layout by layer reads no faster, to within 2%.

    In int8, a layer has each head's K and V side by side, and then a float32 scale for each of them. So the scales go
    wherever their record goes.
    """

    shape: ModelShape
    dtype: torch.dtype
    """The model's."""
    int8: bool = False

    @property
    def layer_bytes(self) -> int:
        """Of one layer in one record."""
        if self.int8:
            return self._scales_start + _aligned(2 * self.shape.num_kv_heads * torch.float32.itemsize)
        return 2 * self.shape.key_size * self.dtype.itemsize

    @property
    def page_bytes(self) -> int:
        return page_layers(self.shape) * self.layer_bytes

    @property
    def record_bytes(self) -> int:
        return self.shape.sliding.pages * self.page_bytes

    @property
    def layout(self) -> dict[str, Any]:
        """The fields of a `Capacity` that follow from the model."""
        sliding = self.shape.sliding
        pages = {"full_pages": sliding.full_pages, "sliding_pages": sliding.sliding_pages}
        return {"has_prelude": self.shape.has_coda, "sliding_window": sliding.window, **pages}

    def pool(self, memory: Tensor) -> Tensor:
        """These bytes as the kernels see them: [page, layer, K or V, KV head, channel]."""
        layers, heads, head_dim = self._layers(memory), self.shape.num_kv_heads, self.shape.head_dim
        if self.int8:
            values = layers[..., : 2 * self.shape.key_size].view(torch.int8)
            return torch.unflatten(values, 2, (heads, 2, head_dim)).transpose(2, 3)
        return torch.unflatten(layers.view(self.dtype), 2, (2, heads, head_dim))

    def scales(self, memory: Tensor) -> Tensor | None:
        """What an int8 pool's channels are multiplied by: [page, layer, K or V, KV head]."""
        if not self.int8:
            return None
        scales = self._layers(memory)[..., self._scales_start :].view(torch.float32)
        return torch.unflatten(scales[..., : 2 * self.shape.num_kv_heads], 2, (-1, 2)).transpose(2, 3)

    def pages(self, memory: Tensor) -> Tensor:
        """These bytes as [page, 32-bit word], for moving and comparing whole pages."""
        return memory.view(torch.int32).view(-1, self.page_bytes // 4)

    @property
    def _scales_start(self) -> int:
        return _aligned(2 * self.shape.key_size)

    def _layers(self, memory: Tensor) -> Tensor:
        return memory.view(-1, page_layers(self.shape), self.layer_bytes)


def _aligned(size: int) -> int:
    """Kernels copy 16 bytes at a time."""
    return size + -size % 16
