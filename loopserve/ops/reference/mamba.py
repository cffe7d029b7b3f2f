"""Mamba-2. Positions go through the recurrence a chunk at a time, in its closed form."""

from collections import defaultdict
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from loopserve.ops import MambaWeights
from loopserve.ops.state import DeviceState
from loopserve.planning.shapes import MAMBA_CHUNK


class Chunks(NamedTuple):
    """Equally many new positions in a chunk of each of several slots."""

    rows: Tensor  # [chunk, position]
    slot: Tensor
    start: Tensor  # the first position


def plan_mamba(state: DeviceState) -> list[Chunks]:
    count, rows = int(state.counts.computed), state.rows
    slots, positions = rows.slot[:count].tolist(), rows.position[:count].tolist()
    ordered = sorted((row for row in range(count) if positions[row] >= 0), key=lambda row: (slots[row], positions[row]))
    alike: defaultdict[tuple[int, int], list[list[int]]] = defaultdict(list)
    for _, same in groupby(ordered, slots.__getitem__):
        for nth, (_, within) in enumerate(groupby(same, lambda row: positions[row] // MAMBA_CHUNK)):
            chunk = list(within)
            alike[nth, len(chunk)].append(chunk)
    grouped = (torch.tensor(alike[key], device=rows.slot.device) for key in sorted(alike))
    return [Chunks(members, rows.slot[members[:, 0]], rows.position[members[:, 0]]) for members in grouped]


def run_mamba(state: DeviceState, plan: list[Chunks], weights: MambaWeights, layer: int) -> None:
    mamba = state.mamba
    conv_states, recent, ssm_states = (each[:, layer] for each in (mamba.conv_states, mamba.recent, mamba.ssm_states))
    heads, head_dim, state_size = ssm_states.shape[1:]
    inner, channels = heads * head_dim, conv_states.shape[2]
    groups = (channels - inner) // (2 * state_size)
    for chunks in plan:
        gate, raw, step = mamba.projected[chunks.rows].split([inner, channels, heads], 2)
        step = functional.softplus(step + weights.step_bias).clamp(*weights.step_limits)
        inputs = torch.cat([_convolve(raw, conv_states, chunks, weights), step], 2)
        y = _scan(inputs, recent, ssm_states, chunks, weights).flatten(2)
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


def _scan(inputs: Tensor, recent: Tensor, ssm_states: Tensor, chunks: Chunks, weights: MambaWeights) -> Tensor:
    """In the subscripts, p is the chunk, s <= t are positions, h is the head, d the channel and n the state."""
    (heads, head_dim, state_size), device = ssm_states.shape[1:], inputs.device
    place = chunks.start[:, None] % MAMBA_CHUNK + torch.arange(inputs.shape[1], device=device)
    recent[chunks.slot[:, None], place] = inputs
    causal = torch.arange(MAMBA_CHUNK, device=device) <= place[..., None]  # [p, t, s]

    def parts(lines: Tensor) -> tuple[Tensor, ...]:
        x, b_and_c, step = lines.tensor_split([heads * head_dim, lines.shape[2] - heads], 2)
        b_and_c = b_and_c.unflatten(2, (2, -1, state_size))
        return (
            x.unflatten(2, (heads, head_dim)),
            *b_and_c.repeat_interleave(heads // b_and_c.shape[3], 3).unbind(2),
            step,
        )

    (x, b, _, step), (new_x, _, c, _) = (
        parts(torch.where(causal[:, -1, :, None], recent[chunks.slot], 0)),
        parts(inputs),
    )
    ssm = ssm_states[chunks.slot]
    ssm[chunks.start < MAMBA_CHUNK] = 0
    elapsed = (step * weights.log_rate.exp()).double().cumsum(1)  # in float64, since only its differences count
    now = elapsed.gather(1, place[..., None].expand(-1, -1, heads))
    share = torch.where(causal[..., None], (elapsed[:, None] - now[:, :, None]).exp(), 0).float() * step[:, None]
    decay = (-now).exp().float()
    y = torch.einsum("ptsh,pshd->pthd", torch.einsum("pthn,pshn->ptsh", c, b) * share, x)
    y += torch.einsum("pthn,phdn->pthd", c, ssm) * decay[..., None]
    if (ends := place[:, -1] == MAMBA_CHUNK - 1).any():
        added = torch.einsum("pshd,pshn->phdn", x[ends] * share[ends, -1, :, :, None], b[ends])
        ssm_states[chunks.slot[ends]] = added.addcmul_(ssm[ends], decay[ends, -1, :, None, None])
    return y + new_x * weights.skip[:, None]
