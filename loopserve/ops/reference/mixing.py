"""Mixed residuals: sums of branch outputs, the mixes of them that branches read, and the gates between loops."""

import torch
from torch import Tensor
from torch.nn import functional

from loopserve.ops import Join, MessageGates, Mix
from loopserve.ops.limits import SUM_EPS
from loopserve.ops.reference.convolution import convolve
from loopserve.ops.reference.int8 import working
from loopserve.ops.state import DeviceState


def _normed(x: Tensor, eps: float) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], eps=eps)


def _joined(state: DeviceState, join: Join, count: int) -> Tensor:
    if join.convolution is None:
        return working(state, state.residual[:count])
    output = convolve(state, state.branch[0, :count], join.convolution)
    return output if join.opens else state.mixing.open_sums[1 - join.side, :count] + output


def _mixed(sums: Tensor, queries: Tensor) -> Tensor:
    """From [row, sum, channel] to [row, query, channel]."""
    scores: Tensor = queries.to(sums) @ sums.mT * sums.shape[2] ** -0.5
    return scores.softmax(2) @ sums


def _gated(x: Tensor, previous_sums: Tensor, gates: MessageGates, eps: float) -> Tensor:
    message = _mixed(previous_sums, gates.queries)
    pairs = torch.cat([_normed(x, eps), _normed(message, eps)], 2).to(gates.down.dtype)
    low_rank = pairs.transpose(0, 1).to(x) @ gates.down.to(x).mT
    forget, gain = ((low_rank @ up.to(x).mT).tanh().transpose(0, 1) for up in (gates.forget, gates.gain))
    gated: Tensor = (1 - forget) * x + gain * message
    return gated


def mix_sums(state: DeviceState, join: Join | None, mix: Mix, eps: float, to_output: bool) -> None:
    if not (count := int(state.counts.computed)):
        return
    buffers, width = state.mixing, state.residual.shape[1]
    carried = working(state, state.hidden[state.rows.hidden_row[:count]]).view(count, -1, width)
    sums = [carried.narrow(1, *mix.carried), buffers.closed_sums[: mix.closed, :count].transpose(0, 1)]
    if join is not None:
        open_sum = _joined(state, join, count)
        sums.append((normed := _normed(open_sum, SUM_EPS))[:, None])
        if join.closes:
            buffers.closed_sums[mix.closed, :count] = normed
        else:
            buffers.open_sums[join.side, :count] = open_sum
    x = open_sum[:, None] if mix.queries is None else _mixed(torch.cat(sums, 1), mix.queries)
    x = x.expand(-1, mix.inputs, -1).clone()
    if mix.gates is not None:
        is_later = state.rows.depth[:count] > 1
        x[is_later] = _gated(x[is_later], carried[is_later, : mix.gates.sums], mix.gates, eps)
    x = _normed(x, eps) * mix.norms
    if to_output:
        state.coda_output[state.rows.tick_row[:count]] = x[:, 0].float()
    else:
        state.normed[:count], buffers.inputs[: mix.inputs - 1, :count] = x[:, 0], x[:, 1:].transpose(0, 1)


def carry_sums(state: DeviceState, join: Join, closed: int, first: int) -> None:
    if count := int(state.counts.computed):
        last, width = _normed(_joined(state, join, count), SUM_EPS), state.residual.shape[1]
        sums = torch.cat([last.float(), *state.mixing.closed_sums[:closed, :count]], 1)
        state.hidden.narrow(1, first * width, sums.shape[1])[state.rows.hidden_row[:count]] = sums
