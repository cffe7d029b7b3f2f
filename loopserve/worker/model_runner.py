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
from loopserve.ops.state import Bucket, DeviceState
from loopserve.scheduler.plan import Plan
from loopserve.worker.commands import CommandEncoder
from loopserve.worker.graphs import Buckets, Graphs
from loopserve.worker.pinned import PinnedBuffers, Results
from loopserve.worker.platform import Platform
from loopserve.worker.workspace import Workspace


def tick(ops: Ops, model: Model, pinned: PinnedBuffers, state: DeviceState) -> None:
    """Advance every row by one loop. This is what a graph holds."""
    open_tick(ops, pinned, state)
    model.loop(ops, state)
    close_tick(ops, model, pinned, state)


def open_tick(ops: Ops, pinned: PinnedBuffers, state: DeviceState) -> None:
    pinned.receive()
    ops.prepare_rows(state)


def close_tick(ops: Ops, model: Model, pinned: PinnedBuffers, state: DeviceState) -> None:
    ops.decide_exits(state, model.exit_rule)
    model.head(ops, state)
    ops.apply_penalties(state)
    ops.sample(state)
    ops.accept_tokens(state)
    if state.copies_kv:
        ops.copy_skipped(state)
    pinned.send()


class ModelRunner:
    """Its methods are called inside `Platform.active`."""

    _mailbox_type: type[PinnedBuffers] = PinnedBuffers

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
        self.state = workspace.state(pool, config.logprobs_mode.startswith("processed"), config.seed)
        self.buckets = Buckets(capacity)
        self.graphs = Graphs(platform, platform.has_graphs and not config.enforce_eager)
        self._pinned = self._mailbox_type(platform, workspace, capacity, self.depth, config.command_route == "mapped")
        self._encoder = CommandEncoder(self.state, workspace.words)
        self._ticks: dict[Hashable, Callable[[], None]] = {
            bucket: partial(tick, platform.ops, model, self._pinned, replace(self.state, bucket=bucket))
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
        self._pinned.turn = 0

    def compile(self) -> None:
        with self._platform.ops.compiling() as only_compiles:
            if only_compiles:
                for work in self._ticks.values():
                    work()

    def capture(self) -> None:
        self._warm_up()
        self.graphs.capture(self._ticks.items())

    def launch(self, plan: Plan) -> None:
        bucket = self.buckets.fit(plan.rows, bool(plan.prefill.prompt.any()))
        if self._launch(plan, bucket):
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
            self._launch(None, bucket)
            self.collect()

    def _launch(self, plan: Plan | None, bucket: Bucket) -> bool:
        """Returns whether the tick was a graph."""
        graph = self.graphs.select(bucket)
        self._submit(plan, self._ticks[bucket] if graph is None else graph.replay)
        return graph is not None

    def _submit(self, plan: Plan | None, work: Callable[[], None]) -> None:
        self._pinned.before_tick(self._encoder.encode(plan, self._pinned.message))
        work()
        self._expect(plan)

    def _expect(self, plan: Plan | None) -> None:
        """Queue the report of the tick that has just been launched."""
        results = self._pinned.after_tick(
            len(plan.decode_slots) + int(np.count_nonzero(plan.prefill.task)) if plan else 0
        )
        self._queue.append((self._platform.fence(), results))
