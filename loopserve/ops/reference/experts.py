"""A mixture of experts: the router, and each expert's MLP on the rows that chose it."""

from collections.abc import Iterator

import torch
from torch import Tensor

from loopserve.ops import Matrix, SoftCaps
from loopserve.ops.limits import LEAST_SCORE_SUM
from loopserve.ops.reference.layers import project_onto
from loopserve.ops.state import DeviceState


def route_rows(state: DeviceState, router: Tensor, bias: Tensor | None) -> None:
    count, experts = int(state.counts.computed), state.experts
    top_k = experts.scores.shape[1]
    # In float64, because PyTorch's last bits depend on the batch, and could change the choice between close experts.
    scores = (state.normed[:count].double() @ router.double().T).sigmoid().float()
    keys = (scores if bias is None else scores + bias).nan_to_num(-torch.inf)
    if experts.takes_turns:
        expert, row = (torch.arange(size, device=keys.device) for size in (len(router), count))
        keys = -((expert - row[:, None] * top_k) % len(router))
    chosen = keys.argsort(dim=1, descending=True, stable=True)[:, :top_k]
    order = chosen.flatten().argsort(stable=True)
    experts.scores[:count] = scores.gather(1, chosen)
    experts.places[:count] = order.argsort().view(count, top_k)
    experts.counts[:] = chosen.flatten().bincount(minlength=len(router))
    experts.sources[: len(order)] = order // top_k
    if count:
        experts.usage[count - 1, 0] += 1
        experts.usage[count - 1, 1] += experts.counts.count_nonzero()


def _products(state: DeviceState, x: Tensor, weight: Matrix) -> Iterator[tuple[slice, Tensor]]:
    """For each chosen expert, its sorted rows, and those rows of `x` times its matrix."""
    outputs, start = weight.shape[0] // len(state.experts.counts), 0
    for expert, count in enumerate(state.experts.counts.tolist()):
        if count:
            rows, start = slice(start, start + count), start + count
            yield rows, project_onto(state, x[rows], weight, expert * outputs, (expert + 1) * outputs)


def _soft_cap(x: Tensor, cap: float) -> Tensor:
    return (x / cap).tanh() * cap


def expert_swiglu(state: DeviceState, weight: Matrix, caps: SoftCaps | None) -> None:
    experts = state.experts
    sources = experts.sources[: int(state.counts.computed) * experts.scores.shape[1]]
    for rows, both in _products(state, state.normed[sources], weight):
        gate, up = both.to(torch.promote_types(both.dtype, torch.float32)).unflatten(1, (-1, 2)).unbind(2)
        linear = gate * up if caps is None else _soft_cap(gate, caps.gate) * _soft_cap(up, caps.up)
        experts.inner[rows] = linear * gate.sigmoid()


def project_experts(state: DeviceState, weight: Matrix, scale: float) -> None:
    count, experts = int(state.counts.computed), state.experts
    for rows, outputs in _products(state, experts.inner, weight):
        experts.outputs[rows] = outputs
    scores = experts.scores[:count]
    shares = scores / (scores.sum(1, keepdim=True) + LEAST_SCORE_SUM) * scale
    state.branch[0, :count] = (experts.outputs[experts.places[:count]] * shares[..., None]).sum(1)
