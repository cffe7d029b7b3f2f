"""The one owner of the KV format. Apart from it and the kernels, everything treats a record as opaque bytes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from loopserve.config import ModelShape


@dataclass(frozen=True)
class KVCache:
    """A record is the K and V of one position at one loop, in all layers. A prelude and a coda share one.

    Keeping a record in one piece makes it cheap to move. A layout by layer reads no faster, to within 2%.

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
    def record_bytes(self) -> int:
        return max(self.shape.num_layers, self.shape.outer_layers, 1) * self.layer_bytes

    def pool(self, memory: Tensor) -> Tensor:
        """These bytes as the kernels see them: [record, layer, K or V, KV head, channel]."""
        layers, heads, head_dim = self._layers(memory), self.shape.num_kv_heads, self.shape.head_dim
        if self.int8:
            values = layers[..., : 2 * self.shape.key_size].view(torch.int8)
            return torch.unflatten(values, 2, (heads, 2, head_dim)).transpose(2, 3)
        return torch.unflatten(layers.view(self.dtype), 2, (2, heads, head_dim))

    def scales(self, memory: Tensor) -> Tensor | None:
        """What an int8 pool's channels are multiplied by: [record, layer, K or V, KV head]."""
        if not self.int8:
            return None
        scales = self._layers(memory)[..., self._scales_start :].view(torch.float32)
        return torch.unflatten(scales[..., : 2 * self.shape.num_kv_heads], 2, (-1, 2)).transpose(2, 3)

    def records(self, memory: Tensor) -> Tensor:
        """These bytes as [record, 32-bit word], for moving and comparing whole records."""
        return memory.view(torch.int32).view(-1, self.record_bytes // 4)

    @property
    def _scales_start(self) -> int:
        return _aligned(2 * self.shape.key_size)

    def _layers(self, memory: Tensor) -> Tensor:
        return memory.view(-1, self.record_bytes // self.layer_bytes, self.layer_bytes)


def _aligned(size: int) -> int:
    """Kernels copy 16 bytes at a time."""
    return size + -size % 16
