"""The engine's blocks in differentiable PyTorch, on weights in the engine's layout."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from loopserve.layers.attention import Attention, SlidingAttention
from loopserve.layers.block import Block
from loopserve.layers.linear import Linear
from loopserve.layers.mlp import GatedMlp
from loopserve.ops.reference.layers import rms
from loopserve.planning.shapes import ModelShape
from loopserve.training.attention import Rows
from loopserve.training.ops import LayerOps

BRANCHES = (Attention, SlidingAttention, GatedMlp)
"""The kinds of branch that have a gradient."""


def widen(x: Tensor) -> Tensor:
    """Converts to float32, unless `x` is already wider."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def project(x: Tensor, linear: Linear, bias: Tensor | None = None) -> Tensor:
    assert isinstance(linear.weight, Tensor)
    if linear.gains is None:
        return F.linear(x.to(linear.weight.dtype), linear.weight, bias)
    scaled = F.linear(x.to(linear.weight.dtype), linear.weight) * linear.gains
    return scaled if bias is None else scaled + bias


def layers_of(blocks: Sequence[Block]) -> list[tuple[Attention, list[Block]]]:
    """Each attention block with the blocks up to the next one."""
    layers: list[tuple[Attention, list[Block]]] = []
    for block in blocks:
        if isinstance(block.branch, Attention):
            layers.append((block.branch, []))
        layers[-1][1].append(block)
    return layers


def run_layer(
    ops: LayerOps, shape: ModelShape, eps: float, rows: Rows, blocks: Sequence[Block], h: Tensor, kv: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Returns the new residual stream, which stays in float32, and every position's latest KV in this layer."""
    for norm, branch, residual, _ in blocks:
        h, x = (h, h) if norm is None else ops.pre_norm(h, norm, eps)
        if isinstance(branch, Attention):
            x, kv = _attention(ops, shape, rows, branch, x, kv)
        else:
            assert isinstance(branch, GatedMlp)
            x = ops.swiglu(project(x, branch.input, branch.bias))
        x, branch_eps = project(x, branch.output, residual.bias), residual.branch_eps or eps
        if residual.rates is not None:
            rates = (widen(residual.rates) * residual.branch_scale).abs()
            h = h + (rms(x, residual.branch_norm, branch_eps) - h) * rates
        elif residual.branch_norm is not None:
            h = ops.add_normed(h, x, residual.branch_norm, branch_eps, residual.branch_scale)
        else:
            h = torch.add(h, x, alpha=residual.branch_scale)
        h = rms(h, residual.sum_norm, eps)
    assert kv is not None
    return h, kv


def _attention(
    ops: LayerOps, shape: ModelShape, rows: Rows, layer: Attention, x: Tensor, kv: Tensor | None
) -> tuple[Tensor, Tensor]:
    bias = None if layer.bias is None else F.pad(layer.bias, (0, sum(shape.qkv_sizes) - len(layer.bias)))
    heads = project(x, layer.input, bias).unflatten(1, (-1, shape.head_dim))
    sizes = shape.num_heads, shape.num_heads * shape.gates_attention, shape.num_kv_heads, shape.num_kv_heads
    query, gate, key, value = heads.split(list(sizes), 1)
    if layer.head_norms is not None:
        query, key = rms(query, layer.head_norms[0], layer.eps), rms(key, layer.head_norms[1], layer.eps)
    if layer.head_norms is not None or shape.gates_attention:
        heads = torch.cat([query, key, value], 1)
    window, gains = shape.sliding.window * isinstance(layer, SlidingAttention), None
    if layer.gains is not None:
        both = (widen(layer.gains) * layer.gain_scale).square().view(-1, shape.head_dim).to(heads.dtype)
        gains, gate = both[: shape.num_heads], gate * both[shape.num_heads :]
    attended, kv = rows.attend(
        ops, heads, kv, kv_heads=shape.num_kv_heads, gains=gains, scale=layer.scale, window=window
    )
    return attended * gate.flatten(1).sigmoid() if shape.gates_attention else attended, kv


def token_logprobs(head: Linear, states: Tensor, targets: Tensor, inverse_temperatures: Tensor) -> Tensor:
    logits = project(states, head) * inverse_temperatures[:, None]
    return -F.cross_entropy(widen(logits), targets, reduction="none")


def entropies(logits: Tensor, inverse_temperatures: Tensor) -> Tensor:
    entropy: Tensor = torch.special.entr((logits.detach() * inverse_temperatures[:, None]).softmax(1)).sum(1)
    return entropy
