"""What the device can do at best, measured on random data."""

import platform
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch

from loopserve.bench.floor import Ceilings


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = platform.processor() or platform.machine()
    with suppress(OSError, IndexError):
        name = Path("/proc/cpuinfo").read_text().split("model name")[1].splitlines()[0].strip("\t: ")
    return f"{name}, {torch.get_num_threads()} threads"


def _best_seconds(work: Callable[[], object], device: torch.device) -> float:
    calls, times = 10 if device.type == "cuda" else 1, []
    for _ in range(6):
        start = time.perf_counter()
        for _ in range(calls):
            work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append((time.perf_counter() - start) / calls)
    return min(times)


def measure_ceilings(device: torch.device, dtype: torch.dtype) -> Ceilings:
    if device.type == "cuda":
        from loopserve.bench.ceilings_kernel import read_all

        data, side = torch.rand(2**30, device=device), 8192
        with torch.cuda.device(device):
            reading = _best_seconds(lambda: read_all(data), device)
    else:
        data, side = torch.rand(2**26), 1024
        reading = _best_seconds(data.sum, device)
    a, b = torch.randn(2, side, side, device=device, dtype=dtype)
    return Ceilings(data.nbytes / reading, 2 * side**3 / _best_seconds(lambda: a @ b.T, device))
