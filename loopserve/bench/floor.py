"""The least time that a workload can take, from the bytes it must read and the FLOPs it must do."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from loopserve.bench.workloads import Request
from loopserve.layers.kv_cache import KVCache
from loopserve.models.loop_spec import LoopSpec


class Ceilings(NamedTuple):
    bytes_per_second: float
    flops_per_second: float


def floor_seconds(
    spec: LoopSpec, kv_cache: KVCache, requests: Sequence[Request], concurrency: int, ceilings: Ceilings
) -> float:
    """Decode bytes over the read ceiling, plus prompt FLOPs over the matrix rate. A prompt counts once.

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
