"""Pinned host buffers for commands and reports: one pair per queued tick, used in turn."""

from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray

from loopserve.config import Capacity
from loopserve.ops.limits import RESULT_WORDS
from loopserve.ops.state import Report
from loopserve.scheduler.sequence import Ints
from loopserve.worker.platform import Platform
from loopserve.worker.workspace import Workspace, report_head, view_report


class Results(NamedTuple):
    """A `Report` on the host. It is valid until the next launch."""

    logit_rows: Ints
    loops: Ints
    used: Ints
    outcomes: Ints
    row: Ints
    token: Ints
    rank: Ints
    depth: Ints
    logprob: NDArray[Any]
    top_tokens: Ints
    top_logprobs: NDArray[Any]


assert Results._fields == Report._fields


class PinnedBuffers:
    """With `mapped`, the tick itself reads and writes the buffers, and follows the turn. Otherwise they are copied."""

    def __init__(self, platform: Platform, workspace: Workspace, capacity: Capacity, length: int, mapped: bool) -> None:
        self._ops, self._workspace, self._mapped = platform.ops, workspace, mapped
        self._head = report_head(capacity)
        self._down = platform.host_buffer((length, workspace.inbox.shape[1]), torch.int32)
        self._up = platform.host_buffer((length, len(workspace.outbox)), torch.int32)
        self._messages: Ints = self._down.numpy()
        self._results = [Results(*(view.numpy() for view in view_report(words, capacity))) for words in self._up]
        self.turn = 0

    @property
    def message(self) -> Ints:
        message: Ints = self._messages[self.turn]
        return message

    def before_tick(self, words: int) -> None:
        if not self._mapped:
            self._workspace.inbox[0, :words].copy_(self._down[self.turn, :words], non_blocking=True)

    def receive(self) -> None:
        """The first operation of a tick."""
        ring = self._down if self._mapped else self._workspace.inbox
        self._ops.apply_commands(ring, self._workspace.turn, self._workspace.words)

    def send(self) -> None:
        """The last operation of a tick."""
        if self._mapped:
            self._ops.send_report(self._workspace.outbox, self._head, self._up, self._workspace.turn)

    def after_tick(self, most_picks: int) -> Results:
        """Returns where the tick's report will be."""
        if not self._mapped:
            words = self._head + most_picks * RESULT_WORDS
            self._up[self.turn, :words].copy_(self._workspace.outbox[:words], non_blocking=True)
        results = self._results[self.turn]
        self.turn = (self.turn + 1) % len(self._results)
        return results
