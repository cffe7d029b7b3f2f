"""The heads of attention with a relative bias, and its bias by distance."""

import torch
from torch import Tensor
from torch.nn import functional

from loopserve.ops import Convolution, HeadWeights
from loopserve.ops.limits import CLIP_EPS
from loopserve.ops.reference.convolution import convolve
from loopserve.ops.reference.int8 import working
from loopserve.ops.reference.layers import store_kv
from loopserve.ops.state import DeviceState


def _clipped(x: Tensor, longest: float) -> Tensor:
    clipped: Tensor = x * (longest / (x.norm(dim=-1, keepdim=True) + CLIP_EPS)).clamp(max=1)
    return clipped


def _convolved_heads(state: DeviceState, projected: Tensor, convolution: Convolution) -> Tensor:
    (heads, head_dim), own_taps = state.pool.shape[3:], None
    x, by_lag = projected.tensor_split([heads * head_dim], 1)
    if by_lag.numel():
        own_taps = by_lag.unflatten(1, (heads, -1)).flip(2).mT.repeat_interleave(head_dim, 2)
    return convolve(state, x, convolution, own_taps).view(-1, heads, head_dim)


def prepare_heads(state: DeviceState, keys: Tensor, values: Tensor, weights: HeadWeights, layer: int) -> None:
    if not (count := int(state.counts.computed)):
        return
    key = _clipped(_convolved_heads(state, keys[:count], weights.key_convolution), weights.longest_head)
    value = _convolved_heads(state, values[:count], weights.value_convolution)
    value = functional.rms_norm(value, value.shape[2:], eps=weights.eps)
    store_kv(state, torch.stack([key, value], 1), layer)

    position, (heads, profiles), width = (
        state.rows.position[:count],
        weights.profile_gains.shape,
        state.attended.shape[1],
    )
    side = working(state, state.relative.query_side[:count])
    query, gate, amounts, _ = side.split([width, width, heads * profiles, heads], 1)
    query = _clipped(query.unflatten(1, (heads, -1)) * weights.query_gains, weights.longest_head)
    amounts = _clipped(amounts.unflatten(1, (heads, -1)) * weights.profile_gains, weights.longest_weights)
    if (scaling := weights.log_scaling) is not None:
        factor = 1 + scaling.rate * ((position + 1).to(side) / scaling.start).clamp(min=1).log()[:, None, None]
        query, amounts = query * factor, amounts * factor
    state.query[:count] = torch.cat([query.flatten(1), gate], 1)
    bias = state.relative.bias[:count, :, : weights.profiles.shape[1]]
    bias[:] = amounts.to(bias.dtype).to(side) @ weights.profiles.to(side)
