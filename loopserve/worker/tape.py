"""Host memory for what a suspend saves."""

from collections.abc import Iterator

import torch
from torch import Tensor

from loopserve.worker.platform import Platform

SLAB_BYTES = 64 * 2**20  # a power of two, because PyTorch rounds pinned memory up to one


class HostBuffer:
    """Tensors are read back in the order in which they were written. Slabs are kept, since pinning is slow.

    Copies are queued on the device's stream.
    """

    def __init__(self, platform: Platform) -> None:
        self._platform = platform
        self._slabs: list[Tensor] = []
        self._at = 0
        self.written_bytes = 0

    @property
    def held_bytes(self) -> int:
        return len(self._slabs) * SLAB_BYTES

    def rewind(self) -> None:
        self._at = 0

    def write(self, tensor: Tensor) -> None:
        for host, device in self._pieces(tensor.contiguous()):
            host.copy_(device, non_blocking=True)
        self.written_bytes += tensor.nbytes

    def read(self, tensor: Tensor) -> None:
        whole = tensor.contiguous()
        for host, device in self._pieces(whole):
            device.copy_(host, non_blocking=True)
        if whole is not tensor:
            tensor.copy_(whole)

    def free(self) -> None:
        self._slabs.clear()

    def _pieces(self, tensor: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        rest = tensor.view(-1).view(torch.uint8)
        while len(rest):
            index, offset = divmod(self._at, SLAB_BYTES)
            if index == len(self._slabs):
                self._slabs.append(self._platform.host_buffer((SLAB_BYTES,), torch.uint8))
            host = self._slabs[index][offset : offset + len(rest)]
            yield host, rest[: len(host)]
            rest = rest[len(host) :]
            self._at += len(host)
