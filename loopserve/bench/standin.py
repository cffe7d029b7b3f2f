"""A stand-in for a mainstream engine, on the same weights.

It runs every loop, over dense KV, with cuBLAS, PyTorch's flash attention, and one fused kernel each for the norms, RoPE
and SwiGLU. Each token is one CUDA graph. Batching is static, so it pays nothing for scheduling or paging.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from types import ModuleType
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from loopserve.bench import standin_glue
from loopserve.errors import ConfigError
from loopserve.layers.attention import Attention
from loopserve.layers.linear import Linear
from loopserve.models.base import Model
from loopserve.models.llama import Llama
from loopserve.models.loop_spec import LoopSpec
from loopserve.models.ouro import Ouro
from loopserve.worker.platform import Platform

DECODINGS = ONE_GRAPH, GRAPH_PER_LENGTH = "one graph", "graph per length"
"""One graph serves every token if attention reads the lengths from the device. But flash attention then does not split
a sequence's keys among multiprocessors, unless queries are grouped. It does when each graph has a length of its own."""


def require_supported(model: Model) -> None:
    if type(model) not in (Ouro, Llama) or model.shape.sliding.window:
        raise ConfigError("the stand-in runs only Ouro and Llama, without a sliding window")


def _has_flash(model: LoopSpec) -> bool:
    weight, head_dim = model.embedding, model.shape.head_dim
    return weight.is_cuda and weight.element_size() == 2 and head_dim % 8 == 0 and head_dim <= 256


def decodings(model: LoopSpec, batch: int) -> tuple[str, ...]:
    """The decodings that may be fastest. Flash attention uses split-KV only below 1.6 heads per multiprocessor."""
    if not _has_flash(model):
        return (GRAPH_PER_LENGTH,)
    multiprocessors = torch.cuda.get_device_properties(model.embedding.device).multi_processor_count
    return DECODINGS if batch * model.shape.num_heads < 1.6 * multiprocessors else (ONE_GRAPH,)


def _glue(device: torch.device) -> ModuleType:
    if device.type != "cuda":
        return standin_glue
    from loopserve.bench import standin_kernels

    return standin_kernels


def _apply(linear: Linear, inputs: Tensor) -> Tensor:
    assert isinstance(linear.weight, Tensor)  # the suite refuses int8 weights
    return functional.linear(inputs, linear.weight)


class StandIn:
    """Greedy decoding of `batch` prompts of one length. Make and use it inside `Platform.active`."""

    def __init__(
        self, model: LoopSpec, platform: Platform, batch: int, prompt: int, output: int, decoding: str
    ) -> None:
        self._model, self._prompt, device = model, prompt, platform.device
        shape, room, self._glue = model.shape, prompt + output, _glue(device)
        self._tokens = torch.zeros(batch, room, dtype=torch.int64, device=device)
        self._newest = torch.zeros(batch, dtype=torch.int64, device=device)
        self._lengths = torch.zeros(batch, dtype=torch.int32, device=device)  # includes the positions being run
        self._first_query = torch.arange(batch + 1, dtype=torch.int32, device=device)
        self._first_key = self._first_query * room
        kv_shape = shape.num_loops, shape.num_layers, batch, room, 2, shape.num_kv_heads, shape.head_dim
        self._kv = self._model.embedding.new_zeros(kv_shape)
        angles = torch.outer(torch.arange(room), model.frequencies)
        self._cos_sin = torch.stack([angles.cos(), angles.sin()], 2).to(device)

        self._steps: list[Callable[[], None]] = [self._prefill]
        if decoding == ONE_GRAPH:
            self._steps += [partial(self._decode, None)] * (output - 1)
        else:
            self._steps += [partial(self._decode, length) for length in range(prompt + 1, room)]
        if platform.has_graphs:
            self._capture(platform)

    def _capture(self, platform: Platform) -> None:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION) if _has_flash(self._model) else nullcontext():
            for step in self._steps[:2]:  # compiles and loads the kernels
                step()
            pool = platform.graph_pool()
            graphs = {step: platform.capture(step, pool) for step in dict.fromkeys(self._steps)}
        for graph in graphs.values():  # the first replay is slower
            graph.replay()
        platform.synchronize()
        self._steps = [graphs[step].replay for step in self._steps]

    def generate(self, prompts: list[list[int]]) -> list[list[int]]:
        self._tokens[:, : self._prompt] = torch.tensor(prompts)
        for step in self._steps:
            step()
        return self._tokens[:, self._prompt :].tolist()

    def _prefill(self) -> None:
        self._lengths.fill_(self._prompt)
        self._advance(self._tokens[:, : self._prompt].flatten(), self._prompt)

    def _decode(self, length: int | None) -> None:
        self._lengths += 1
        self._advance(self._newest, length)

    def _advance(self, tokens: Tensor, length: int | None) -> None:
        """Run each sequence's last tokens, and draw the one after them. `length` is None if only the device knows."""
        model, glue, blocks = self._model, self._glue, self._model.core.blocks
        following_norms = [*(block.norm for block in blocks[1:]), model.norm]
        state = functional.embedding(tokens, model.embedding)
        for loop_kv in self._kv:
            normed = standin_glue.rms(state, cast(Tensor, blocks[0].norm), model.core.eps)
            for (_, branch, residual), norm in zip(blocks, following_norms, strict=True):
                inner = _apply(branch.input, normed)
                if isinstance(branch, Attention):
                    kv = loop_kv[branch.layer]
                    inner = self._attend(glue.rotate(inner, self._cos_sin, self._lengths, kv), kv, length).flatten(1)
                else:
                    inner = glue.swiglu(inner)
                added = _apply(branch.output, inner)
                normed = glue.add_norm(state, added, residual.branch_norm, norm, model.core.eps)
            state = normed
        last = state.unflatten(0, (len(self._tokens), -1))[:, -1]
        torch.argmax(_apply(model.head, last), 1, out=self._newest)
        self._tokens.scatter_(1, self._lengths[:, None].long(), self._newest[:, None])

    def _attend(self, query: Tensor, kv: Tensor, length: int | None) -> Tensor:
        """The query and the result are [row, head, channel]."""
        if length is None:
            keys, values = kv.flatten(0, 1).unbind(1)
            spans = self._first_query, self._first_key, 1, kv.shape[1]
            # The public scaled_dot_product_attention cannot read the lengths from the device.
            result: Tensor = torch.ops.aten._flash_attention_forward.default(  # noqa: SLF001
                query, keys, values, *spans, 0.0, False, False, seqused_k=self._lengths
            )[0]
            return result
        query = query.unflatten(0, (len(kv), -1)).transpose(1, 2)
        keys, values = kv[:, :length].permute(2, 0, 3, 1, 4)
        result = functional.scaled_dot_product_attention(
            query, keys, values, is_causal=query.shape[2] > 1, enable_gqa=True
        )
        return result.transpose(1, 2).flatten(0, 1)
