"""Turns a plan into a message: words of the workspace, and the values to put there."""

import math

import numpy as np
from torch import Tensor

from loopserve.ops.limits import PROMPT_TILE, STOP_WIDTH
from loopserve.ops.state import FLOAT_FIELDS, FRESH_POSITION, DeviceState, Slots, Windows
from loopserve.params import MAX_LOGIT_BIAS
from loopserve.scheduler.plan import Plan
from loopserve.scheduler.prefill import PrefillRows
from loopserve.scheduler.running import RunningSequence
from loopserve.scheduler.sequence import Ints
from loopserve.tasks import NOTHING

MAX_INVERSE_TEMPERATURE = 1e20  # keeps logits times 1 / temperature finite

_FIELDS = Slots._fields + Windows._fields
_FIELD_TYPES = np.dtype([(name, "f4" if name in FLOAT_FIELDS else "i4") for name in _FIELDS])


def _slot_values(running: RunningSequence, vocab: int) -> dict[str, float]:
    sequence = running.sequence
    group, params = sequence.group, sequence.group.params
    key_low, key_high = np.array([sequence.noise_key], np.uint64).view(np.int32)
    return {
        "running": sequence.generated > 0,  # a fresh slot starts when its last prompt row draws a token
        "token": running.tokens[-1],
        "position": len(running.tokens) - 1,
        **FRESH_POSITION,
        "last_position": len(group.prompt) + group.max_tokens - 1,
        "stop_count": len(group.stop_tokens),
        "threshold": group.threshold,
        "min_loops": params.min_loops + group.prelude,
        "max_loops": group.max_loops,
        "delay": min(params.exit_delay, group.max_loops),
        "trace_end": len(group.prompt) + len(group.trace),
        "inverse_temperature": min(1 / params.temperature, MAX_INVERSE_TEMPERATURE) if params.temperature else 0,
        "min_p_cutoff": math.log(params.min_p) * params.temperature if params.min_p else -math.inf,
        "top_k": params.top_k if 0 < params.top_k < vocab else 0,
        "top_p": max(params.top_p, 1e-30),
        "has_penalties": bool(params.logit_bias or params.presence_penalty or params.frequency_penalty)
        or params.repetition_penalty != 1,
        "prompt_length": len(group.prompt),
        "repetition": params.repetition_penalty,
        "frequency": params.frequency_penalty,
        "presence": params.presence_penalty,
        "bias_count": len(params.logit_bias or ()),
        "key_low": key_low,
        "key_high": key_high,
        "logprobs": -1 if params.logprobs is None else params.logprobs,
        "prompt_logprobs": -1 if params.prompt_logprobs is None else params.prompt_logprobs,
    }


def _prompt_tiles(prefill: PrefillRows, first: int) -> tuple[Ints, Ints]:
    """Cut the prompt rows, which start at `first`, into runs of one slot at one depth, of at most a tile each."""
    slot, depth = prefill.slot[first:], prefill.depth[first:]
    index = np.arange(len(slot), dtype=np.int32)
    opens = np.ones(len(slot), np.bool_)
    opens[1:] = (slot[1:] != slot[:-1]) | (depth[1:] != depth[:-1])
    starts = index[(index - np.maximum.accumulate(index * opens)) % PROMPT_TILE == 0]
    return first + starts, np.diff(starts, append=len(slot))


class CommandEncoder:
    def __init__(self, state: DeviceState, words: Tensor) -> None:
        def address(view: Tensor) -> int:
            return int(view.storage_offset() - words.storage_offset())

        self._rows = {name: address(view) for name, view in state.rows._asdict().items()}
        counts = (
            state.counts.decoding,
            state.counts.prompt_start,
            state.counts.scheduled,
            state.counts.tiles,
            state.counts.decode_seqs,
        )
        self._counts, self._grants = np.array(list(map(address, counts)), np.int32), address(state.new_records)
        self._stops, self._trace, self._page_table = (
            address(state.stops),
            address(state.trace),
            address(state.page_table),
        )
        self._history, self._biases = address(state.history), (address(state.bias_tokens), address(state.bias_values))
        self._slot_fields = np.array([address(view) for view in state.slots], np.int32)
        self._window_fields, self._window = np.array([address(view) for view in state.windows], np.int32), state.window
        self._slots, self._loops, self._positions = state.page_table.shape
        self._vocab = state.logits.shape[1]
        self._addresses: list[Ints] = []
        self._values: list[Ints] = []

    def encode(self, plan: Plan | None, message: Ints) -> int:
        """Write `n, n addresses, n values` and return its length. Without a plan, the tick has no rows."""
        self._addresses, self._values = [], []
        if plan is None:
            self._scatter(self._counts, np.zeros_like(self._counts))
        else:
            for running in plan.admitted:
                self._admit(running)
            self._put(self._rows["slot"], plan.decode_slots)
            self._put(self._grants, plan.new_records.ravel())
            decoding = len(plan.decode_slots)
            rebuilt, tiles = self._prefill(plan.prefill, decoding) if len(plan.prefill.slot) else (0, 0)
            self._scatter(
                self._counts, np.array([decoding, decoding + rebuilt, plan.rows, tiles, plan.decode_seqs], np.int32)
            )
        message[0] = count = sum(map(len, self._values))
        np.concatenate(self._addresses + self._values, out=message[1 : 1 + 2 * count], casting="same_kind")
        return 1 + 2 * count

    def _put(self, start: int, values: Ints) -> None:
        self._scatter(np.arange(start, start + len(values), dtype=np.int32), values)

    def _scatter(self, addresses: Ints, values: Ints) -> None:
        self._addresses.append(addresses)
        self._values.append(values)

    def _admit(self, running: RunningSequence) -> None:
        slot, group, values = running.slot, running.sequence.group, _slot_values(running, self._vocab)
        fields = np.array([tuple(values[name] for name in _FIELDS)], _FIELD_TYPES)
        hidden_row = slot * self._window + int(values["position"]) % self._window
        self._scatter(
            np.concatenate([self._slot_fields + slot, self._window_fields + hidden_row]), fields.view(np.int32)
        )
        self._put(self._stops + slot * STOP_WIDTH, np.array(list(group.stop_tokens), np.int32))
        self._put(self._trace + slot * self._positions + len(group.prompt), group.trace)
        if values["has_penalties"]:
            bias = group.params.logit_bias or {}
            self._put(self._history + slot * self._positions, running.tokens)
            self._put(self._biases[0] + slot * MAX_LOGIT_BIAS, np.array(list(bias), np.int32))
            self._put(self._biases[1] + slot * MAX_LOGIT_BIAS, np.array(list(bias.values()), np.float32).view(np.int32))
        for depth, records in enumerate(running.page_table.T):
            self._put(self._page_table + (slot * self._loops + depth) * self._positions, records)

    def _prefill(self, prefill: PrefillRows, decoding: int) -> tuple[int, int]:
        """Returns the number of rebuilt rows and of prompt tiles."""
        ends = prefill.depth + 1 == prefill.ticks
        fields = {
            "slot": prefill.slot,
            "position": prefill.position,
            "depth": prefill.depth,
            "token": prefill.token,
            "hidden_row": self._slots * self._window
            + 1
            + prefill.hidden_row,  # after the waves' rows and the scratch row
            "exited": (prefill.depth >= prefill.loops).astype(np.int32),
            "last": (prefill.depth + 1 == prefill.loops).astype(np.int32),
            "ends": ends.astype(np.int32),
            "task": np.where(ends, prefill.task, NOTHING),
            "target": prefill.target,
        }
        for name, values in fields.items():
            self._put(self._rows[name] + decoding, values)
        rebuilt = len(ends) - int(np.count_nonzero(prefill.prompt))
        starts, sizes = _prompt_tiles(prefill, rebuilt)
        self._put(self._rows["tile_start"], decoding + starts)
        self._put(self._rows["tile_rows"], sizes)
        return rebuilt, len(starts)
