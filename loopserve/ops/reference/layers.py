"""Matrix products, norms, RoPE and the gate."""

from math import gcd

import torch
from torch import Tensor
from torch.nn import functional

from loopserve.ops.state import Batch
from loopserve.ops.weights import Junction, Projection

_LARGE = 2**17
_ONEDNN = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def _rms(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    return x if weight is None else functional.rms_norm(x, weight.shape, weight.float(), eps)


def _scaled(x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else x * scale


def _states(batch: Batch) -> Tensor:
    return batch.hidden[:, : batch.residual.shape[1]]


def _onednn(x: Tensor, weight: Tensor) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
    return product


def _product(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T`. For large float32 weights on a CPU, other forms are up to five times as fast on AMD."""
    if not (weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= _LARGE and len(x)):
        return functional.linear(x, weight)
    if len(x) == 1:  # a batch of slices runs on all threads, where one matrix-vector product does not
        slices = weight.unflatten(0, (gcd(len(weight), 64), -1))
        return torch.bmm(slices, x.T.expand(len(slices), -1, -1)).view(1, -1)
    if len(x) <= 4:
        return (weight @ x.T).T
    if not _ONEDNN:
        return functional.linear(x, weight)
    return _onednn(weight, x).T if len(x) <= 16 else _onednn(x, weight)  # oneDNN repacks its second operand


def rotary(batch: Batch) -> None:
    count = int(batch.counts.computed)
    angle = batch.rows.position[:count, None].float() * batch.frequencies
    batch.turns[:count, 0], batch.turns[:count, 1] = angle.cos(), angle.sin()


def enter(
    batch: Batch, embedding: Tensor, scale: float, norm: Tensor, eps: float, state_norm: Tensor | None = None
) -> None:
    count, rows = int(batch.counts.computed), batch.rows
    embedded = _scaled(embedding[rows.token[:count]].float(), scale)
    state = torch.where(rows.depth[:count, None] == 0, embedded, _states(batch)[rows.home[:count]])
    batch.residual[:count] = state = _rms(state, state_norm, eps)
    batch.normed[:count] = _rms(state, norm, eps)


def project_qkv(batch: Batch, projection: Projection, layer: int) -> None:
    count, (weight, bias, head_norms, eps) = int(batch.counts.computed), projection
    kv_heads, head_dim = batch.pool.shape[3:]
    stacked = _product(batch.normed[:count], weight).float().contiguous()
    if bias is not None:
        stacked[:, : len(bias)] += bias
    heads = stacked.unflatten(1, (-1, head_dim))
    if head_norms is not None:
        for part, norm in zip(
            (heads[:, : -2 * kv_heads], heads[:, -2 * kv_heads : -kv_heads]), head_norms, strict=True
        ):
            part[:] = _rms(part, norm, eps)
    pairs = torch.view_as_complex(heads[:, :-kv_heads].unflatten(2, (-1, 2)))
    pairs *= torch.complex(*batch.turns[:count, None].unbind(2))
    batch.query[:count] = heads[:, : -2 * kv_heads].flatten(1)
    keys_values = heads[:, -2 * kv_heads :].unflatten(1, (2, kv_heads))
    batch.pool[batch.rows.record[:count], layer] = keys_values.to(batch.pool.dtype)


def linear(batch: Batch, x: Tensor, weight: Tensor, out: Tensor, count: Tensor) -> None:
    rows = int(count)
    out[:rows] = _product(x[:rows], weight)


def swiglu(batch: Batch, weight: Tensor) -> None:
    count = int(batch.counts.computed)
    both = _product(batch.normed[:count], weight)
    torch.mul(functional.silu(both[:, ::2].clone(), inplace=True), both[:, 1::2], out=batch.inner[:count])


def project_branch(batch: Batch, x: Tensor, weight: Tensor, following: Tensor | None = None) -> None:
    linear(batch, x, weight, batch.branch[0], batch.counts.computed)


def fold_branch(batch: Batch, out: Tensor) -> None:
    count = int(batch.counts.computed)
    out[:count] = batch.branch[0, :count]


def join_branch(batch: Batch, terms: Tensor) -> None:
    count = int(batch.counts.computed)
    total = batch.branch[0, :count].zero_()
    for term in terms:
        total += term[:count]


def add_norm(batch: Batch, junction: Junction, norm: Tensor | None, eps: float, closing: bool) -> None:
    count = int(batch.counts.computed)
    residual = batch.residual[:count]
    residual.add_(_rms(batch.branch[0, :count], junction.branch_norm, eps), alpha=junction.branch_scale)
    if junction.sum_norm is not None:
        residual[:] = _rms(residual, junction.sum_norm, eps)
    if closing:
        _states(batch)[batch.rows.home[:count]] = _rms(residual, norm, eps)
    else:
        batch.normed[:count] = _rms(residual, norm, eps)


def exit_gate(batch: Batch, weight: Tensor, bias: Tensor) -> None:
    count = int(batch.counts.computed)
    batch.gate[:count] = (batch.hidden[batch.rows.home[:count]] * weight.float()).sum(1) + bias.float()


def gather_picks(batch: Batch, norm: Tensor | None, eps: float, scale: float) -> None:
    picks = int(batch.report.picks)
    batch.normed[:picks] = _scaled(_rms(_states(batch)[batch.rows.home[batch.report.row[:picks]]], norm, eps), scale)
