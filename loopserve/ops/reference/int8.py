"""Rounding to 8 bits, for weights and for KV."""

import torch
from torch import Tensor

from loopserve.ops.state import DeviceState


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """The values, and a float32 scale for each vector along the last dimension."""
    scales = x.abs().amax(-1).float() / 127
    return (x / scales.clamp_min(torch.finfo().tiny)[..., None]).round_().to(torch.int8), scales


def working(state: DeviceState, x: Tensor) -> Tensor:
    """`x` in the precision to calculate in, which is float64 with an int8 pool.

    PyTorch's last bits depend on the batch, and rounding KV to 8 bits would now and then turn one of them into a whole
    step. The errors of float64 vanish when a result is stored in float32.
    """
    return x if state.pool_scales is None else x.double()
