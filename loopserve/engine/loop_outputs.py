"""Per-loop outputs, kept as the words that the device reported until someone reads them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from loopserve.engine.logprobs import build_logprobs
from loopserve.ops.limits import LOOP_HEADER
from loopserve.outputs import LoopOutput
from loopserve.planning.plan import Ints
from loopserve.sampling_params import SamplingParams
from loopserve.text import Tokenizer

MAX_BYTES = 2**30  # for one request
_ENTRY_BYTES, _LOGPROB_BYTES = 512, 128  # about what their Python objects take


def bytes_for_each_loop(params: SamplingParams, hidden_size: int) -> int:
    listed = 0 if params.loop_logprobs is None else params.loop_logprobs + 1
    return _ENTRY_BYTES + listed * _LOGPROB_BYTES + params.loop_hidden_states * 4 * hidden_size


class LazyLoopOutputs(Sequence[list[LoopOutput]]):
    """One item for each token of a sample. Reading builds new objects, and other threads may do it while this grows."""

    def __init__(self, params: SamplingParams, tokenizer: Tokenizer | None) -> None:
        self._count, self._has_states, self._tokenizer = params.loop_logprobs, params.loop_hidden_states, tokenizer
        self._tokens: list[tuple[int, list[Ints]]] = []

    def append(self, token: int, entries: list[Ints]) -> None:
        """`ops.limits` describes an entry."""
        self._tokens.append((token, entries))

    def __len__(self) -> int:
        return len(self._tokens)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self._build(*each) for each in self._tokens[index]]
        return self._build(*self._tokens[index])

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is a plain list, which needs no tokenizer."""
        return list, (self[:],)

    def _build(self, token: int, entries: list[Ints]) -> list[LoopOutput]:
        count, loops, outputs = self._count or 0, len(entries), []
        states = slice(LOOP_HEADER + 2 * count, len(entries[-1]) - (0 if self._count is None else 2 * loops))
        scores = entries[-1][states.stop :]
        for loop, entry in enumerate(entries):
            floats, logprobs = entry.view(np.float32), None
            if self._count is not None:
                drawn = token, float(scores.view(np.float32)[loop]), int(scores[loops + loop])
                likeliest = entry[LOOP_HEADER:][:count].tolist() + floats[LOOP_HEADER + count :][:count].tolist()
                logprobs = build_logprobs((*drawn, *likeliest), self._tokenizer)
            signal = float(floats[LOOP_HEADER - 1])
            state = torch.from_numpy(floats[states]) if self._has_states else None
            outputs.append(LoopOutput(logprobs, signal if math.isfinite(signal) else None, state))
        return outputs
