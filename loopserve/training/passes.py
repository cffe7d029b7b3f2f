"""A family's stages over packed positions, with gradients.

`Pass` is plain autograd. `ExactPass` takes every value from the engine's kernels, keeps only each layer's input, and
runs the same PyTorch code again, one layer at a time, for the backward pass.
"""

from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from loopserve.layers.block import Block, Stack
from loopserve.models.loop_spec import Gate, LoopSpec
from loopserve.ops import Ops
from loopserve.ops.reference.stages import first_states
from loopserve.ops.state import Stage
from loopserve.plan import Ints
from loopserve.shapes import ModelShape
from loopserve.training.attention import Padding, Rows
from loopserve.training.blocks import entropies, layers_of, project, rms, run_layer, token_logprobs
from loopserve.training.kernels import KernelRunner
from loopserve.training.layers import widen
from loopserve.training.packing import Packing
from loopserve.training.recompute import recomputed

HEAD_LOGITS = 2**26  # the logits that the backward pass holds at a time


class Pass:
    """Call `start`, then `loop` once for each loop, then `finish`."""

    def __init__(self, spec: LoopSpec, packing: Packing, temperatures: list[float], seed: int) -> None:
        self._spec, self._packing, self._seed, self._eps = spec, packing, seed, spec.core.eps
        self._padding = padding = Padding(packing, spec.frequencies, spec.sliding_frequencies, spec.embedding.device)
        self._everyone = np.arange(len(packing.token), dtype=np.int32)
        self._kv: dict[tuple[Stage, int], Tensor] = {}
        self._targets = padding.indices(packing.target)
        inverses = widen(spec.norm).new_tensor([1 / temperature for temperature in temperatures])
        self._inverse_temperatures = inverses[padding.indices(packing.sample)]

    def rows(self, positions: Ints | None = None, exited: Tensor | None = None) -> Rows:
        return Rows(self._padding, self._everyone if positions is None else positions, exited)

    def start(self) -> None:
        spec, indices = self._spec, self._padding.indices
        self.states = widen(F.embedding(indices(self._packing.token), spec.embedding)) * spec.embedding_scale
        """Each position's state after the last loop that it has run."""
        if spec.outer is not None:
            self.states = self._injected = self._stage(Stage.PRELUDE, spec.outer.prelude, self.states, self.rows())
            if (spread := spec.outer.first_state_spread) is not None:
                places, width = indices(self._packing.place).int(), spec.shape.hidden_size
                self.states = first_states(self._seed, places, width, spread).to(self.states.dtype)

    def loop(self, rows: Rows) -> None:
        spec, x = self._spec, self.states.index_select(0, rows.index)
        if spec.outer is not None:
            adapter, injected = spec.outer.adapter, self._injected.index_select(0, rows.index)
            x = x + injected if adapter is None else widen(project(torch.cat([x, injected], 1), adapter))
        x = self._stage(Stage.CORE, spec.core, x, rows)
        if spec.outer is None and spec.norms_each_loop:
            x = rms(x, spec.norm, self._eps)
        self.states = self.states.index_copy(0, rows.index, x)

    def finish(self) -> None:
        spec = self._spec
        if spec.outer is not None:
            x = self._stage(Stage.CODA, spec.outer.coda, self.states, self.rows())
            self.states = rms(x, spec.norm, self._eps)

    def read_out(self, states: Tensor, positions: Ints) -> Tensor:
        """After `finish`: what the coda makes of these positions' earlier states, each beside the others' final KV."""
        spec, everyone_exited = self._spec, torch.ones(len(positions), dtype=torch.bool, device=states.device)
        assert spec.outer is not None
        rows, x = self.rows(positions, everyone_exited), rms(states, spec.outer.coda.input_norm, self._eps)
        for attention, blocks in layers_of(spec.outer.coda):
            kv = self._kv[Stage.CODA, attention.layer]
            x, _ = checkpoint(run_layer, spec.shape, self._eps, rows, blocks, x, kv, use_reentrant=False)
        return rms(x, spec.norm, self._eps)

    def logits(self, states: Tensor) -> Tensor:
        return widen(project(self._before_head(states), self._spec.head))

    def logprobs_of(self, states: Tensor, positions: Ints) -> Tensor:
        """Of these positions' targets, given any states for them."""
        pieces = zip(*self._head_pieces(states, positions), strict=True)
        return torch.cat([checkpoint(token_logprobs, self._spec.head, *each, use_reentrant=False) for each in pieces])

    def score(self, positions: Ints, with_entropy: bool = False) -> tuple[Tensor, Tensor | None]:
        """The log-probabilities of these positions' targets from `states`, and maybe their entropies."""
        index = self._padding.indices(positions)
        states = self.states.index_select(0, index)
        entropy = entropies(self.logits(states), self._inverse_temperatures[index]) if with_entropy else None
        return self.logprobs_of(states, positions), entropy

    def gate_logits(self, gate: Gate) -> Tensor:
        """Of every position, from `states`. It runs in float32 even under autocast, since rounding moves exits."""
        with torch.autocast(self.states.device.type, enabled=False):
            return _gate_logits(self.states, gate)

    def _before_head(self, states: Tensor) -> Tensor:
        spec = self._spec
        return (states if spec.norms_each_loop else rms(states, spec.norm, self._eps)) * spec.logit_scale

    def _head_pieces(self, states: Tensor, positions: Ints) -> list[tuple[Tensor, ...]]:
        index, step = self._padding.indices(positions), max(1, HEAD_LOGITS // self._spec.shape.vocab_size)
        columns = self._before_head(states), self._targets[index], self._inverse_temperatures[index]
        return [column.split(step) for column in columns]

    def _stage(self, stage: Stage, stack: Stack, h: Tensor, rows: Rows) -> Tensor:
        return self._run(stage, stack, rms(h, stack.input_norm, self._eps), rows)

    def _run(self, stage: Stage, stack: Stack, h: Tensor, rows: Rows) -> Tensor:
        for attention, blocks in layers_of(stack):
            key = stage, attention.layer
            h, self._kv[key] = run_layer(self._spec.shape, self._eps, rows, blocks, h, self._kv.get(key))
        return h


class ExactPass(Pass):
    def __init__(self, ops: Ops, spec: LoopSpec, packing: Packing, temperatures: list[float], seed: int) -> None:
        super().__init__(spec, packing, temperatures, seed)
        with torch.no_grad():
            self._kernels = KernelRunner(ops, spec, packing, temperatures, seed)

    def score(self, positions: Ints, with_entropy: bool = False) -> tuple[Tensor, Tensor | None]:
        with torch.no_grad():
            values, entropy = self._kernels.score(positions, with_entropy)
        columns = self._head_pieces(self.states.index_select(0, self._padding.indices(positions)), positions)
        pieces = zip(values.split(len(columns[0][0])), *columns, strict=True)
        return torch.cat(
            [recomputed(token_logprobs, [own], self._spec.head, *rest)[0] for own, *rest in pieces]
        ), entropy

    def gate_logits(self, gate: Gate) -> Tensor:
        return recomputed(_gate_logits, [self._kernels.gate_logits.clone()], self.states, gate)[0]

    def _run(self, stage: Stage, stack: Stack, h: Tensor, rows: Rows) -> Tensor:
        layers, spec = layers_of(stack), self._spec
        keeps = torch.is_grad_enabled()
        inputs = {id(own.input.weight): torch.empty_like(h, dtype=spec.norm.dtype) for own, _ in layers[1:] if keeps}
        with torch.no_grad():
            residual = self._kernels.run(stage, not self._kv, rows.positions, inputs)
        # Between layers `h` is a zero that takes no memory. It carries the gradient, in float32.
        zero, layer = h.new_zeros(()).expand_as(h), partial(_layer_from, spec.shape, self._eps, rows)
        for attention, blocks in layers:
            key, kept = (stage, attention.layer), inputs.get(id(attention.input.weight))
            results = residual if blocks is layers[-1][1] else zero, self._kernels.kv(*key)
            h, self._kv[key] = recomputed(layer, results, blocks, h, kept, self._kv.get(key))
        return h


def _layer_from(
    shape: ModelShape, eps: float, rows: Rows, blocks: list[Block], h: Tensor, kept: Tensor | None, kv: Tensor | None
) -> tuple[Tensor, Tensor]:
    return run_layer(shape, eps, rows, blocks, h if kept is None else h + kept, kv)


def _gate_logits(states: Tensor, gate: Gate) -> Tensor:
    return F.linear(states, *gate)[:, 0]
