"""Ouro's modules, under the checkpoint's names. They are an oracle for the engine, so they use none of its ops."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from loopserve.shapes import ModelShape


def widen(x: Tensor) -> Tensor:
    """Converts to float32, unless `x` is already wider."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


class Loop(NamedTuple):
    """What all layers of one loop share."""

    cos: Tensor  # [position, head_dim / 2]
    sin: Tensor
    exited: Tensor  # [sample, position]: the positions that ran their last loop before this one
    run_on: bool
    """Whether positions that have exited must still get the state that another loop would have given them."""


class RmsNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(width)), eps

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(widen(x), self.weight.shape, widen(self.weight), self.eps).to(self.weight.dtype)


class OuroAttention(nn.Module):
    def __init__(self, shape: ModelShape) -> None:
        super().__init__()
        self.head_dim, self.group = shape.head_dim, shape.num_heads // shape.num_kv_heads
        self.q_proj = nn.Linear(shape.hidden_size, shape.num_heads * shape.head_dim, bias=False)
        self.k_proj = nn.Linear(shape.hidden_size, shape.num_kv_heads * shape.head_dim, bias=False)
        self.v_proj = nn.Linear(shape.hidden_size, shape.num_kv_heads * shape.head_dim, bias=False)
        self.o_proj = nn.Linear(shape.num_heads * shape.head_dim, shape.hidden_size, bias=False)

    def forward(self, x: Tensor, loop: Loop, earlier: Tensor | None) -> tuple[Tensor, Tensor]:
        """Also returns each position's latest KV, [K or V, sample, head, position, channel], for the next loop."""
        q = _rotate(self._heads(self.q_proj(x)), loop)
        fresh = torch.stack([_rotate(self._heads(self.k_proj(x)), loop), self._heads(self.v_proj(x))])
        latest = fresh if earlier is None else torch.where(loop.exited[:, None, :, None], earlier, fresh)

        visible, mask = latest, None
        if loop.run_on and earlier is not None:
            # Later positions must see the KV that a position exited with, while it sees its own from this loop.
            at = torch.arange(x.shape[1], device=x.device)
            visible, mask = torch.cat([latest, fresh], 3), torch.cat([at[:, None] > at, at[:, None] == at], 1)
        k, v = visible.repeat_interleave(self.group, 2) if self.group > 1 else visible
        attended = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None)
        return self.o_proj(attended.transpose(1, 2).flatten(2)), latest

    def _heads(self, x: Tensor) -> Tensor:
        return torch.unflatten(x, 2, (-1, self.head_dim)).transpose(1, 2)


def _rotate(x: Tensor, loop: Loop) -> Tensor:
    low, high = x.chunk(2, -1)
    return torch.cat([low * loop.cos - high * loop.sin, high * loop.cos + low * loop.sin], -1).to(x.dtype)


class OuroMlp(nn.Module):
    def __init__(self, shape: ModelShape) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(shape.hidden_size, shape.intermediate_size, bias=False)
        self.up_proj = nn.Linear(shape.hidden_size, shape.intermediate_size, bias=False)
        self.down_proj = nn.Linear(shape.intermediate_size, shape.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))
        return out


class Layer(nn.Module):
    def __init__(self, shape: ModelShape, eps: float) -> None:
        super().__init__()
        self.self_attn, self.mlp = OuroAttention(shape), OuroMlp(shape)
        self.input_layernorm = RmsNorm(shape.hidden_size, eps)
        self.input_layernorm_2 = RmsNorm(shape.hidden_size, eps)
        self.post_attention_layernorm = RmsNorm(shape.hidden_size, eps)
        self.post_attention_layernorm_2 = RmsNorm(shape.hidden_size, eps)

    def forward(self, h: Tensor, loop: Loop, earlier: Tensor | None) -> tuple[Tensor, Tensor]:
        attended, latest = self.self_attn(self.input_layernorm(h), loop, earlier)
        h = h + self.input_layernorm_2(attended)
        return h + self.post_attention_layernorm_2(self.mlp(self.post_attention_layernorm(h))), latest
