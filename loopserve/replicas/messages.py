"""The messages between the caller's process and a replica: work, results and weights."""

import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from loopserve.checkpoint import TensorFiles
from loopserve.checkpoint.packed_weight import PackedWeight
from loopserve.checkpoint.quantization import Packing
from loopserve.config import EngineConfig
from loopserve.engine.logprobs import Entries
from loopserve.engine.protocol import NamedTensors
from loopserve.engine.updates import named_tensor
from loopserve.engine.weight_sources import Loaded, open_weights
from loopserve.errors import CheckpointError, LoopserveError
from loopserve.outputs import EngineStats, FinishReason, SampleData
from loopserve.planning.plan import SequenceGroup
from loopserve.scheduler.prompt_scores import Table


class WorkOrder(NamedTuple):
    """One round of work. A request is known by its serial number."""

    groups: dict[int, tuple[SequenceGroup, set[int]]]
    """The new requests, each with the samples to run: all, unless some had finished on a replica that was lost."""
    aborts: list[int]
    rebalance: bool
    """Whether to hand back half of the requests that have not started, because another replica is short of work."""


class SampleResult(NamedTuple):
    """A finished sample. Partial ones are never sent, so no sample mixes the work of two replicas."""

    serial: int
    sample: int
    data: SampleData
    logprobs: Entries | None
    """Sent apart from `data` as plain numbers, because building and pickling objects would keep the GPU waiting."""
    finish_reason: FinishReason
    stop_reason: int | str | None
    cached_tokens: int | None
    prompt_scores: Table | None


class ReplicaStatus(NamedTuple):
    is_suspended: bool
    weights_complete: bool
    refusal: LoopserveError | None
    """Why the replica cannot generate now, or None."""
    stats: EngineStats


class WorkReport(NamedTuple):
    """The answer to a `WorkOrder`."""

    results: list[SampleResult]
    handed_back: list[int]
    status: ReplicaStatus


class SerializedTensor(NamedTuple):
    """A weight as plain bytes, which the replicas on a node read from one copy in shared memory."""

    name: str
    dtype: torch.dtype | Packing
    shape: tuple[int, ...]
    data: NDArray[np.uint8]


def serialize(source: NamedTensors, config: EngineConfig, loaded: Loaded) -> Iterator[SerializedTensor]:
    """Each tensor may be a view of the caller's buffer, so copy it before asking for the next."""
    entries = open_weights(source, config, loaded)
    if isinstance(entries, TensorFiles):
        for name, packed in entries.packed.items():
            data = np.frombuffer(packed.read().to_bytes(), np.uint8)
            yield SerializedTensor(name, packed.packing, entries.shapes[name], data)
        entries = entries.read(only=entries.shapes.keys() - entries.packed.keys())
    for name, tensor in map(named_tensor, entries):
        yield SerializedTensor(name, tensor.dtype, tuple(tensor.shape), _bytes(name, tensor))


def deserialize(serialized: SerializedTensor) -> tuple[str, Any]:
    """The weight is a tensor, or a `PackedWeight`."""
    if isinstance(serialized.dtype, Packing):
        return serialized.name, PackedWeight.from_bytes(serialized.dtype, serialized.data.tobytes())
    if not serialized.data.size:
        return serialized.name, torch.empty(serialized.shape, dtype=serialized.dtype)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # the bytes are read-only, and only read
        return serialized.name, torch.from_numpy(serialized.data).view(serialized.dtype).view(serialized.shape)


def _bytes(name: str, tensor: Tensor) -> NDArray[np.uint8]:
    if tensor.layout != torch.strided or tensor.is_quantized:
        raise CheckpointError(f"the tensor {name!r} is sparse or quantised, which is not supported")
    flat = tensor.detach().cpu().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy()  # one element may have any stride
