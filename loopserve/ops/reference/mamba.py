"""Mamba-2. Positions go through the recurrence a chunk at a time, in its closed form."""

from collections import defaultdict
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from loopserve.ops import MambaWeights
from loopserve.ops.state import DeviceState

_CHUNK = 64  # positions


class Chunks(NamedTuple):
    """Equally long chunks of different slots."""

    rows: Tensor  # [chunk, position]
    slot: Tensor
    start: Tensor  # the first position


def plan_mamba(state: DeviceState) -> list[Chunks]:
    count, rows = int(state.counts.computed), state.rows
    slots, positions = rows.slot[:count].tolist(), rows.position[:count].tolist()
    ordered = sorted((row for row in range(count) if positions[row] >= 0), key=lambda row: (slots[row], positions[row]))
    alike: defaultdict[tuple[int, int], list[list[int]]] = defaultdict(list)
    for _, same in groupby(ordered, slots.__getitem__):
        run = list(same)
        for start in range(0, len(run), _CHUNK):
            chunk = run[start : start + _CHUNK]
            alike[start, len(chunk)].append(chunk)
    grouped = (torch.tensor(alike[key], device=rows.slot.device) for key in sorted(alike))
    return [Chunks(own, rows.slot[own[:, 0]], rows.position[own[:, 0]]) for own in grouped]


def run_mamba(state: DeviceState, plan: list[Chunks], weights: MambaWeights, layer: int) -> None:
    conv_states, ssm_states, projected = (
        state.mamba.conv_states[:, layer],
        state.mamba.ssm_states[:, layer],
        state.mamba.projected,
    )
    heads, head_dim, state_size = ssm_states.shape[1:]
    inner, channels = heads * head_dim, conv_states.shape[2]
    groups = (channels - inner) // (2 * state_size)
    for chunks in plan:
        gate, inputs, step = projected[chunks.rows].split([inner, channels, heads], 2)
        x, b_and_c = _convolve(inputs, conv_states, chunks, weights).split([inner, channels - inner], 2)
        b, c = b_and_c.unflatten(2, (2, groups, state_size)).repeat_interleave(heads // groups, 3).unbind(2)
        step = functional.softplus(step + weights.step_bias).clamp(*weights.step_limits)
        y = _scan(x.unflatten(2, (heads, head_dim)), b, c, step, ssm_states, chunks, weights).flatten(2)
        gated = (y * functional.silu(gate)).unflatten(2, (groups, -1))
        normed = functional.rms_norm(gated, gated.shape[-1:], None, weights.eps).flatten(2) * weights.norm
        state.mamba.gated[chunks.rows] = normed.to(state.mamba.gated.dtype)


def _convolve(inputs: Tensor, conv_states: Tensor, chunks: Chunks, weights: MambaWeights) -> Tensor:
    taps, slot = conv_states.shape[1], chunks.slot[:, None]
    before = chunks.start[:, None] + torch.arange(-taps, 0, device=inputs.device)
    line = torch.cat([torch.where(before[..., None] >= 0, conv_states[slot, before % taps], 0), inputs], 1)
    conv_states[slot, (before + inputs.shape[1]) % taps] = line[:, -taps:]
    total = (line[:, 1:].unfold(1, taps, 1) * weights.taps[:, 0]).sum(3)
    return functional.silu(total if weights.bias is None else total + weights.bias)


def _scan(
    x: Tensor, b: Tensor, c: Tensor, step: Tensor, ssm_states: Tensor, chunks: Chunks, weights: MambaWeights
) -> Tensor:
    """In the subscripts, p is the chunk, s <= t are positions, h is the head, d the channel and n the state."""
    ssm = ssm_states[chunks.slot]
    ssm[chunks.start == 0] = 0
    total_rate = (step * weights.log_rate.exp()).double().cumsum(1)  # in float64, since only its differences count
    causal = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).tril()[..., None]
    share = (
        torch.where(causal, (total_rate[:, None] - total_rate[:, :, None]).exp(), 0).float() * step[:, None]
    )  # [p, t, s, h]
    decay = (-total_rate).exp().float()
    y = torch.einsum("ptsh,pshd->pthd", torch.einsum("pthn,pshn->ptsh", c, b) * share, x)
    y += torch.einsum("pthn,phdn->pthd", c, ssm) * decay[..., None]
    added = torch.einsum("pshd,pshn->phdn", x * share[:, -1, :, :, None], b)
    ssm_states[chunks.slot] = added.addcmul_(ssm, decay[:, -1, :, None, None])
    return y + x * weights.skip[:, None]
