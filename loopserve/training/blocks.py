"""The engine's blocks in differentiable PyTorch, on weights in the engine's layout."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from loopserve.config import ModelShape
from loopserve.layers.attention import Attention
from loopserve.layers.block import Block, Stack
from loopserve.layers.linear import Linear
from loopserve.layers.mlp import GatedMlp
from loopserve.training.attention import Rows
from loopserve.training.layers import widen

BRANCHES = (Attention, GatedMlp)
"""The kinds of branch that have a gradient."""


def rms(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    return x if weight is None else F.rms_norm(x, weight.shape, weight.to(x.dtype), eps)


def project(x: Tensor, linear: Linear, bias: Tensor | None = None) -> Tensor:
    assert isinstance(linear.weight, Tensor)
    return F.linear(x.to(linear.weight.dtype), linear.weight, bias)


def layers_of(stack: Stack) -> list[tuple[Attention, list[Block]]]:
    """Each attention block with the blocks up to the next one."""
    layers: list[tuple[Attention, list[Block]]] = []
    for block in stack.blocks:
        if isinstance(block.branch, Attention):
            layers.append((block.branch, []))
        layers[-1][1].append(block)
    return layers


def run_layer(
    shape: ModelShape, eps: float, rows: Rows, blocks: Sequence[Block], h: Tensor, kv: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Returns the new residual stream, which stays in float32, and every position's latest KV in this layer."""
    for norm, branch, residual in blocks:
        x = rms(h.to(norm.dtype), norm, eps)
        if isinstance(branch, Attention):
            x, kv = _attention(shape, rows, branch, x, kv)
        else:
            assert isinstance(branch, GatedMlp)
            gate, up = project(x, branch.input, branch.bias).unflatten(1, (-1, 2)).unbind(2)
            x = F.silu(gate) * up
        x = rms(project(x, branch.output, residual.bias), residual.branch_norm, eps)
        h = rms(torch.add(h, x, alpha=residual.branch_scale), residual.sum_norm, eps)
    assert kv is not None
    return h, kv


def _attention(shape: ModelShape, rows: Rows, own: Attention, x: Tensor, kv: Tensor | None) -> tuple[Tensor, Tensor]:
    bias = None if own.bias is None else F.pad(own.bias, (0, sum(shape.qkv_sizes) - len(own.bias)))
    heads = project(x, own.input, bias).unflatten(1, (-1, shape.head_dim))
    query, key, value = heads.split([shape.num_heads, shape.num_kv_heads, shape.num_kv_heads], 1)
    if own.head_norms is not None:
        query, key = rms(query, own.head_norms[0], own.eps), rms(key, own.head_norms[1], own.eps)
    return rows.attend(rows.rotate(query), torch.stack([rows.rotate(key), value], 1), kv, own.scale)


def token_logprobs(head: Linear, states: Tensor, targets: Tensor, inverse_temperatures: Tensor) -> Tensor:
    logits = project(states, head) * inverse_temperatures[:, None]
    return -F.cross_entropy(widen(logits), targets, reduction="none")


def entropies(logits: Tensor, inverse_temperatures: Tensor) -> Tensor:
    entropy: Tensor = torch.special.entr((logits.detach() * inverse_temperatures[:, None]).softmax(1)).sum(1)
    return entropy
