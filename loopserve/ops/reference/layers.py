"""GEMMs, norms, RoPE and the exit gate."""

from collections.abc import Sequence
from itertools import pairwise
from math import gcd

import torch
from torch import Tensor
from torch.nn import functional

from loopserve.ops import Matrix, QkvWeights, Residual
from loopserve.ops.host_int8 import HostInt8Matrix
from loopserve.ops.limits import PANEL
from loopserve.ops.reference.int8 import quantize, working
from loopserve.ops.state import DeviceState

_LARGE = 2**17  # elements of a weight
_SLICE = 2**18  # elements that are widened at a time, so that they stay in the cache
_ONEDNN = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def rms(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    return x if weight is None else functional.rms_norm(x, weight.shape, weight.to(x.dtype), eps)


def _scaled(x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else x * scale


def _loop_states(state: DeviceState) -> Tensor:
    return state.hidden[:, : state.residual.shape[1]]


def _onednn(x: Tensor, weight: Tensor) -> Tensor:
    """The public way to oneDNN needs a second copy of each weight, in its own layout."""
    out: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")  # noqa: SLF001
    return out


def _gemm(state: DeviceState, x: Tensor, weight: Matrix) -> Tensor:
    """`x @ weight.T`."""
    return project_onto(state, x, weight, 0, weight.shape[0])


def project_onto(state: DeviceState, x: Tensor, weight: Matrix, start: int, stop: int) -> Tensor:
    """`x @ weight[start:stop].T`."""
    if isinstance(weight, HostInt8Matrix):
        return working(state, weight.project(x, start, stop))
    x = working(state, x)
    if isinstance(weight, Tensor) and weight.dtype == x.dtype:
        return _plain_gemm(x, weight[start:stop])
    x, step = x.to(torch.promote_types(x.dtype, torch.float32)), PANEL * max(1, _SLICE // (PANEL * weight.shape[1]))
    slices = (
        weight[at:end].to(x) if isinstance(weight, Tensor) else weight.widen(at, end, x.dtype)
        for at, end in pairwise([*range(start, stop, step), stop])
    )
    return torch.cat([functional.linear(x, rows) for rows in slices], 1)


def _plain_gemm(x: Tensor, weight: Tensor) -> Tensor:
    """For large float32 weights on a CPU, other forms than `linear` are up to five times as fast on AMD."""
    if not (weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= _LARGE and len(x)):
        return functional.linear(x, weight)
    if len(x) == 1:  # a batch of slices runs on all threads, which a single GEMV does not
        slices = weight.unflatten(0, (gcd(len(weight), 64), -1))
        return torch.bmm(slices, x.T.expand(len(slices), -1, -1)).view(1, -1)
    if len(x) <= 4:
        return (weight @ x.T).T
    if not _ONEDNN:
        return functional.linear(x, weight)
    return _onednn(weight, x).T if len(x) <= 16 else _onednn(x, weight)  # oneDNN repacks its second operand


def rotary(state: DeviceState) -> None:
    if not (count := int(state.counts.computed)):
        return
    angle = working(state, state.rows.position[:count, None].float() * state.frequencies)
    state.cos_sin[:count, 0], state.cos_sin[:count, 1] = angle.cos(), angle.sin()


def embed(
    state: DeviceState,
    embedding: Tensor,
    scale: float,
    norm: Tensor | None,
    eps: float,
    state_norm: Tensor | None = None,
) -> None:
    count, rows = int(state.counts.computed), state.rows
    if not count:
        return
    embedded = _scaled(embedding[rows.token[:count]].float(), scale)
    x = torch.where(rows.depth[:count, None] == 0, embedded, _loop_states(state)[rows.hidden_row[:count]])
    state.residual[:count] = x = rms(x, state_norm, eps)
    state.normed[:count] = rms(x, norm, eps)
    if state.loop_input.numel():
        state.loop_input[rows.hidden_row[:count]] = x


def sum_states(state: DeviceState, state_norm: Tensor | None, norm: Tensor | None, eps: float) -> None:
    if count := int(state.counts.computed):
        first, second = state.hidden[state.rows.hidden_row[:count]].chunk(2, 1)
        state.residual[:count] = x = rms(first + second, state_norm, eps)
        state.normed[:count] = rms(x, norm, eps)


def project_qkv(state: DeviceState, projection: QkvWeights, layer: int) -> None:
    count, (weight, bias, head_norms, eps, gains, gain_scale, _) = int(state.counts.computed), projection
    if not count:
        return
    kv_heads, head_dim = state.pool.shape[3:]
    stacked = working(state, _gemm(state, state.normed[:count], weight).float()).contiguous()
    if bias is not None:
        stacked[:, : len(bias)] += bias
    heads = stacked.unflatten(1, (-1, head_dim))
    cos_sin = torch.complex(*state.cos_sin[:count, None].unbind(2))
    for index, part in enumerate(
        (heads[:, : state.attended.shape[1] // head_dim], heads[:, -2 * kv_heads : -kv_heads])
    ):
        if head_norms is not None:
            part[:] = rms(part, head_norms[index], eps)
        torch.view_as_complex(part.unflatten(2, (-1, 2))).mul_(cos_sin)
    query = heads[:, : -2 * kv_heads].flatten(1)
    state.query[:count] = query if gains is None else query * (gain_scale * gains.float()).square()
    store_kv(state, heads[:, -2 * kv_heads :].unflatten(1, (2, kv_heads)), layer)


def store_kv(state: DeviceState, keys_values: Tensor, layer: int) -> None:
    """Put `keys_values` [row, K or V, head, channel] into each row's record."""
    pool, scales, _, row_pages = state.layer_kv(layer)
    rounded, pages = keys_values.to(state.query.dtype), row_pages[: len(keys_values)]
    if scales is None:
        pool[pages] = rounded
    else:
        pool[pages], scales[pages] = quantize(rounded)


def linear(
    state: DeviceState, x: Tensor, weight: Matrix, out: Tensor, count: Tensor, gains: Tensor | None = None
) -> None:
    if rows := int(count):
        out[:rows] = _gemm(state, x[:rows], weight)
        if gains is not None:
            out[:rows] *= gains


def linears(state: DeviceState, products: Sequence[tuple[Tensor, Matrix, Tensor]]) -> None:
    for product in products:
        linear(state, *product, state.counts.computed)


def swiglu(state: DeviceState, weight: Matrix, bias: Tensor | None = None, gains: Tensor | None = None) -> None:
    if not (count := int(state.counts.computed)):
        return
    both = _gemm(state, state.normed[:count], weight)
    if gains is not None:
        both *= gains
    if bias is not None:
        both += bias
    torch.mul(functional.silu(both[:, ::2].clone(), inplace=True), both[:, 1::2], out=state.inner[:count])


def project_branch(state: DeviceState, x: Tensor, weight: Matrix, following: Matrix | None = None) -> None:
    linear(state, x, weight, state.branch[0], state.counts.computed)


def export_branch(state: DeviceState, out: Tensor) -> None:
    count = int(state.counts.computed)
    out[:count] = state.branch[0, :count]


def import_branch(state: DeviceState, terms: Tensor) -> None:
    count = int(state.counts.computed)
    total = state.branch[0, :count].zero_()
    for term in terms:
        total += term[:count]


def add_norm(
    state: DeviceState,
    rule: Residual,
    norm: Tensor | None,
    eps: float,
    to_hidden: bool,
    following: Matrix | None = None,
) -> None:
    if not (count := int(state.counts.computed)):
        return
    residual, branch = state.residual[:count], state.branch[0, :count]
    branch = rms(branch if rule.bias is None else branch + rule.bias, rule.branch_norm, rule.branch_eps or eps)
    if rule.rates is None:
        residual += _scaled(branch, rule.branch_scale)
    else:
        residual += (branch - residual) * (rule.rates.float() * rule.branch_scale).abs()
    if rule.sum_norm is not None:
        residual[:] = rms(residual, rule.sum_norm, eps)
    if to_hidden:
        _loop_states(state)[state.rows.hidden_row[:count]] = rms(residual, norm, eps)
    else:
        state.normed[:count] = rms(residual, norm, eps)


def exit_signals(state: DeviceState, weight: Tensor | None, bias: Tensor | None) -> None:
    count = int(state.counts.computed)
    x = _loop_states(state)[hidden_row := state.rows.hidden_row[:count]]
    if weight is not None and bias is not None:
        state.gate[:count] = (x * weight.float()).sum(1) + bias.float()
    if state.loop_input.numel():
        state.change[:count] = (x - state.loop_input[hidden_row]).norm(dim=1) / x.norm(dim=1)


def cap_logits(state: DeviceState, cap: float) -> None:
    state.logits[: int(state.report.logit_rows)].div_(cap).tanh_().mul_(cap)


def gather_logit_rows(state: DeviceState, norm: Tensor | None, eps: float, scale: float) -> None:
    if not (logit_rows := int(state.report.logit_rows)):
        return
    state.normed[:logit_rows] = _scaled(
        rms(_loop_states(state)[state.rows.hidden_row[state.report.row[:logit_rows]]], norm, eps), scale
    )
