"""A stand-in for a mainstream engine, on the same weights.

It runs every loop, over dense KV, with cuBLAS, PyTorch's flash attention, and norms, RoPE and SwiGLU fused by
`torch.compile`. Each token is one CUDA graph. A batch moves in step, so it pays nothing for scheduling or paging.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from loopserve.errors import ConfigError
from loopserve.models.base import Model
from loopserve.models.blocks import Attention
from loopserve.models.llama import Llama
from loopserve.models.ouro import Ouro
from loopserve.runtime.platform import Platform


def _rms(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return functional.rms_norm(x, weight.shape, weight, eps)


def _add_norm(x: Tensor, branch: Tensor, branch_norm: Tensor | None, norm: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    x = x + (branch if branch_norm is None else _rms(branch, branch_norm, eps))
    return x, _rms(x, norm, eps)


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor, kv: Tensor) -> Tensor:
    """`heads` is [sequence, position, Q | K | V heads, channel]. K and V go to `kv`, and Q is returned."""
    count = kv.shape[2] // 2
    partner = heads.unflatten(3, (-1, 2)).flip(4).flatten(3)
    turned: Tensor = (heads * cos + partner * sin).to(heads.dtype)
    kv.copy_(torch.cat([turned[:, :, -2 * count : -count], heads[:, :, -count:]], 2))
    return turned[:, :, : -2 * count].contiguous()


def _swiglu(both: Tensor) -> Tensor:
    return functional.silu(both[:, ::2]) * both[:, 1::2]


@cache
def _fused(function: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    return torch.compile(function, dynamic=False, fullgraph=True) if device.type == "cuda" else function


class StandIn:
    """Greedy decoding of `batch` prompts of one length. Make and use it inside `Platform.active`."""

    def __init__(self, model: Model, platform: Platform, batch: int, prompt: int, output: int) -> None:
        if type(model) not in (Ouro, Llama):
            raise ConfigError("the stand-in runs only Ouro and Llama")
        self._model, self._prompt, device = cast(Ouro, model), prompt, platform.device
        shape, length = model.shape, prompt + output
        self._tokens = torch.zeros(batch, length, dtype=torch.int64, device=device)
        planes = shape.num_loops, shape.num_layers, batch, length, 2 * shape.num_kv_heads, shape.head_dim
        self._kv = self._model.embedding.new_zeros(planes)
        angles = torch.outer(torch.arange(length), model.frequencies()).repeat_interleave(2, 1)[:, None].to(device)
        self._cos, self._sin = angles.cos(), angles.sin()
        self._sin[..., ::2] *= -1
        self._add_norm, self._rotate, self._swiglu = (_fused(each, device) for each in (_add_norm, _rotate, _swiglu))

        self._steps: list[Callable[[], None]] = [partial(self._advance, 0, prompt)]
        self._steps += [partial(self._advance, at, at + 1) for at in range(prompt, length - 1)]
        if platform.has_graphs:
            halves = self._kv.element_size() == 2
            flash = sdpa_kernel(SDPBackend.FLASH_ATTENTION) if halves else nullcontext()
            with flash, torch._dynamo.config.patch(recompile_limit=64):
                for step in self._steps[:2]:
                    step()
                pool = platform.graph_pool()
                self._steps = [platform.capture(step, pool).replay for step in self._steps]

    def generate(self, prompts: list[list[int]]) -> list[list[int]]:
        self._tokens[:, : self._prompt] = torch.tensor(prompts)
        for step in self._steps:
            step()
        return self._tokens[:, self._prompt :].tolist()

    def _advance(self, start: int, end: int) -> None:
        """Run these positions, and draw the token after them."""
        model, blocks = self._model, self._model.stack.blocks
        state = model.embedding[self._tokens[:, start:end].flatten()]
        for planes in self._kv:
            normed = _rms(state, blocks[0].norm, model.eps)
            for (_, branch, junction), norm in zip(
                blocks, [*(own.norm for own in blocks[1:]), model.norm], strict=True
            ):
                inner = functional.linear(normed, branch.input)
                if isinstance(branch, Attention):
                    inner = self._attend(inner, planes[branch.layer], start, end)
                else:
                    inner = self._swiglu(inner)
                added = functional.linear(inner, branch.output)
                state, normed = self._add_norm(state, added, junction.branch_norm, norm, model.eps)
            state = normed
        last = state.unflatten(0, (len(self._tokens), -1))[:, -1]
        self._tokens[:, end] = functional.linear(last, model.unembedding).argmax(1)

    def _attend(self, stacked: Tensor, kv: Tensor, start: int, end: int) -> Tensor:
        heads = stacked.view(len(kv), end - start, -1, kv.shape[3])
        query = self._rotate(heads, self._cos[start:end], self._sin[start:end], kv[:, start:end]).transpose(1, 2)
        keys, values = kv[:, :end].transpose(1, 2).chunk(2, 1)
        out = functional.scaled_dot_product_attention(query, keys, values, is_causal=start == 0, enable_gqa=True)
        return out.transpose(1, 2).reshape(len(stacked), -1)
