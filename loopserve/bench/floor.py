"""The roofline: the device's peak bandwidth and FLOP rate (its ceilings), and a workload's least time (its floor)."""

import platform
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from loopserve.bench.workloads import Request
from loopserve.layers.kv_cache import KVCache
from loopserve.models.loop_spec import LoopSpec


class Ceilings(NamedTuple):
    bytes_per_second: float
    flops_per_second: float


def floor_seconds(
    spec: LoopSpec, kv_cache: KVCache, requests: Sequence[Request], concurrency: int, ceilings: Ceilings
) -> float:
    """Decode bytes over the read ceiling, plus prefill FLOPs over the GEMM ceiling. A prompt counts once.

    Each tick of a full batch reads the loop's weights, and each row its own context and Mamba state, which it also
    writes. A prelude, a coda and the head are read once per token of a full batch. But where exits are mixed and
    there is no coda to wait for, every tick reads the head.
    """
    shape, stages = spec.shape, (spec.loop_linears, spec.outer_linears, [spec.head])
    core, outer, head = (sum(linear.nbytes for linear in stage) for stage in stages)
    core_elements, outer_elements, _ = (sum(linear.elements for linear in stage) for stage in stages)
    moved = flops = 0.0
    for prompt, params in requests:
        loops = np.array(params.exit_trace)[1:]
        heads = loops.sum() if len(set(loops)) > 1 and not outer else len(loops)
        weights = (loops.sum() * core + len(loops) * outer + heads * head) / concurrency
        contexts = len(prompt) + 1 + np.arange(len(loops))
        kv = (loops * shape.num_layers + shape.outer_layers) @ contexts * kv_cache.layer_bytes
        moved += weights + params.n * kv + params.n * len(loops) * 2 * shape.mamba.slot_bytes
        attention = (shape.num_loops * shape.num_layers + shape.outer_layers) * shape.query_size * len(prompt)
        flops += 2 * (shape.num_loops * core_elements + outer_elements + attention) * len(prompt)
    return float(moved / ceilings.bytes_per_second + flops / ceilings.flops_per_second)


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
    """Times a plain read and a large GEMM, both on random data."""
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
