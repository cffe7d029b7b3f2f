"""Weights as plain bytes, which replicas on one node read from one copy in shared memory."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from loopserve.checkpoint import TensorFiles
from loopserve.checks import Checker
from loopserve.engine.updates import NamedTensors
from loopserve.errors import CheckpointError

_check = Checker(CheckpointError)


class Parcel(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    data: NDArray[np.uint8]


def pack(source: NamedTensors) -> Iterator[Parcel]:
    """A parcel may be a view of the caller's buffer, so copy it before asking for the next."""
    for pair in _pairs(source):
        match pair:
            case [str(name), Tensor() as tensor]:
                yield Parcel(name, tensor.dtype, tuple(tensor.shape), _bytes(name, tensor))
            case _:
                raise _check.refuse("each entry of the weights", "a name and a tensor", pair)


def unpack(parcel: Parcel) -> tuple[str, Tensor]:
    if not parcel.data.size:
        return parcel.name, torch.empty(parcel.shape, dtype=parcel.dtype)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # the bytes are read-only, and only read
        return parcel.name, torch.from_numpy(parcel.data).view(parcel.dtype).view(parcel.shape)


def _pairs(source: NamedTensors) -> Iterable[Any]:
    match source:
        case str() | os.PathLike() if not Path(source).is_dir():
            raise CheckpointError(f"{source} is not a folder")
        case str() | os.PathLike():
            return TensorFiles(Path(source)).read()
        case Mapping():
            return source.items()
        case Iterable():
            return source
    raise _check.refuse("the weights", "(name, tensor) pairs, a mapping or a folder", source)


def _bytes(name: str, tensor: Tensor) -> NDArray[np.uint8]:
    if tensor.is_meta:
        raise CheckpointError(f"the tensor {name!r} is on the meta device, so it has no values")
    if tensor.layout != torch.strided or tensor.is_quantized:
        raise CheckpointError(f"the tensor {name!r} is sparse or quantised, which is not supported")
    flat = tensor.detach().cpu().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy()  # one element may have any stride
