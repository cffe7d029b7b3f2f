"""Weights as plain bytes, which replicas on one node read from one copy in shared memory."""

import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from loopserve.checkpoint import TensorFiles
from loopserve.engine.protocol import NamedTensors
from loopserve.engine.updates import named_tensor, open_weights
from loopserve.errors import CheckpointError


class SerializedTensor(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    data: NDArray[np.uint8]


def serialize(source: NamedTensors) -> Iterator[SerializedTensor]:
    """Each may be a view of the caller's buffer, so copy it before asking for the next."""
    entries = open_weights(source)
    for name, tensor in map(named_tensor, entries.read() if isinstance(entries, TensorFiles) else entries):
        yield SerializedTensor(name, tensor.dtype, tuple(tensor.shape), _bytes(name, tensor))


def deserialize(serialized: SerializedTensor) -> tuple[str, Tensor]:
    if not serialized.data.size:
        return serialized.name, torch.empty(serialized.shape, dtype=serialized.dtype)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # the bytes are read-only, and only read
        return serialized.name, torch.from_numpy(serialized.data).view(serialized.dtype).view(serialized.shape)


def _bytes(name: str, tensor: Tensor) -> NDArray[np.uint8]:
    if tensor.layout != torch.strided or tensor.is_quantized:
        raise CheckpointError(f"the tensor {name!r} is sparse or quantised, which is not supported")
    flat = tensor.detach().cpu().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy()  # one element may have any stride
