"""The queue of ticks on rank 0 and on a worker."""

from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
import torch

from loopserve.executor.channel import TICK
from loopserve.executor.crew import Crew
from loopserve.executor.links import Links
from loopserve.executor.stage import Stage
from loopserve.models.decoder import Decoder
from loopserve.ops.state import Bucket
from loopserve.scheduler.plan import Plan
from loopserve.scheduler.sequence import Ints
from loopserve.worker.memory import BumpAllocator, TorchRegion, measure
from loopserve.worker.model_runner import ModelRunner
from loopserve.worker.pinned import PinnedBuffers, Results

_HAND_ON, _CLOSE = "hand on", "close"
_HANGS = "a rank did not do its part of a tick"


class SplitMailbox(PinnedBuffers):
    """Commands take their own turns, since ticks may open before earlier ones have reported. `turn` is the reports'."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._command, self._command_on_device = 0, torch.zeros_like(self._workspace.turn)

    @property
    def message(self) -> Ints:
        message: Ints = self._messages[self._command]
        return message

    def before_tick(self, words: int) -> None:
        if not self._mapped:
            self._workspace.inbox[0, :words].copy_(self._down[self._command, :words], non_blocking=True)
        self._command = (self._command + 1) % len(self._messages)

    def receive(self) -> None:
        ring = self._down if self._mapped else self._workspace.inbox
        self._ops.apply_commands(ring, self._command_on_device, self._workspace.words)
        self._command_on_device.add_(1).remainder_(len(ring))

    def rewind(self) -> None:
        self._command = 0
        self._command_on_device.zero_()


class RankRunner(ModelRunner):
    _mailbox_type = SplitMailbox
    _pinned: SplitMailbox

    def __init__(self, *arguments: Any, links: Links) -> None:
        super().__init__(*arguments)
        self.links = links
        parts = self._platform.ops, cast(Decoder, self._model), self.workspace, self.state, links
        # NCCL may hold on to the memory that a graph gives it, so these buffers stay through every suspend.
        self._wire = TorchRegion(measure(lambda allocate: Stage(allocate, *parts)), self._platform.device)
        self._stage = Stage(BumpAllocator(self._wire.data.zero_()), *parts)
        self._batches = {bucket: replace(self.state, bucket=bucket) for bucket in self.buckets.all}
        self._ticks = {
            bucket: partial(self._stage.loop, self._pinned, state) for bucket, state in self._batches.items()
        }

    def initialise(self) -> None:
        super().initialise()
        self._pinned.rewind()

    def compile(self) -> None:
        with self.links.muted():
            super().compile()
        self.initialise()  # PyTorch's own operations did run

    def capture_own(self) -> None:
        self._platform.synchronize()
        self.graphs.capture(self._ticks.items())

    def close(self) -> None:
        super().close()
        self.links.close()
        self._wire.release()

    def _run(self, key: Hashable) -> bool:
        """Launch one piece of a tick, and return whether it was a graph."""
        graph = self.graphs.select(key)
        (self._ticks[key] if graph is None else graph.replay)()
        return graph is not None


class FollowingRunner(RankRunner):
    def __init__(self, *arguments: Any, links: Links) -> None:
        super().__init__(*arguments, links=links)
        self._fences: deque[Callable[[], None]] = deque()

    def follow(self, bucket: Bucket, message: bytearray) -> None:
        if len(self._fences) == self.depth:  # the tick that last used the host buffer
            self._fences.popleft()()
        words = np.frombuffer(message, np.int32)
        self._pinned.message[: len(words)] = words
        self._pinned.before_tick(len(words))
        self._run(bucket)
        self._fences.append(self._platform.fence())


class LeadingRunner(RankRunner):
    """A tick is open from the launch of rank 0's layers until the launch of its end, which waits for the last stage."""

    def __init__(self, *arguments: Any, links: Links, crew: Crew) -> None:
        super().__init__(*arguments, links=links)
        self._crew, self._stages = crew, cast(Decoder, self._model).shard.stages
        self._open: deque[tuple[Plan | None, Bucket]] = deque()
        for bucket, state in self._batches.items():
            self._ticks[_CLOSE, bucket] = partial(self._stage.close, self._pinned, state)
            if self._stages > 1:
                self._ticks[_HAND_ON, bucket] = partial(self._stage.hand_on, state)

    @property
    def has_room(self) -> bool:
        return len(self._queue) + len(self._open) < self.depth

    def capture(self) -> None:
        """On all ranks or on none."""
        self._warm_up()
        try:
            self._crew.together(self.capture_own, "capture")
        except Exception:
            self.graphs.delete()
            with self._crew.vital():
                self._crew.together(lambda: None, "delete_graphs")
            raise

    def collect(self) -> Results:
        with self._crew.waiting(_HANGS):
            if not self._queue:
                self._close_oldest()
            return super().collect()

    def close_ticks(self) -> None:
        """Until a tick is closed, the last stage waits to hand it back and takes no other order."""
        while self._open:
            with self._crew.waiting(_HANGS):
                self._close_oldest()

    def wait_for_ticks(self) -> None:
        self.close_ticks()
        with self._crew.waiting(_HANGS):
            self._platform.synchronize()

    def _launch(self, plan: Plan | None, bucket: Bucket) -> bool:
        with self._crew.waiting(_HANGS):
            message = self._pinned.message
            words = self._encoder.encode(plan, message)
            self._crew.post(TICK, *bucket, payload=message[:words].data)
            while len(self._open) > (plan.overlaps if plan else 0):
                self._close_oldest()
            self._pinned.before_tick(words)
            replayed = self._run(bucket)
            self._open.append((plan, bucket))
            # A hand-over waits for its taker. With a tick in every other stage, none could move until one came back.
            if len(self._open) == self._stages:
                self._close_oldest()
            if self._stages > 1:
                self._run((_HAND_ON, bucket))
        return replayed

    def _close_oldest(self) -> None:
        plan, bucket = self._open.popleft()
        self._run((_CLOSE, bucket))
        self._expect(plan)
