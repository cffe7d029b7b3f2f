"""Pins gigabytes of host memory. Most of that work is page faults, which the driver would take one after another."""

import mmap
import os
import weakref
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from loopserve.ops.cuda.bindings import call, driver

_MOST_THREADS = 16


def registered_slabs(count: int, size: int, device: torch.device) -> Iterator[Tensor]:
    """Threads fault the slabs in, while this one registers those that are ready. It ends early if one is refused."""
    if driver is None:
        return
    threads = ThreadPoolExecutor(min(_MOST_THREADS, len(os.sched_getaffinity(0))), "loopserve pinning")
    try:
        torch.cuda.synchronize(device)  # which also gives this thread the device's context
        with suppress(OSError, MemoryError, RuntimeError):
            mappings = [_mapping(size) for _ in range(count)]
            for mapping, array in zip(mappings, threads.map(_faulted, mappings), strict=True):
                call(driver.cuMemHostRegister, array.ctypes.data, size, driver.CU_MEMHOSTREGISTER_PORTABLE)
                weakref.finalize(array, _unregister, array.ctypes.data, mapping, device).atexit = False
                yield torch.from_numpy(array)
    finally:
        threads.shutdown(cancel_futures=True)


def _mapping(size: int) -> mmap.mmap:
    mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    mapping.madvise(mmap.MADV_DONTFORK)  # a fork, as for a data loader, would copy every pinned page
    with suppress(OSError):  # the kernel may have no huge pages
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping


def _faulted(mapping: mmap.mmap) -> NDArray[np.uint8]:
    array = np.frombuffer(mapping, np.uint8)
    array[:: mmap.PAGESIZE] = 0  # NumPy releases the GIL for this
    return array


def _unregister(address: int, mapping: mmap.mmap, device: torch.device) -> None:
    """Runs after the last view of a slab has gone. `mapping` is held so that it is unmapped only after this."""
    with suppress(RuntimeError), torch.cuda.device(device):  # after a CUDA error, no copy runs any more
        torch.cuda.synchronize(device)
        call(driver.cuMemHostUnregister, address)
