"""The roofline: the device's peak bandwidth and FLOP rate (its ceilings), and a workload's least time (its floor)."""

import platform
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from loopserve.bench.workloads import Request
from loopserve.layers.experts import dense_and_expert_sizes
from loopserve.layers.kv_cache import KVCache
from loopserve.models.loop_spec import LoopSpec


class Ceilings(NamedTuple):
    bytes_per_second: float
    flops_per_second: float


def floor_seconds(
    spec: LoopSpec,
    kv_cache: KVCache,
    requests: Sequence[Request],
    running: int,
    ceilings: Ceilings,
    experts_read: float | None = None,
) -> float:
    """Decode bytes over the read ceiling, plus prefill FLOPs over the GEMM ceiling. `running` requests are a batch.

    Each tick of a full batch reads the loop's weights, and each row its own context and Mamba state, which it also
    writes. A prelude, a coda and the head are read once per token of a full batch. But where exits are mixed and
    there is no coda to wait for, every tick reads the head. Of a layer's experts, a batch reads the share
    `experts_read`, which by default is that of rows that choose at random.

    Prompt positions that several requests share are prefilled once. A tick reads them once for each depth that those
    requests are at, taking the requests of a batch to start decoding in the same tick. A layer with a sliding window
    counts only the positions within it. A prompt's last layer counts whole, although the engine skips most of it.
    """
    shape, stages = spec.shape, (spec.loop_linears, spec.outer_linears, [spec.head])
    share = shape.experts.share_read(float(running)) if experts_read is None else experts_read
    sizes = [dense_and_expert_sizes(stage) for stage in stages]
    core, outer, head = (dense.nbytes + share * experts.nbytes for dense, experts in sizes)
    core_elements, outer_elements, _ = (
        dense.elements + shape.experts.share * experts.elements for dense, experts in sizes
    )
    sliding = shape.sliding
    full = shape.max_positions, shape.num_layers - sliding.layers, shape.outer_layers - sliding.outer_layers
    prompts = [prompt for prompt, _ in requests]
    traces = [np.array(params.exit_trace)[1:] for _, params in requests]  # the first token comes from the prefill

    moved = flops = 0.0
    for loops in traces:
        heads = loops.sum() if len(set(loops)) > 1 and not outer else len(loops)
        moved += (loops.sum() * core + len(loops) * outer + heads * head) / running
        moved += len(loops) * 2 * shape.mamba.state_bytes
    kinds = [_Layers(*full), _Layers(sliding.window, sliding.layers, sliding.outer_layers)]
    for first in range(0, len(requests), running):
        batch = slice(first, first + running)
        moved += (
            sum(_reads(kind, prompts[batch], traces[batch]) for kind in kinds if kind.window) * kv_cache.layer_bytes
        )
    for start, end, sharers in _segments(prompts, range(len(requests))):
        flops += 2 * (shape.num_loops * core_elements + outer_elements) * (end - start)
        seen = np.full(end - start, len(prompts[sharers[0]])) if shape.prefix_lm else np.arange(start, end) + 0.5
        for window, in_loop, once in kinds:
            flops += 4 * (shape.num_loops * in_loop + once) * shape.query_size * np.minimum(seen, window).sum()
    return float(moved / ceilings.bytes_per_second + flops / ceilings.flops_per_second)


class _Layers(NamedTuple):
    """The attention layers that have one window: how many are in a loop, and how many run once."""

    window: int
    in_loop: int
    once: int


def _reads(layers: _Layers, prompts: Sequence[list[int]], traces: Sequence[NDArray[np.int_]]) -> float:
    """How often a batch reads a position's KV in one of these layers while it decodes."""
    (window, in_loop, once), reads = layers, 0.0
    for loops in traces:
        reads += int((loops * in_loop + once) @ np.minimum(1 + np.arange(len(loops)), window))
    for start, end, sharers in _segments(prompts, range(len(prompts))):
        group = [traces[index] for index in sharers]
        if steps := max(map(len, group)):
            reached = min(len(prompts[index]) for index in sharers) + 1 + np.arange(steps) - window
            reads += (_depths_present(group) * in_loop + steps * once) * (end - reached.clip(start, end)).mean()
    return reads


def _segments(
    prompts: Sequence[list[int]], members: Sequence[int], start: int = 0
) -> Iterator[tuple[int, int, Sequence[int]]]:
    """The edges of the radix tree of these prompts: a range of positions, and the members that share it."""
    first, last = min(prompts[index] for index in members), max(prompts[index] for index in members)
    end = next((at for at in range(start, len(first)) if first[at] != last[at]), len(first))
    yield start, end, members
    branches: dict[int, list[int]] = defaultdict(list)
    for index in members:
        if len(prompts[index]) > end:
            branches[prompts[index][end]].append(index)
    for branch in branches.values():
        yield from _segments(prompts, branch, end)


def _depths_present(traces: Sequence[NDArray[np.int_]]) -> int:
    """The number of different depths in each tick, summed over the ticks, for rows that start together."""
    present: set[tuple[int, int]] = set()
    for loops in traces:
        present.update(enumerate(depth for count in loops.tolist() for depth in range(count)))
    return len(present)


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = platform.processor() or platform.machine()
    with suppress(OSError, IndexError):
        name = Path("/proc/cpuinfo").read_text().split("model name")[1].splitlines()[0].strip("\t: ")
    return f"{name}, {torch.get_num_threads()} threads"


def _best_seconds(work: Callable[[], object], device: torch.device, bursts: int = 6) -> float:
    calls, times = 10 if device.type == "cuda" else 1, []
    for _ in range(bursts):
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
            # Just after an engine has freed its memory, a short burst can read a sixth slower.
            reading = _best_seconds(lambda: read_all(data), device, bursts=100)
    else:
        data, side = torch.rand(2**26), 1024
        reading = _best_seconds(data.sum, device)
    a, b = torch.randn(2, side, side, device=device, dtype=dtype)
    return Ceilings(data.nbytes / reading, 2 * side**3 / _best_seconds(lambda: a @ b.T, device))
