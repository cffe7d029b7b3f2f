"""Regions of device memory whose tensors outlive the memory behind them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from math import prod

import torch
from torch import Tensor

from loopserve.errors import DeviceMemoryError
from loopserve.layers.weights import Allocate, on_meta

ALIGNMENT = 256


class Region(ABC):
    """A range of bytes. Views of `data` stay valid across `release` and `restore`; their contents do not."""

    data: Tensor
    resident: bool
    stable: bool = False
    """Whether the address survives a release, and with it any graph that holds it."""

    @abstractmethod
    def release(self) -> None:
        """Hand the memory back. The device must be idle."""

    @abstractmethod
    def restore(self) -> None:
        """Take memory again, or raise `DeviceMemoryError` and stay released."""


class TorchRegion(Region):
    """Memory from PyTorch's allocator."""

    def __init__(self, size: int, device: torch.device) -> None:
        try:
            self.data = torch.empty(size, dtype=torch.uint8, device=device)
        except RuntimeError as error:
            raise out_of_memory(size, device) from error
        self.resident = True

    def release(self) -> None:
        self.data.untyped_storage().resize_(0)
        self.resident = False

    def restore(self) -> None:
        try:
            self.data.untyped_storage().resize_(self.data.numel())
        except RuntimeError as error:
            raise out_of_memory(self.data.numel(), self.data.device) from error
        self.resident = True


def out_of_memory(size: int, device: torch.device) -> DeviceMemoryError:
    return DeviceMemoryError(f"out of memory: {size / 2**30:.2f} GiB could not be allocated on {device}")


class BumpAllocator:
    """An `Allocate` that cuts tensors from `data`, one after another. Without data it only adds up their sizes."""

    def __init__(self, data: Tensor | None = None) -> None:
        self._data, self.size = data, 0

    def __call__(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        start, size = self.size, prod(shape) * dtype.itemsize
        self.size += -(-size // ALIGNMENT) * ALIGNMENT
        if self._data is None:
            return on_meta(shape, dtype)
        return self._data[start : start + size].view(dtype).view(shape)


def measure(build: Callable[[Allocate], object]) -> int:
    """The bytes that `build` allocates."""
    allocator = BumpAllocator()
    build(allocator)
    return allocator.size
