"""The tick, and the queue of ticks on the device."""

from collections import deque
from collections.abc import Callable, Hashable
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
    open_tick(ops, mailbox, batch)
    model.loop(ops, batch)
    close_tick(ops, model, mailbox, batch)


def open_tick(ops: Ops, mailbox: Mailbox, batch: Batch) -> None:
    mailbox.receive()
    ops.open_rows(batch)


def close_tick(ops: Ops, model: Model, mailbox: Mailbox, batch: Batch) -> None:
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

    _mailbox_type: type[Mailbox] = Mailbox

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
        self.depth = platform.run_ahead + config.pipeline_parallel_size - 1 if config.async_scheduling else 1
        self.batch = workspace.batch(pool, config.logprobs_mode.startswith("processed"), config.seed)
        self.buckets = Buckets(capacity)
        self.graphs = Graphs(platform, platform.has_graphs and not config.enforce_eager)
        self._mailbox = self._mailbox_type(platform, workspace, capacity, self.depth, config.command_route == "mapped")
        self._encoder = Encoder(self.batch, workspace.words)
        self._ticks: dict[Hashable, Callable[[], None]] = {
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
        self._warm_up()
        self.graphs.capture(self._ticks.items())

    def launch(self, plan: Plan) -> None:
        bucket = self.buckets.fit(plan.rows, bool(plan.script.prompt.any()))
        if self._submit(plan, bucket):
            self.replays += 1
        else:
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

    def _warm_up(self) -> None:
        for bucket in self.buckets.all:  # a tick without rows loads its kernels and changes nothing
            self._submit(None, bucket)
            self.collect()

    def _submit(self, plan: Plan | None, bucket: Bucket) -> bool:
        """Returns whether the tick was a graph."""
        self._mailbox.before_tick(self._encoder.encode(plan, self._mailbox.message))
        replayed = self._run(bucket)
        self._expect(plan)
        return replayed

    def _run(self, key: Hashable) -> bool:
        if (graph := self.graphs.select(key)) is None:
            self._ticks[key]()
            return False
        graph.replay()
        return True

    def _expect(self, plan: Plan | None) -> None:
        """Queue the report of the tick that has just been launched."""
        results = self._mailbox.after_tick(len(plan.live) + int(np.count_nonzero(plan.script.task)) if plan else 0)
        self._queue.append((self._platform.fence(), results))
