"""Turns a plan into commands for the device. A command is the address of a word in the workspace, and its new value."""

import struct

import numpy as np
import torch

from loopserve.planning.plan import PROMPT_TILE, Drafting, Ints, NewSequence, Plan, PrefillRows, places_in_runs
from loopserve.worker.workspace import DECLARED, Workspace

_COUNTS = "decoding", "prompt_start", "scheduled", "tiles", "unread", "decode_seqs", "drops_drafts"


class CommandEncoder:
    def __init__(self, workspace: Workspace) -> None:
        self._capacity = workspace.capacity
        self._start = {name: workspace.address(name) for name, buffer in DECLARED.items() if buffer.host_writes}
        self._counts = np.array([self._start[f"counts.{name}"] for name in _COUNTS], np.int32)
        self._drafting = np.array([self._start[f"slots.{name}"] for name in Drafting._fields], np.int32)
        self._pages_stride = workspace.buffers["record_pages"].stride(0)
        initial = [(name, buffer, buffer.initial) for name, buffer in DECLARED.items() if buffer.initial is not None]
        scalars = [(name, buffer, value) for name, buffer, value in initial if buffer.ndim == 1]
        self._scalar_values = [value for _, _, value in scalars]
        self._scalar_starts = np.array([self._start[name] for name, _, _ in scalars], np.int32)
        self._is_by_slot = np.array([buffer.dims == "slots" for _, buffer, _ in scalars])
        # Unlike numpy, struct refuses a float for a field that is declared as an integer.
        self._scalars = struct.Struct(
            "".join("f" if buffer.dtype == torch.float32 else "i" for _, buffer, _ in scalars)
        )
        self._arrays = [
            (self._start[name], workspace.buffers[name].stride(), buffer, value)
            for name, buffer, value in initial
            if buffer.ndim > 1
        ]
        self._addresses: list[Ints] = []
        self._values: list[Ints] = []

    def encode(self, plan: Plan | None, message: Ints) -> int:
        """Write `n, n addresses, n values` and return its length. Without a plan, the tick has no rows."""
        self._addresses, self._values = [], []
        if plan is None:
            self._scatter(self._counts, np.zeros_like(self._counts))
        else:
            for new in plan.admitted:
                self._admit(new)
            self._put(self._start["rows.decode_slot"], plan.decode_slots)
            if len(plan.drafting):
                self._scatter((plan.drafting[:, :1] + self._drafting).ravel(), plan.drafting[:, 1:].ravel())
            self._put(self._start["new_records"], plan.new_records.ravel())
            for place, pages in enumerate(plan.new_pages.pages.T):
                self._scatter(self._start["record_pages"] + place * self._pages_stride + plan.new_pages.records, pages)
            decoding = plan.decode_rows
            rebuilt, tiles, unread = self._prefill(plan.prefill, decoding) if len(plan.prefill.slot) else (0, 0, 0)
            counts = decoding, decoding + rebuilt, plan.rows, tiles, unread, len(plan.decode_slots), plan.drops_drafts
            self._scatter(self._counts, np.array(counts, np.int32))
        message[0] = count = sum(map(len, self._values))
        np.concatenate(self._addresses + self._values, out=message[1 : 1 + 2 * count], casting="same_kind")
        return 1 + 2 * count

    def _put(self, start: int, values: Ints) -> None:
        self._scatter(np.arange(start, start + len(values), dtype=np.int32), values)

    def _scatter(self, addresses: Ints, values: Ints) -> None:
        self._addresses.append(addresses)
        self._values.append(values)

    def _admit(self, new: NewSequence) -> None:
        """Write the slot's part of every buffer that declares an initial value."""
        hidden_row = new.slot * self._capacity.draft_width + (len(new.tokens) - 1) % self._capacity.draft_width
        words = np.frombuffer(self._scalars.pack(*(value(new) for value in self._scalar_values)), np.int32)
        self._scatter(self._scalar_starts + np.where(self._is_by_slot, new.slot, hidden_row), words)
        for start, strides, buffer, value in self._arrays:
            if len(values := value(new)):
                start += new.slot * strides[0] + (buffer.offset(new) if buffer.offset else 0)
                kind = np.float32 if buffer.dtype == torch.float32 else np.int32
                for index, line in enumerate(np.atleast_2d(values).astype(kind, casting="same_kind", order="C")):
                    self._put(start + index * strides[1], line.view(np.int32))

    def _prefill(self, prefill: PrefillRows, first_row: int) -> tuple[int, int, int]:
        """Returns the number of rebuilt rows, of prompt tiles and of unread rows."""
        reads = prefill.reads
        ends = (prefill.depth + 1 == prefill.ticks) | reads
        fields = {
            "slot": prefill.slot,
            "position": prefill.position,
            "depth": prefill.depth.clip(0),
            "token": prefill.token,
            "hidden_row": self._capacity.decode_positions + 1 + prefill.hidden_row,  # after the scratch row
            "exited": ((prefill.depth < 0) | (prefill.depth >= prefill.loops)).astype(np.int32),
            "last": (prefill.depth + 1 == prefill.loops).astype(np.int32),
            "ends": ends.astype(np.int32),
            "reads": reads.astype(np.int32),
            "task": prefill.tasks,
            "target": prefill.target,
        }
        for name, values in fields.items():
            self._put(self._start[f"rows.{name}"] + first_row, values)
        rebuilt = len(ends) - int(np.count_nonzero(prefill.prompt))
        starts, sizes = _prompt_tiles(prefill, rebuilt)
        self._put(self._start["rows.tile_start"], first_row + starts)
        self._put(self._start["rows.tile_rows"], sizes)
        return rebuilt, len(starts), int(np.count_nonzero(prefill.unread))


def _prompt_tiles(prefill: PrefillRows, first: int) -> tuple[Ints, Ints]:
    """Cut the prompt rows, which start at `first`, into runs of one slot at one depth, of at most a tile each.

    A run's positions are consecutive. So it ends where the generated positions of an earlier turn come between. The
    runs with the fewest positions to attend to come first, so that attention can spread its work evenly.
    """
    slot, depth, position = prefill.slot[first:], prefill.depth[first:], prefill.position[first:]
    opens = np.ones(len(slot), np.bool_)
    opens[1:] = (slot[1:] != slot[:-1]) | (depth[1:] != depth[:-1]) | (position[1:] != position[:-1] + 1)
    starts = np.flatnonzero(places_in_runs(opens) % PROMPT_TILE == 0).astype(np.int32)
    order = np.argsort(position[starts], kind="stable")
    return first + starts[order], np.diff(starts, append=len(slot))[order]
