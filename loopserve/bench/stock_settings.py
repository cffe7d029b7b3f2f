"""The settings at which transformers generates from `stock_ouro`. Make and use each inside `Platform.active`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import StaticCache

from loopserve.bench.stock_generate import generate
from loopserve.bench.stock_ouro import CACHE, run_layer
from loopserve.worker.platform import Platform

_MASKED = -1e4  # added to a score; finite in every dtype


class Eager:
    """Plain `generate`."""

    name = "generate, dynamic cache, no cuDNN attention"

    def __init__(self, model: Any, platform: Platform, batch: int, prompt: int, output: int) -> None:
        self._model, self._device, self._output = model, platform.device, output
        self._generate([[1] * prompt] * batch, 2)

    def generate(self, prompts: list[list[int]]) -> list[list[int]]:
        return self._generate(prompts, self._output)

    def _generate(self, prompts: list[list[int]], count: int) -> list[list[int]]:
        return generate(self._model, torch.tensor(prompts, device=self._device), count)


class Compiled:
    """What `generate` does with a static cache, without the minutes that it takes to compile the whole stack.

    As there, the prompt runs eagerly and a token is one CUDA graph of compiled code. But one layer is compiled and
    serves as all of them, and the graph also picks the token, so the host has no work between two replays.
    """

    name = "static cache, compiled layer, CUDA graph"

    def __init__(self, model: Any, platform: Platform, batch: int, prompt: int, output: int) -> None:
        self._model, self._prompt, self._output, device = model, prompt, output, platform.device
        self._cache = StaticCache(config=model.config, max_cache_len=prompt + output)
        self._tokens = torch.ones(batch, prompt + output, dtype=torch.int64, device=device)
        self._position = torch.zeros(batch, 1, dtype=torch.int64, device=device)  # of the newest token
        self._columns = torch.arange(prompt + output, device=device)
        self._prefill()
        with self._compiled_layers():
            self._decode()
            self._graph = platform.capture(self._decode, platform.graph_pool())
        self._graph.replay()  # the first replay is slower
        platform.synchronize()

    @contextmanager
    def _compiled_layers(self) -> Iterator[None]:
        torch.compiler.reset()  # code for other batch sizes would count towards the limit on recompiling
        compiled = torch.compile(run_layer, dynamic=False, fullgraph=True)
        try:
            for layer in self._model.model.layers:
                layer.run = compiled
            yield
        finally:
            for layer in self._model.model.layers:
                layer.run = run_layer

    def generate(self, prompts: list[list[int]]) -> list[list[int]]:
        self._tokens[:, : self._prompt] = torch.tensor(prompts)
        self._cache.reset()
        self._prefill()
        for _ in range(self._output - 1):
            self._graph.replay()
        return self._tokens[:, self._prompt :].tolist()

    def _prefill(self) -> None:
        self._position.fill_(self._prompt - 1)
        self._advance(self._tokens[:, : self._prompt], position_ids=self._columns[None, : self._prompt])

    def _decode(self) -> None:
        mask = ((self._columns > self._position) * _MASKED).to(self._model.dtype)[:, None, None]
        newest = self._tokens.gather(1, self._position)
        self._advance(newest, position_ids=self._position, attention_mask={"full_attention": mask})

    def _advance(self, tokens: Tensor, **inputs: Any) -> None:
        logits = self._model(tokens, use_cache=True, logits_to_keep=1, **{CACHE: self._cache}, **inputs).logits
        self._position += 1
        self._tokens.scatter_(1, self._position, logits.argmax(2))
