"""The forward pass on the engine's own operations, which makes its numbers the engine's, bit for bit.

The engine takes one position through its loops before the next starts. Here all positions run a loop before any runs
the next, so one record for each is enough: a loop overwrites it, and what stays is the KV that it exited with.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from loopserve.layers.kv_cache import KVCache
from loopserve.models.loop_spec import LoopSpec
from loopserve.ops import Ops, QkvWeights, limits
from loopserve.ops.state import MAX_INVERSE_TEMPERATURE, Bucket, DeviceState, Masks, Phase
from loopserve.planning.plan import NO_RECORDS, NOTHING, SAMPLE, Ints, Plan, PrefillRows
from loopserve.planning.shapes import Capacity
from loopserve.training.blocks import entropies
from loopserve.training.packing import Packing
from loopserve.training.sampler import Sampler
from loopserve.worker.commands import CommandEncoder
from loopserve.worker.forward import Forward
from loopserve.worker.workspace import Workspace

TICK_ROWS = (16, 256, 2048)  # each size has kernels of its own to compile
LARGE_BATCH = 8192  # from so many positions on, ticks are twice as large, or the host could not launch them in time

_compiled: set[object] = set()


class _Tick(NamedTuple):
    """A tick takes a span of the given positions, and sorts it so that the prompt rows come last."""

    span: slice
    rows: Tensor  # the row of each position in the span
    positions: Tensor  # the position of each row
    host_positions: Ints
    hidden: Tensor  # the rows' states in the workspace

    def collect(self, by_row: Tensor, out: Tensor) -> None:
        """Writes the rows' values to their span of `out`. On a GPU, a gather of rows is faster than a scatter."""
        torch.index_select(by_row[: len(self.rows)].to(out.dtype), 0, self.rows, out=out[self.span])


class _KeepsInputs:
    """Wraps the operations, and copies the input of each attention layer whose QKV weight is in `inputs`."""

    def __init__(self, ops: Ops, inputs: Mapping[int, Tensor], tick: _Tick) -> None:
        self._ops, self._inputs, self._tick = ops, inputs, tick

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def project_qkv(self, state: DeviceState, projection: QkvWeights, layer: int) -> None:
        if (kept := self._inputs.get(id(projection.weight))) is not None:
            self._tick.collect(state.residual, kept)
        self._ops.project_qkv(state, projection, layer)


class KernelRunner:
    """Each sample has a slot, and each tick is made of prefill rows. Nothing here has a gradient."""

    def __init__(self, ops: Ops, spec: LoopSpec, packing: Packing, temperatures: list[float], seed: int) -> None:
        self._ops, self._spec, self._packing, count = ops, spec, packing, len(packing.token)
        self._is_first = True
        self._device = device = spec.embedding.device
        longest = max(map(len, packing.tables)) + 1
        kv_cache = KVCache(spec.shape, spec.embedding.dtype)
        largest = TICK_ROWS[-1] * (2 if count >= LARGE_BATCH else 1)
        capacity = Capacity(
            slots=len(packing.tables),
            positions=max(limits.MIN_SPAN, 1 << (longest - 1).bit_length()),
            loops=2,  # the first, or the prelude, and all the others
            prefill_rows=next((rows for rows in TICK_ROWS if rows >= count), largest),
            records=count * spec.shape.passes.of(1),
            copies_kv=False,
            **kv_cache.layout,
        )
        self._workspace = Workspace(
            lambda size, dtype: torch.empty(size, dtype=dtype, device=device), kv_cache, capacity
        )
        self._workspace.words.zero_()
        self._workspace.initialise(spec.frequencies, spec.sliding_frequencies)
        self._encoder = CommandEncoder(self._workspace)
        pool = torch.empty((capacity.records + 1) * kv_cache.record_bytes, dtype=torch.uint8, device=device)
        unmasked = torch.full((capacity.slots, 1), -1, dtype=torch.int64, device=device)
        state = self._workspace.device_state(pool, Masks(unmasked, unmasked[..., None].int()), True, seed)
        self._state = state = replace(state, bucket=Bucket(capacity.prefill_rows, prompts=True))
        self._fill_slots(temperatures)
        for place, pages in enumerate(state.record_pages[:, : capacity.records + 1]):  # a layer's KV is then one range
            torch.arange(place * len(pages), (place + 1) * len(pages), out=pages)
        self._hidden = state.hidden.new_zeros(count, state.hidden.shape[1])
        self.gate_logits = state.gate.new_zeros(count)
        """Each position's gate logit, after the last loop that it has run."""
        self._compile((ops, spec.shape, kv_cache.dtype, device, capacity.prefill_rows, capacity.positions))

    def kv(self, phase: Phase, layer: int) -> Tensor:
        """A view of every position's KV in one layer. Later loops overwrite it, and autograd is not told."""
        place, within = divmod(layer, self._state.pool.shape[1])
        first = place * (self._workspace.capacity.records + 1) + self._first_record(phase)
        return self._state.pool[first : first + len(self._hidden), within].data

    def run(self, phase: Phase, positions: Ints, inputs: Mapping[int, Tensor]) -> Tensor:
        """Run a phase once, and return the residual stream.

        `inputs` maps the id of a layer's QKV weight to a tensor that receives that layer's input.
        """
        state, width = self._state, self._spec.shape.hidden_size
        residual = state.residual.new_empty(len(positions), width)
        for tick in self._ticks(positions, self._is_first, is_late=phase == Phase.CODA):
            self._run_tick(cast(Ops, _KeepsInputs(self._ops, inputs, tick)), phase)
            if phase == Phase.CODA:
                tick.hidden[:, :width] = state.coda_output[: len(tick.rows)]
            elif phase == Phase.CORE:
                self.gate_logits[tick.positions] = state.gate[: len(tick.rows)]
            self._hidden[tick.positions] = tick.hidden
            tick.collect(state.residual, residual)
        self._is_first = False
        return residual

    def score(self, positions: Ints, with_entropy: bool) -> tuple[Tensor, Tensor | None]:
        """The log-probabilities of these positions' targets, from the states that they have now."""
        state = self._state
        logprobs, entropy = state.gate.new_empty(len(positions)), state.gate.new_empty(len(positions))
        for tick in self._ticks(positions, is_first=False, is_late=True, task=SAMPLE):
            self._sample()
            tick.collect(state.report.logprob, logprobs)
            if with_entropy:
                inverse_temperatures = state.slots.inverse_temperature[state.rows.slot[: len(tick.rows)]]
                tick.collect(entropies(state.logits[: len(tick.rows)], inverse_temperatures), entropy)
        return logprobs, entropy if with_entropy else None

    def score_with(self, sampler: Sampler, positions: Ints) -> tuple[Tensor, ...]:
        """`sampler.score` of the logits that these positions have now."""
        ticks = []
        for tick in self._ticks(positions, is_first=False, is_late=True, task=SAMPLE):
            self._run_head()
            by_row = sampler.score(self._state.logits[: len(tick.rows)], tick.host_positions)
            ticks.append([each[tick.rows] for each in by_row])
        return tuple(map(torch.cat, zip(*ticks, strict=True)))

    def _run_tick(self, ops: Ops, phase: Phase) -> None:
        forward = Forward(ops, self._spec, self._state)
        if phase == Phase.CODA:
            ops.decide_exits(self._state)  # which lists the rows for the coda
        forward.run(phase)
        if phase == Phase.CORE:
            forward.end_loop()

    def _run_head(self) -> None:
        """On the present states. A coda, if the model has one, has already run."""
        self._ops.decide_exits(self._state)
        Forward(self._ops, self._spec, self._state).run_head(self._state)

    def _sample(self) -> None:
        self._run_head()
        self._ops.sample(self._state)

    def _ticks(self, positions: Ints, is_first: bool, is_late: bool, task: int = NOTHING) -> Iterator[_Tick]:
        """Prepare each tick's rows, which have exited if `is_late`."""
        packing, workspace, capacity = self._packing, self._workspace, self._workspace.capacity
        for start in range(0, len(positions), capacity.prefill_rows):
            chunk = positions[start : start + capacity.prefill_rows]
            order = np.argsort(packing.is_prompt[chunk], kind="stable")
            ordered, same = chunk[order], partial(np.full, len(chunk), dtype=np.int32)
            rows = PrefillRows(
                slot=packing.sample[ordered],
                position=packing.place[ordered],
                token=packing.token[ordered],
                target=packing.target[ordered],
                loops=same(1 if is_late else 3),
                ticks=same(2 if is_late else 3),
                task=same(task),
                prompt=packing.is_prompt[ordered],
                depth=same(0 if is_first else 1),
                hidden_row=np.arange(len(ordered), dtype=np.int32),
                reports_from=same(0),
                only_kv=same(0),
            )
            commands, turn = workspace.transfers.commands, workspace.transfers.command_turn
            message = np.empty(commands.shape[1], np.int32)
            plan = Plan(admitted=[], decode_slots=NO_RECORDS, new_records=NO_RECORDS, prefill=rows)
            length = self._encoder.encode(plan, message)
            commands[0, :length].copy_(torch.from_numpy(message[:length]), non_blocking=True)
            both = torch.from_numpy(np.stack([order.argsort(), ordered]))
            tick_rows, index = both.to(self._device, non_blocking=True)
            hidden = self._state.hidden[capacity.decode_positions + 1 :][: len(ordered)]
            torch.index_select(self._hidden, 0, index, out=hidden)
            self._ops.apply_commands(commands, turn, workspace.words)
            self._ops.prepare_rows(self._state)
            yield _Tick(slice(start, start + len(chunk)), tick_rows, index, ordered, hidden)

    def _first_record(self, phase: Phase) -> int:
        return 1 + len(self._packing.token) * (phase == Phase.CORE and self._spec.has_coda)

    def _fill_slots(self, temperatures: list[float]) -> None:
        """Each slot samples without filters, and is forced to take its sample's tokens."""
        state, packing, slots = self._state, self._packing, self._state.slots
        tables, history = np.zeros((2, *state.history.shape), np.int32)
        for slot, table in enumerate(packing.tables):
            tables[slot, : len(table)] = table
        history[packing.sample, packing.place + 1] = packing.target
        records = [tables + self._first_record(phase) for phase in (Phase.PRELUDE, Phase.CORE)]
        state.page_table.copy_(torch.from_numpy(np.stack(records, 1)))
        state.history.copy_(torch.from_numpy(history))
        inverses = [min(1 / temperature, MAX_INVERSE_TEMPERATURE) for temperature in temperatures]
        slots.inverse_temperature.copy_(torch.tensor(inverses, dtype=torch.float32, device="cpu"))
        slots.forced_end.fill_(history.shape[1])
        slots.top_p.fill_(1)
        slots.min_p_cutoff.fill_(-math.inf)
        slots.logprobs.fill_(-1)

    def _compile(self, key: object) -> None:
        """Compiling all kernels side by side is several times as fast as each at its first launch."""
        with nullcontext(False) if key in _compiled else self._ops.compiling() as only_compiles:
            if only_compiles:
                for phase in Phase:
                    self._run_tick(self._ops, phase)
                self._sample()
        _compiled.add(key)
