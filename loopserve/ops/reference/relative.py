"""Attention with a bias by distance and with sinks, and the heads that it reads."""

import torch
from torch import Tensor
from torch.nn import functional

from loopserve.ops import Convolution, HeadWeights
from loopserve.ops.limits import CLIP_EPS
from loopserve.ops.reference.attention import PaddedRows
from loopserve.ops.reference.convolution import convolve
from loopserve.ops.reference.int8 import quantize, working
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
    kv = state.layer_kv(layer)
    both, pages = torch.stack([key, value], 1).to(state.query.dtype), kv.row_pages[:count]
    if kv.scales is None:
        kv.pool[pages] = both
    else:
        kv.pool[pages], kv.scales[pages] = quantize(both)

    position, (heads, profiles), width = state.rows.position[:count], weights.profile_gains.shape, state.query.shape[1]
    side = working(state, state.relative.query_side[:count])
    query, _, amounts, _ = side.split([width, width, heads * profiles, heads], 1)
    query = _clipped(query.unflatten(1, (heads, -1)) * weights.query_gains, weights.longest_head)
    amounts = _clipped(amounts.unflatten(1, (heads, -1)) * weights.profile_gains, weights.longest_weights)
    if (scaling := weights.log_scaling) is not None:
        factor = 1 + scaling.rate * ((position + 1).to(side) / scaling.start).clamp(min=1).log()[:, None, None]
        query, amounts = query * factor, amounts * factor
    state.query[:count] = query.flatten(1)
    bias = state.relative.bias[:count, :, : weights.profiles.shape[1]]
    bias[:] = amounts.to(bias.dtype).to(side) @ weights.profiles.to(side)


def attend_with_bias(state: DeviceState, plan: list[PaddedRows], layer: int, scale: float, extent: int) -> None:
    (pool, scales, record_pages, _), width = state.layer_kv(layer), state.attended.shape[1]
    kv_heads, head_dim = pool.shape[2:]
    heads, window = width // head_dim, state.attention_window
    for rows, records, visible in plan:
        position, side = state.rows.position[rows], working(state, state.relative.query_side[rows])
        pages = records if record_pages is None else record_pages[records]
        keys, values = (pool[pages].to(side) * (1 if scales is None else scales[pages, ..., None])).unbind(2)
        first = (position[:, :1] + 1 - window).clamp(min=0) * bool(window)
        distance = ((position - first)[..., None] - torch.arange(records.shape[1], device=rows.device))[:, :, None]
        # Scores are [sequence, query, head, position].
        query = state.query[rows].to(side).unflatten(2, (kv_heads, -1, head_dim))
        scores = torch.einsum("sqkgc,spkc->sqkgp", query, keys).flatten(2, 3) * scale
        bias = state.relative.bias[rows].gather(3, distance.clamp(0, extent - 1).expand_as(scores))
        scores += torch.where(distance < extent, bias, 0)
        if visible is not None:
            scores.masked_fill_(~visible.transpose(1, 2), -torch.inf)
        shares = torch.cat([scores, side[..., -heads:, None]], 3).softmax(3)[..., :-1]
        out = torch.einsum("sqkgp,spkc->sqkgc", shares.unflatten(2, (kv_heads, -1)), values).flatten(2)
        state.attended[rows] = (out * side[..., width : 2 * width].sigmoid()).to(state.attended.dtype)
