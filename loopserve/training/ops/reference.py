"""`LayerOps` in plain PyTorch, for any device and dtype."""

import torch
from torch import Tensor
from torch.nn import functional as F

from loopserve.ops.reference.layers import rms
from loopserve.training.ops import Layout


def pre_norm(stream: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    return stream, rms(stream.to(weight.dtype), weight, eps)


def add_normed(stream: Tensor, branch: Tensor, weight: Tensor, eps: float, scale: float) -> Tensor:
    return torch.add(stream, rms(branch, weight, eps), alpha=scale)


def swiglu(both: Tensor) -> Tensor:
    gate, up = both.unflatten(1, (-1, 2)).unbind(2)
    out: Tensor = F.silu(gate) * up
    return out


def pad_heads(
    heads: Tensor, earlier: Tensor | None, cos_sin: Tensor, layout: Layout, kv_heads: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    query, key, value = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
    query, key = (_rotate(each, cos_sin[layout.row_positions]) for each in (query, key))
    fresh = torch.stack([key, value], 1)
    latest = (torch.zeros_like(fresh) if earlier is None else earlier).index_copy(0, layout.row_positions, fresh)
    keys, values = latest.index_select(0, layout.place_positions).unbind(1)
    queries = query.new_zeros(len(keys), *query.shape[1:]).index_copy_(0, layout.row_places, query)
    return queries, keys, values, latest


def unpad(attended: Tensor, layout: Layout) -> Tensor:
    return attended.index_select(0, layout.row_places)


def _rotate(heads: Tensor, cos_sin: Tensor) -> Tensor:
    """RoPE on adjacent channels."""
    wide = heads.to(torch.promote_types(heads.dtype, torch.float32)).contiguous()
    turned = torch.view_as_complex(wide.unflatten(2, (-1, 2))) * cos_sin[:, None]
    return torch.view_as_real(turned).flatten(2).to(heads.dtype)
