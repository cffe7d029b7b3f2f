"""A family's stages over packed positions, with gradients.

`Pass` is plain autograd. `ExactPass` takes every value from the engine's kernels, keeps only each layer's input, and
runs the same code again, one layer at a time, for the backward pass. On a GPU it does so with fused `LayerOps`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from loopserve.layers.block import Block
from loopserve.layers.linear import Linear
from loopserve.models.loop_spec import Gate, LoopSpec
from loopserve.models.stages import Stage, run_phase
from loopserve.ops import Ops
from loopserve.ops import reference as engine_reference
from loopserve.ops.reference.layers import rms
from loopserve.ops.reference.stages import first_states
from loopserve.ops.state import Phase
from loopserve.planning.plan import Ints
from loopserve.planning.shapes import ModelShape
from loopserve.training.attention import Padding, Rows
from loopserve.training.blocks import entropies, layers_of, project, run_layer, token_logprobs, widen
from loopserve.training.kernels import KernelRunner
from loopserve.training.ops import LayerOps, reference
from loopserve.training.packing import Packing
from loopserve.training.recompute import recomputed
from loopserve.training.sampler import Sampler

HEAD_LOGITS = 2**26  # the logits that the backward pass holds at a time


class Pass:
    """Call `start`, then `loop` once for each loop, then `finish`."""

    _layer_ops: LayerOps = reference

    def __init__(
        self, spec: LoopSpec, packing: Packing, temperatures: list[float], seed: int, sampler: Sampler | None = None
    ) -> None:
        """With a `sampler`, tokens are scored by that, and not by the temperatures alone."""
        self._sampler = sampler
        self._spec, self._packing, self._seed, self._eps = spec, packing, seed, spec.eps
        self._padding = padding = Padding(packing, spec.frequencies, spec.sliding_frequencies, spec.embedding.device)
        self._everyone = np.arange(len(packing.token), dtype=np.int32)
        self._kv: dict[tuple[Phase, int], Tensor] = {}
        self._targets = padding.indices(packing.target)
        inverses = widen(spec.embedding[:0]).new_tensor([1 / temperature for temperature in temperatures])
        self._inverse_temperatures = inverses[padding.indices(packing.sample)]

    def rows(self, positions: Ints | None = None, exited: Tensor | None = None) -> Rows:
        return Rows(self._padding, self._everyone if positions is None else positions, exited)

    def start(self) -> None:
        spec = self._spec
        embedded = F.embedding(self._padding.indices(self._packing.token), spec.embedding)
        self.states = self._second_states = widen(embedded) * spec.embedding_scale
        """Each position's state after the last loop that it has run."""
        self._run(Phase.PRELUDE, self.rows())

    def loop(self, rows: Rows) -> None:
        self._run(Phase.CORE, rows)

    def finish(self) -> None:
        self._run(Phase.CODA, self.rows())

    def read_out(self, states: Tensor, positions: Ints) -> Tensor:
        """Runs the coda on these positions' earlier states, against the others' final KV. Call `finish` first."""
        spec, everyone_exited = self._spec, torch.ones(len(positions), dtype=torch.bool, device=states.device)
        (coda,) = spec.stages_in(Phase.CODA)
        rows, x = self.rows(positions, everyone_exited), rms(states, coda.input_norm, self._eps)
        layer = partial(run_layer, self._layer_ops, spec.shape, self._eps, rows)
        for attention, blocks in layers_of(coda.blocks):
            kv = self._kv[Phase.CODA, attention.layer]
            x, _ = checkpoint(layer, blocks, x, kv, use_reentrant=False)
        return rms(x, coda.norm, self._eps)

    # The `Backend` of `run_phase`, for `self._rows`.

    def read_state(self, stage: Stage) -> Tensor:
        return rms(self._of_rows(self.states), stage.input_norm, self._eps)

    def add_states(self, stage: Stage) -> Tensor:
        return rms(self._of_rows(self.states) + self._of_rows(self._second_states), stage.input_norm, self._eps)

    def adapt_states(self, stage: Stage, adapter: Linear) -> Tensor:
        both = torch.cat([self._of_rows(self.states), self._of_rows(self._second_states)], 1)
        return rms(widen(project(both, adapter)), stage.input_norm, self._eps)

    def run_blocks(self, stage: Stage, stream: Tensor) -> Tensor:
        for attention, blocks in layers_of(stage.blocks):
            key = stage.phase, attention.layer
            stream, self._kv[key] = run_layer(
                reference, self._spec.shape, self._eps, self._rows, blocks, stream, self._kv.get(key)
            )
        return stream

    def write_state(self, stage: Stage, stream: Tensor, step: float) -> None:
        new = rms(stream, stage.norm, self._eps)
        if step != 1:
            new = torch.lerp(self._of_rows(self.states), new, step)
        self.states = self.states.index_copy(0, self._rows.index, new)

    def write_second_state(self, stage: Stage, stream: Tensor) -> None:
        self._second_states = self._second_states.index_copy(0, self._rows.index, rms(stream, stage.norm, self._eps))

    def start_states(self, stage: Stage, stream: Tensor, spread: float | None, second: Tensor | None) -> None:
        """Only a prelude calls this, and all positions run a prelude together."""
        self.states = output = rms(stream, stage.norm, self._eps)
        self._second_states = output if second is None else widen(second).expand_as(output)
        if spread is not None:
            places = self._padding.indices(self._packing.place).int()
            self.states = first_states(self._seed, places, output.shape[1], spread).to(output.dtype)

    def logits(self, states: Tensor) -> Tensor:
        return widen(project(self._before_head(states), self._spec.head))

    def score_states(self, states: Tensor, positions: Ints, with_entropy: bool = False) -> tuple[Tensor, Tensor | None]:
        """The log-probabilities of these positions' targets from the given states, and maybe their entropies."""
        entropy = kept = None
        with torch.no_grad():
            if self._sampler is not None:
                pieces = zip(self._pieces(states), self._pieces(positions), strict=True)
                found = [self._sampler.score(self.logits(piece).float(), where) for piece, where in pieces]
                _, entropy, kept = map(torch.cat, zip(*found, strict=True))
            elif with_entropy:
                entropy = entropies(self.logits(states), self._inverse_temperatures[self._padding.indices(positions)])
        calls = self._head_calls(states, positions, kept)
        logprobs = torch.cat([checkpoint(*call, use_reentrant=False) for call in calls])
        return logprobs, entropy if with_entropy else None

    def score(self, positions: Ints, with_entropy: bool = False) -> tuple[Tensor, Tensor | None]:
        """`score_states` for the states that these positions have now."""
        return self.score_states(self.states.index_select(0, self._padding.indices(positions)), positions, with_entropy)

    def gate_logits(self, gate: Gate) -> Tensor:
        """Every position's gate logit. It is computed in float32 even under autocast, since rounding moves exits."""
        with torch.autocast(self.states.device.type, enabled=False):
            return _gate_logits(self.states, gate)

    def _before_head(self, states: Tensor) -> Tensor:
        return rms(states, self._spec.head_norm, self._eps) * self._spec.logit_scale

    def _head_calls(self, states: Tensor, positions: Ints, kept: Tensor | None) -> list[tuple[Any, ...]]:
        """For each piece of the positions, the function that gives its log-probabilities, and the arguments."""
        function: Callable[..., Tensor]
        columns: list[Any]
        if self._sampler is None:
            index = self._padding.indices(positions)
            function, columns = token_logprobs, [self._targets[index], self._inverse_temperatures[index]]
        else:
            function, columns = self._sampler.logprobs, [kept, positions]
        pieces = zip(*map(self._pieces, [self._before_head(states), *columns]), strict=True)
        return [(function, self._spec.head, *piece) for piece in pieces]

    def _pieces(self, rows: Any) -> Any:
        """Cuts a tensor or an array into pieces whose logits fit `HEAD_LOGITS`."""
        step = max(1, HEAD_LOGITS // self._spec.shape.vocab_size)
        return rows.split(step) if isinstance(rows, Tensor) else np.split(rows, range(step, len(rows), step))

    def _run(self, phase: Phase, rows: Rows) -> None:
        self._rows = rows
        run_phase(self._spec.stages_in(phase), self)

    def _of_rows(self, states: Tensor) -> Tensor:
        return states.index_select(0, self._rows.index)


class ExactPass(Pass):
    def __init__(
        self, ops: Ops, spec: LoopSpec, packing: Packing, temperatures: list[float], seed: int, sampler: Sampler | None
    ) -> None:
        super().__init__(spec, packing, temperatures, seed, sampler)
        self._layer_ops = _layer_ops(ops)
        with torch.no_grad():
            self._kernels = KernelRunner(ops, spec, packing, temperatures, seed)

    def score(self, positions: Ints, with_entropy: bool = False) -> tuple[Tensor, Tensor | None]:
        with torch.no_grad():
            if self._sampler is None:
                (values, entropy), kept = self._kernels.score(positions, with_entropy), None
            else:
                values, entropy, kept = self._kernels.score_with(self._sampler, positions)
        calls = self._head_calls(self.states.index_select(0, self._padding.indices(positions)), positions, kept)
        pieces = zip(self._pieces(values), calls, strict=True)
        logprobs = torch.cat([recomputed(function, [exact], *rest)[0] for exact, (function, *rest) in pieces])
        return logprobs, entropy if with_entropy else None

    def gate_logits(self, gate: Gate) -> Tensor:
        return recomputed(_gate_logits, [self._kernels.gate_logits.clone()], self.states, gate)[0]

    def run_blocks(self, stage: Stage, stream: Tensor) -> Tensor:
        layers, spec, rows = layers_of(stage.blocks), self._spec, self._rows
        later = layers[1:] if torch.is_grad_enabled() else []
        inputs = {id(layer.input.weight): torch.empty_like(stream, dtype=spec.embedding.dtype) for layer, _ in later}
        with torch.no_grad():
            residual = self._kernels.run(stage.phase, rows.positions, inputs)
        # Between layers the stream is a zero that takes no memory. It carries the gradient, in float32.
        zero = stream.new_zeros(()).expand_as(stream)
        layer = partial(_layer_from, self._layer_ops, spec.shape, self._eps, rows)
        for attention, blocks in layers:
            key, kept = (stage.phase, attention.layer), inputs.get(id(attention.input.weight))
            results = residual if blocks is layers[-1][1] else zero, self._kernels.kv(*key)
            stream, self._kv[key] = recomputed(layer, results, blocks, stream, kept, self._kv.get(key))
        return stream


def _layer_ops(ops: Ops) -> LayerOps:
    """The backward pass uses Triton wherever the forward pass does."""
    if ops is engine_reference:
        return reference
    from loopserve.training.ops import triton  # which only Linux has

    return triton


def _layer_from(
    ops: LayerOps,
    shape: ModelShape,
    eps: float,
    rows: Rows,
    blocks: list[Block],
    h: Tensor,
    kept: Tensor | None,
    kv: Tensor | None,
) -> tuple[Tensor, Tensor]:
    return run_layer(ops, shape, eps, rows, blocks, h if kept is None else h + kept, kv)


def _gate_logits(states: Tensor, gate: Gate) -> Tensor:
    return F.linear(states, *gate)[:, 0]
