"""Mamba-2. Positions go through the recurrence a piece at a time, in its closed form."""

from collections import defaultdict
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from loopserve.ops.state import Batch
from loopserve.ops.weights import Mixing

_PIECE = 64  # positions


class Pieces(NamedTuple):
    """Equally long pieces of different slots."""

    rows: Tensor  # [piece, position]
    slot: Tensor
    start: Tensor  # the first position


def plan_runs(batch: Batch) -> list[Pieces]:
    count, rows = int(batch.counts.computed), batch.rows
    slots, positions = rows.slot[:count].tolist(), rows.position[:count].tolist()
    ordered = sorted((row for row in range(count) if positions[row] >= 0), key=lambda row: (slots[row], positions[row]))
    alike: defaultdict[tuple[int, int], list[list[int]]] = defaultdict(list)
    for _, same in groupby(ordered, slots.__getitem__):
        run = list(same)
        for start in range(0, len(run), _PIECE):
            piece = run[start : start + _PIECE]
            alike[start, len(piece)].append(piece)
    tables = (torch.tensor(alike[key], device=rows.slot.device) for key in sorted(alike))
    return [Pieces(table, rows.slot[table[:, 0]], rows.position[table[:, 0]]) for table in tables]


def mix(batch: Batch, plan: list[Pieces], mixing: Mixing, layer: int) -> None:
    windows, states, projected = batch.mixer.windows[:, layer], batch.mixer.states[:, layer], batch.mixer.projected
    heads, head_dim, state_size = states.shape[1:]
    inner, channels = heads * head_dim, windows.shape[2]
    groups = (channels - inner) // (2 * state_size)
    for pieces in plan:
        gate, inputs, step = projected[pieces.rows].split([inner, channels, heads], 2)
        x, b_and_c = _convolve(inputs, windows, pieces, mixing).split([inner, channels - inner], 2)
        b, c = b_and_c.unflatten(2, (2, groups, state_size)).repeat_interleave(heads // groups, 3).unbind(2)
        step = functional.softplus(step + mixing.step_bias).clamp(*mixing.step_limits)
        y = _scan(x.unflatten(2, (heads, head_dim)), b, c, step, states, pieces, mixing).flatten(2)
        gated = (y * functional.silu(gate)).unflatten(2, (groups, -1))
        normed = functional.rms_norm(gated, gated.shape[-1:], None, mixing.eps).flatten(2) * mixing.norm
        batch.mixer.gated[pieces.rows] = normed.to(batch.mixer.gated.dtype)


def _convolve(inputs: Tensor, windows: Tensor, pieces: Pieces, mixing: Mixing) -> Tensor:
    taps, slot = windows.shape[1], pieces.slot[:, None]
    before = pieces.start[:, None] + torch.arange(-taps, 0, device=inputs.device)
    line = torch.cat([torch.where(before[..., None] >= 0, windows[slot, before % taps], 0), inputs], 1)
    windows[slot, (before + inputs.shape[1]) % taps] = line[:, -taps:]
    total = (line[:, 1:].unfold(1, taps, 1) * mixing.taps[:, 0]).sum(3)
    return functional.silu(total if mixing.bias is None else total + mixing.bias)


def _scan(x: Tensor, b: Tensor, c: Tensor, step: Tensor, states: Tensor, pieces: Pieces, mixing: Mixing) -> Tensor:
    """In the subscripts: piece p, positions s <= t, head h, channel d, state n."""
    state = states[pieces.slot]
    state[pieces.start == 0] = 0
    spent = (step * mixing.log_rate.exp()).double().cumsum(1)  # in float64, since only its differences count
    reach = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).tril()[..., None]
    share = torch.where(reach, (spent[:, None] - spent[:, :, None]).exp(), 0).float() * step[:, None]  # [p, t, s, h]
    decay = (-spent).exp().float()
    y = torch.einsum("ptsh,pshd->pthd", torch.einsum("pthn,pshn->ptsh", c, b) * share, x)
    y += torch.einsum("pthn,phdn->pthd", c, state) * decay[..., None]
    added = torch.einsum("pshd,pshn->phdn", x * share[:, -1, :, :, None], b)
    states[pieces.slot] = added.addcmul_(state, decay[:, -1, :, None, None])
    return y + x * mixing.skip[:, None]
