"""The least time that a workload can take, from the bytes it must read and the FLOPs it must do."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from loopserve.bench.workloads import Request
from loopserve.config import ModelShape


class Ceilings(NamedTuple):
    bytes_per_second: float
    flops_per_second: float


def floor_seconds(
    shape: ModelShape, itemsize: int, requests: Sequence[Request], concurrency: int, ceilings: Ceilings
) -> float:
    """Decode bytes over the read ceiling, plus prompt FLOPs over the matrix rate.

    Each tick of a full batch reads the core and the head once, and each row its own context. A prompt counts once.
    """
    heads = (2 * shape.num_heads + 2 * shape.num_kv_heads) * shape.head_dim
    core = shape.num_layers * shape.hidden_size * (heads + 3 * shape.intermediate_size)
    weights = core + shape.vocab_size * shape.hidden_size
    elements = flops = 0.0
    for prompt, params in requests:
        loops = np.array(params.exit_trace)[1:]
        contexts = len(prompt) + 1 + np.arange(len(loops))
        elements += loops.sum() / concurrency * weights + params.n * (loops @ contexts) * prod(shape.record_shape)
        attention = shape.num_layers * shape.num_heads * shape.head_dim * len(prompt)
        flops += 2 * (core + attention) * len(prompt) * shape.num_loops
    return float(elements * itemsize / ceilings.bytes_per_second + flops / ceilings.flops_per_second)
