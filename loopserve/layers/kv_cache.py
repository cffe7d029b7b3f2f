"""The one owner of the KV format. Apart from it and the kernels, everything treats a record as opaque bytes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from loopserve.config import ModelShape


@dataclass(frozen=True)
class KVCache:
    """A record is the K and V of one position at one loop, in all layers. A prelude and a coda share one.

    Keeping a record in one piece makes it cheap to move. A layout by layer reads no faster, to within 2%.
    """

    shape: ModelShape
    dtype: torch.dtype

    @property
    def layer_bytes(self) -> int:
        """Of one layer in one record."""
        return 2 * self.shape.key_size * self.dtype.itemsize

    @property
    def record_bytes(self) -> int:
        return max(self.shape.num_layers, self.shape.outer_layers, 1) * self.layer_bytes

    def pool(self, memory: Tensor) -> Tensor:
        """These bytes as the kernels see them: [record, layer, K or V, KV head, channel]."""
        layers = self.record_bytes // self.layer_bytes
        return memory.view(self.dtype).view(-1, layers, 2, self.shape.num_kv_heads, self.shape.head_dim)

    def records(self, memory: Tensor) -> Tensor:
        """These bytes as [record, 32-bit word], for moving and comparing whole records."""
        return memory.view(torch.int32).view(-1, self.record_bytes // 4)
