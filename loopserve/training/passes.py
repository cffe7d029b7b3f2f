"""A family's stages over packed positions, with gradients.

`Pass` is plain autograd. `ExactPass` takes every value from the engine's kernels, keeps only each layer's input, and
runs the same code again, one layer at a time, for the backward pass. On a GPU it does so with fused `LayerOps`.
"""

from functools import partial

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

HEAD_LOGITS = 2**26  # the logits that the backward pass holds at a time


class Pass:
    """Call `start`, then `loop` once for each loop, then `finish`."""

    def __init__(self, spec: LoopSpec, packing: Packing, temperatures: list[float], seed: int) -> None:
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
        for attention, blocks in layers_of(coda.blocks):
            kv = self._kv[Phase.CODA, attention.layer]
            x, _ = checkpoint(run_layer, reference, spec.shape, self._eps, rows, blocks, x, kv, use_reentrant=False)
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

    def logprobs_of(self, states: Tensor, positions: Ints) -> Tensor:
        """The log-probabilities of these positions' targets, from the given states."""
        pieces = zip(*self._head_pieces(states, positions), strict=True)
        return torch.cat([checkpoint(token_logprobs, self._spec.head, *each, use_reentrant=False) for each in pieces])

    def score(self, positions: Ints, with_entropy: bool = False) -> tuple[Tensor, Tensor | None]:
        """The log-probabilities of these positions' targets from `states`, and maybe their entropies."""
        index = self._padding.indices(positions)
        states = self.states.index_select(0, index)
        entropy = entropies(self.logits(states), self._inverse_temperatures[index]) if with_entropy else None
        return self.logprobs_of(states, positions), entropy

    def gate_logits(self, gate: Gate) -> Tensor:
        """Every position's gate logit. It is computed in float32 even under autocast, since rounding moves exits."""
        with torch.autocast(self.states.device.type, enabled=False):
            return _gate_logits(self.states, gate)

    def _before_head(self, states: Tensor) -> Tensor:
        return rms(states, self._spec.head_norm, self._eps) * self._spec.logit_scale

    def _head_pieces(self, states: Tensor, positions: Ints) -> list[tuple[Tensor, ...]]:
        index, step = self._padding.indices(positions), max(1, HEAD_LOGITS // self._spec.shape.vocab_size)
        columns = self._before_head(states), self._targets[index], self._inverse_temperatures[index]
        return [column.split(step) for column in columns]

    def _run(self, phase: Phase, rows: Rows) -> None:
        self._rows = rows
        run_phase(self._spec.stages_in(phase), self)

    def _of_rows(self, states: Tensor) -> Tensor:
        return states.index_select(0, self._rows.index)


class ExactPass(Pass):
    def __init__(self, ops: Ops, spec: LoopSpec, packing: Packing, temperatures: list[float], seed: int) -> None:
        super().__init__(spec, packing, temperatures, seed)
        self._layer_ops = _layer_ops(ops)
        with torch.no_grad():
            self._kernels = KernelRunner(ops, spec, packing, temperatures, seed)

    def score(self, positions: Ints, with_entropy: bool = False) -> tuple[Tensor, Tensor | None]:
        with torch.no_grad():
            values, entropy = self._kernels.score(positions, with_entropy)
        columns = self._head_pieces(self.states.index_select(0, self._padding.indices(positions)), positions)
        pieces = zip(values.split(len(columns[0][0])), *columns, strict=True)
        return torch.cat(
            [recomputed(token_logprobs, [exact], self._spec.head, *rest)[0] for exact, *rest in pieces]
        ), entropy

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
