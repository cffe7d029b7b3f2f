"""Turns a plan into a message: words of the workspace, and the values to put there."""

import math

import numpy as np
from torch import Tensor

from loopserve.ops.state import FLOAT_FIELDS, FRESH_POSITION, PROMPT_TILE, STOP_WIDTH, Batch, Slots, Waves
from loopserve.params import MAX_LOGIT_BIAS
from loopserve.scheduling.plan import Plan
from loopserve.scheduling.script import ScriptRows
from loopserve.scheduling.sequence import Ints
from loopserve.scheduling.tenancy import Tenancy
from loopserve.tasks import NOTHING

MAX_COLDNESS = 1e20  # keeps logits times 1 / temperature finite

_FIELDS = Slots._fields + Waves._fields
_FIELD_TYPES = np.dtype([(name, "f4" if name in FLOAT_FIELDS else "i4") for name in _FIELDS])


def _slot_values(tenancy: Tenancy, vocab: int) -> dict[str, float]:
    sequence = tenancy.sequence
    job, params = sequence.job, sequence.job.params
    key_low, key_high = np.array([sequence.noise_key], np.uint64).view(np.int32)
    return {
        "running": sequence.generated > 0,  # a fresh slot starts when its last prompt row draws a token
        "token": tenancy.tokens[-1],
        "position": len(tenancy.tokens) - 1,
        **FRESH_POSITION,
        "last_position": len(job.prompt) + job.max_tokens - 1,
        "stop_count": len(job.stop_tokens),
        "threshold": job.threshold,
        "min_loops": params.min_loops + job.prelude,
        "max_loops": job.max_loops,
        "delay": min(params.exit_delay, job.max_loops),
        "trace_end": len(job.prompt) + len(job.trace),
        "coldness": min(1 / params.temperature, MAX_COLDNESS) if params.temperature else 0,
        "floor": math.log(params.min_p) * params.temperature if params.min_p else -math.inf,
        "top_k": params.top_k if 0 < params.top_k < vocab else 0,
        "top_p": max(params.top_p, 1e-30),
        "adjusts": bool(params.logit_bias or params.presence_penalty or params.frequency_penalty)
        or params.repetition_penalty != 1,
        "prompt_length": len(job.prompt),
        "repetition": params.repetition_penalty,
        "frequency": params.frequency_penalty,
        "presence": params.presence_penalty,
        "bias_count": len(params.logit_bias or ()),
        "key_low": key_low,
        "key_high": key_high,
        "logprobs": -1 if params.logprobs is None else params.logprobs,
        "prompt_logprobs": -1 if params.prompt_logprobs is None else params.prompt_logprobs,
    }


def _prompt_tiles(script: ScriptRows, first: int) -> tuple[Ints, Ints]:
    """Cut the prompt rows, which start at `first`, into runs of one slot at one depth, of at most a tile each."""
    slot, depth = script.slot[first:], script.depth[first:]
    index = np.arange(len(slot), dtype=np.int32)
    opens = np.ones(len(slot), np.bool_)
    opens[1:] = (slot[1:] != slot[:-1]) | (depth[1:] != depth[:-1])
    starts = index[(index - np.maximum.accumulate(index * opens)) % PROMPT_TILE == 0]
    return first + starts, np.diff(starts, append=len(slot))


class Encoder:
    def __init__(self, batch: Batch, words: Tensor) -> None:
        def address(view: Tensor) -> int:
            return int(view.storage_offset() - words.storage_offset())

        self._rows = {name: address(view) for name, view in batch.rows._asdict().items()}
        counts = batch.counts.live, batch.counts.stepped, batch.counts.listed, batch.counts.tiles, batch.counts.fronts
        self._counts, self._grants = np.array(list(map(address, counts)), np.int32), address(batch.grants)
        self._stops, self._trace, self._table = address(batch.stops), address(batch.trace), address(batch.table)
        self._history, self._biases = address(batch.history), (address(batch.bias_tokens), address(batch.bias_values))
        self._slot_fields = np.array([address(view) for view in batch.slots], np.int32)
        self._wave_fields, self._wave = np.array([address(view) for view in batch.waves], np.int32), batch.wave
        self._slots, self._loops, self._positions = batch.table.shape
        self._vocab = batch.logits.shape[1]
        self._addresses: list[Ints] = []
        self._values: list[Ints] = []

    def encode(self, plan: Plan | None, message: Ints) -> int:
        """Write `n, n addresses, n values` and return its length. Without a plan, the tick has no rows."""
        self._addresses, self._values = [], []
        if plan is None:
            self._scatter(self._counts, np.zeros_like(self._counts))
        else:
            for tenancy in plan.admitted:
                self._admit(tenancy)
            self._put(self._rows["slot"], plan.live)
            self._put(self._grants, plan.grants.ravel())
            live = len(plan.live)
            rebuilt, tiles = self._script(plan.script, live) if len(plan.script.slot) else (0, 0)
            self._scatter(self._counts, np.array([live, live + rebuilt, plan.rows, tiles, plan.fronts], np.int32))
        message[0] = count = sum(map(len, self._values))
        np.concatenate(self._addresses + self._values, out=message[1 : 1 + 2 * count], casting="same_kind")
        return 1 + 2 * count

    def _put(self, start: int, values: Ints) -> None:
        self._scatter(np.arange(start, start + len(values), dtype=np.int32), values)

    def _scatter(self, addresses: Ints, values: Ints) -> None:
        self._addresses.append(addresses)
        self._values.append(values)

    def _admit(self, tenancy: Tenancy) -> None:
        slot, job, values = tenancy.slot, tenancy.sequence.job, _slot_values(tenancy, self._vocab)
        fields = np.array([tuple(values[name] for name in _FIELDS)], _FIELD_TYPES)
        home = slot * self._wave + int(values["position"]) % self._wave
        self._scatter(np.concatenate([self._slot_fields + slot, self._wave_fields + home]), fields.view(np.int32))
        self._put(self._stops + slot * STOP_WIDTH, np.array(list(job.stop_tokens), np.int32))
        self._put(self._trace + slot * self._positions + len(job.prompt), job.trace)
        if values["adjusts"]:
            bias = job.params.logit_bias or {}
            self._put(self._history + slot * self._positions, tenancy.tokens)
            self._put(self._biases[0] + slot * MAX_LOGIT_BIAS, np.array(list(bias), np.int32))
            self._put(self._biases[1] + slot * MAX_LOGIT_BIAS, np.array(list(bias.values()), np.float32).view(np.int32))
        for depth, records in enumerate(tenancy.table.T):
            self._put(self._table + (slot * self._loops + depth) * self._positions, records)

    def _script(self, script: ScriptRows, live: int) -> tuple[int, int]:
        """Returns the number of rebuilt rows and of prompt tiles."""
        ends = script.depth + 1 == script.ticks
        fields = {
            "slot": script.slot,
            "position": script.position,
            "depth": script.depth,
            "token": script.token,
            "home": self._slots * self._wave + 1 + script.home,  # after the waves' rows and the scratch row
            "parked": (script.depth >= script.loops).astype(np.int32),
            "last": (script.depth + 1 == script.loops).astype(np.int32),
            "ends": ends.astype(np.int32),
            "task": np.where(ends, script.task, NOTHING),
            "target": script.target,
        }
        for name, values in fields.items():
            self._put(self._rows[name] + live, values)
        rebuilt = len(ends) - int(np.count_nonzero(script.prompt))
        starts, sizes = _prompt_tiles(script, rebuilt)
        self._put(self._rows["tile_start"], live + starts)
        self._put(self._rows["tile_rows"], sizes)
        return rebuilt, len(starts)
