"""The tick, and the queue of ticks on the device."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from torch import Tensor

from loopserve.config import Capacity, EngineConfig
from loopserve.models.base import Model
from loopserve.ops import Ops
from loopserve.ops.state import Batch, Bucket
from loopserve.runtime.commands import Encoder
from loopserve.runtime.graphs import Buckets, Graphs
from loopserve.runtime.mailbox import Mailbox, Results
from loopserve.runtime.platform import Platform
from loopserve.runtime.workspace import Workspace
from loopserve.scheduling.plan import Plan


def tick(ops: Ops, model: Model, mailbox: Mailbox, batch: Batch) -> None:
    """Advance every row by one loop. This is what a graph holds."""
    mailbox.receive()
    ops.open_rows(batch)
    model.loop(ops, batch)
    ops.decide(batch, model.exit_rule)
    model.head(ops, batch)
    ops.adjust(batch)
    ops.sample(batch)
    ops.advance(batch)
    if batch.copies_kv:
        ops.copy_skipped(batch)
    mailbox.send()


class Runner:
    """Its methods are called inside `Platform.active`."""

    def __init__(
        self,
        config: EngineConfig,
        platform: Platform,
        model: Model,
        capacity: Capacity,
        workspace: Workspace,
        pool: Tensor,
    ) -> None:
        self._platform, self._model, self.workspace = platform, model, workspace
        self.depth = platform.run_ahead if config.async_scheduling else 1
        self.batch = workspace.batch(pool, config.logprobs_mode.startswith("processed"), config.seed)
        self.buckets = Buckets(capacity)
        self.graphs = Graphs(platform, platform.has_graphs and not config.enforce_eager)
        self._mailbox = Mailbox(platform, workspace, capacity, self.depth, config.command_route == "mapped")
        self._encoder = Encoder(self.batch, workspace.words)
        self._ticks = {
            bucket: partial(tick, platform.ops, model, self._mailbox, replace(self.batch, bucket=bucket))
            for bucket in self.buckets.all
        }
        self._queue: deque[tuple[Callable[[], None], Results]] = deque()
        self.replays = self.eager_ticks = 0

    @property
    def has_room(self) -> bool:
        """Whether a pair of host buffers is free for another tick."""
        return len(self._queue) < self.depth

    def initialise(self) -> None:
        """Prepare a workspace whose memory is new."""
        self.workspace.initialise(self._model.frequencies())
        self._mailbox.turn = 0

    def compile(self) -> None:
        with self._platform.ops.compiling() as only_compiles:
            if only_compiles:
                for work in self._ticks.values():
                    work()

    def capture(self) -> None:
        for work in self._ticks.values():  # a tick without rows loads its kernels and changes nothing
            self._submit(None, work)
            self.collect()
        self.graphs.capture(self._ticks.items())

    def launch(self, plan: Plan) -> None:
        bucket: Bucket = self.buckets.fit(plan.rows, bool(plan.script.prompt.any()))
        if (graph := self.graphs.select(bucket)) is not None:
            self._submit(plan, graph.replay)
            self.replays += 1
        else:
            self._submit(plan, self._ticks[bucket])
            self.eager_ticks += 1

    def collect(self) -> Results:
        """Wait for the oldest tick."""
        wait, results = self._queue[0]
        wait()
        self._queue.popleft()
        return results

    def close(self) -> None:
        self.graphs.delete()
        self._queue.clear()

    def _submit(self, plan: Plan | None, work: Callable[[], None]) -> None:
        self._mailbox.before_tick(self._encoder.encode(plan, self._mailbox.message))
        work()
        results = self._mailbox.after_tick(len(plan.live) + int(np.count_nonzero(plan.script.task)) if plan else 0)
        self._queue.append((self._platform.fence(), results))
