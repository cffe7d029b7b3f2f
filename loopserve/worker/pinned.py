"""Pinned host buffers for commands and reports: one pair for each queued tick, used in turn. And the token masks.

The tick's own kernels read and write them. The baseline `command_route="copy"` copies them before and after the tick
instead, and is confined to this file.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from loopserve.ops.limits import RESULT_WORDS, STAMP_BITS
from loopserve.ops.state import Masks, TickReport
from loopserve.planning.plan import DecodeReport, Ints
from loopserve.worker.platform import Platform
from loopserve.worker.workspace import Workspace, report_header, view_report


class TickResults(NamedTuple):
    """A `TickReport` on the host. It is valid until the next launch."""

    logit_rows: Ints
    loop_words: Ints
    needed_rows: Ints
    optional_rows: Ints
    slot: Ints
    position: Ints
    loops: Ints
    used: Ints
    outcome: Ints
    settled: Ints
    rejects_from: Ints
    body: Ints
    row: Ints
    token: Ints
    rank: Ints
    loops_run: Ints
    logprob: NDArray[Any]
    top_tokens: Ints
    top_logprobs: NDArray[Any]

    def decode_report(self, rows: int) -> DecodeReport:
        return DecodeReport(*(getattr(self, name)[:rows] for name in DecodeReport._fields))

    def loop_entries(self) -> Iterator[Ints]:
        """Copies of the entries with per-loop outputs."""
        at = int(self.logit_rows) * RESULT_WORDS
        end = at + int(self.loop_words)
        while at < end:
            yield (entry := self.body[at : at + self.body[at]].copy())
            at += len(entry)


assert TickResults._fields == TickReport._fields


def stamp(position: int, token: int, number: int) -> int:
    return (number << STAMP_BITS | token) << STAMP_BITS | position % (1 << STAMP_BITS)


class TokenMasks:
    """Ticks read these where they lie. As commands they would wait behind the ticks that are already queued.

    A queued tick of a slot's previous owner may meet the new owner's mask, or half of it. What it draws is discarded.
    """

    def __init__(self, platform: Platform, workspace: Workspace) -> None:
        masks = workspace.capacity.slots, workspace.capacity.masks_per_slot
        words = platform.host_buffer((*masks, workspace.buffers["mask_copies"].shape[1]), torch.int32)
        self.tensors = Masks(platform.host_buffer(masks, torch.int64).fill_(-1), words)
        self._stamps, self._words = self.tensors.stamps.numpy(), words.numpy()
        self._numbers = [0] * workspace.capacity.slots

    def publish(self, slot: int, position: int, masks: Sequence[tuple[int, bytes]]) -> None:
        """From `position` on: the token at each position, and the mask for the token that its row draws.

        The first token must have come back from the device. A mask holds only if the tokens before it are these too.
        """
        self.withdraw(slot)
        self._numbers[slot] = number = self._numbers[slot] % 255 + 1
        _, ring, count = self._words.shape
        for at, (token, mask) in enumerate(masks, position):
            self._words[slot, at % ring] = np.frombuffer(mask, np.int32, count)
            self._stamps[slot, at % ring] = stamp(at, token, number)

    def withdraw(self, slot: int) -> None:
        self._stamps[slot] = -1


class PinnedBuffers:
    def __init__(self, platform: Platform, workspace: Workspace, pairs: int, route: str, lockstep: bool) -> None:
        """With `lockstep`, each tick sends its report before the next reads its commands, so one turn serves both."""
        self._ops, self._words, self._device = platform.ops, workspace.words, workspace.transfers
        self._mapped, self._lockstep, self._header = route == "mapped", lockstep, report_header(workspace.capacity)
        self._commands = platform.host_buffer((pairs, self._device.commands.shape[1]), torch.int32)
        self._reports = platform.host_buffer((pairs, len(self._device.report)), torch.int32)
        self._messages: Ints = self._commands.numpy()
        self._results = [
            TickResults(*(view.numpy() for view in view_report(words, workspace.capacity))) for words in self._reports
        ]
        self.rewind()

    def rewind(self) -> None:
        """The device's turns start from zero whenever the workspace is initialised, and these must agree."""
        self._command_turn = self._report_turn = 0

    @property
    def message(self) -> Ints:
        """Where the next tick's commands go."""
        message: Ints = self._messages[self._command_turn]
        return message

    def before_tick(self, words: int) -> None:
        if not self._mapped:
            self._device.commands[0, :words].copy_(self._commands[self._command_turn, :words], non_blocking=True)
        self._command_turn = (self._command_turn + 1) % len(self._messages)

    def apply_commands(self) -> None:
        """The first operation of a tick."""
        ring = self._commands if self._mapped else self._device.commands
        turn = self._device.report_turn if self._lockstep else self._device.command_turn
        self._ops.apply_commands(ring, turn, self._words)
        if not self._lockstep:
            turn.add_(1).remainder_(len(ring))

    def send_report(self) -> None:
        """The last operation of a tick."""
        if self._mapped:
            self._ops.send_report(self._device.report, self._header, self._reports, self._device.report_turn)

    def after_tick(self, most_logit_rows: int, reports_loops: bool) -> TickResults:
        """Returns where the tick's report will be."""
        if not self._mapped:
            words = None if reports_loops else self._header + most_logit_rows * RESULT_WORDS
            self._reports[self._report_turn, :words].copy_(self._device.report[:words], non_blocking=True)
        results = self._results[self._report_turn]
        self._report_turn = (self._report_turn + 1) % len(self._results)
        return results
