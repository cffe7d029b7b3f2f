"""The tick, and the queue of ticks on one device."""

from collections import deque
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import numpy as np
from torch import Tensor

from loopserve.config import EngineConfig
from loopserve.models.loop_spec import LoopSpec
from loopserve.ops import Ops
from loopserve.ops.state import Bucket, DeviceState
from loopserve.planning.plan import Ints, Plan
from loopserve.worker.commands import CommandEncoder
from loopserve.worker.communicator import Communicator
from loopserve.worker.exchange import Exchange
from loopserve.worker.forward import Forward
from loopserve.worker.graphs import Buckets, Graphs
from loopserve.worker.pinned import PinnedBuffers, TickResults, TokenMasks
from loopserve.worker.platform import Platform
from loopserve.worker.warm_up import abridged
from loopserve.worker.workspace import Workspace

_SEND, _FINISH = "send", "finish"  # the two further graphs of a tick on a pipeline's rank 0


def tick(ops: Ops, spec: LoopSpec, pinned: PinnedBuffers, exchange: Exchange, state: DeviceState) -> None:
    """Advance every row by one loop. This is what a CUDA graph holds. On one device, `exchange` does nothing."""
    exchange.receive(state)
    pinned.apply_commands()
    ops.prepare_rows(state)
    forward = Forward(ops, spec, state, exchange)
    forward.run_loop()
    if spec.shard.runs_whole_tick:
        finish_tick(ops, spec, pinned, exchange, state)
        return
    if state.copies_kv:  # it is not known here who exits, so every row fills its deeper records
        state.rows.last.copy_((state.rows.position >= 0) & (state.rows.exited == 0))
        ops.copy_skipped(state)
    forward.run_coda()
    exchange.pass_on(state)


def finish_tick(ops: Ops, spec: LoopSpec, pinned: PinnedBuffers, exchange: Exchange, state: DeviceState) -> None:
    """Rank 0's end of the tick, from the gate to the report."""
    exchange.take_back(state)
    forward = Forward(ops, spec, state, exchange)
    forward.end_loop()
    ops.decide_exits(state)
    forward.compute_logits()
    ops.read_logits(state)
    ops.apply_penalties(state)
    ops.sample(state)
    ops.report_loops(state)
    ops.accept_tokens(state)
    if state.copies_kv and spec.shard.runs_whole_tick:
        ops.copy_skipped(state)
    pinned.send_report()


class ModelRunner:
    """Its methods are called inside `Platform.active`."""

    def __init__(
        self,
        config: EngineConfig,
        platform: Platform,
        spec: LoopSpec,
        workspace: Workspace,
        pool: Tensor,
        communicator: Communicator | None,
    ) -> None:
        self._platform, self._spec, self._communicator, self.workspace = platform, spec, communicator, workspace
        self._stages = spec.shard.pp_size
        self.queue_size = platform.run_ahead + self._stages - 1 if config.async_scheduling else 1
        self.masks, processed = TokenMasks(platform, workspace), config.logprobs_mode.startswith("processed")
        self.state = workspace.device_state(pool, self.masks.tensors, processed, config.seed or 0)
        self.buckets = Buckets(workspace.capacity)
        self.graphs = Graphs(platform, platform.has_graphs and not config.enforce_eager)
        self._encoder = CommandEncoder(workspace)
        self._pinned = PinnedBuffers(
            platform, workspace, self.queue_size, config.command_route, spec.shard.runs_whole_tick
        )
        self._exchange = exchange = Exchange(communicator, spec.shard, workspace, self.state)

        parts = platform.ops, spec, self._pinned, exchange
        self._work: dict[Hashable, Callable[[], None]] = {}
        self._warm_ups: dict[Hashable, Callable[[], None]] = {}
        few_layers = abridged(spec)
        for bucket in self.buckets.all:
            state = replace(self.state, bucket=bucket)
            self._work[bucket] = partial(tick, *parts, state)
            self._warm_ups[bucket] = partial(tick, platform.ops, few_layers, self._pinned, exchange, state)
            if spec.shard.is_driver and self._stages > 1:
                self._work[_FINISH, bucket] = partial(finish_tick, *parts, state)
                self._work[_SEND, bucket] = partial(exchange.send, state)

        self.unfinished: deque[tuple[Plan | None, Bucket]] = deque()
        """In a pipeline, the ticks that other stages are working on."""
        self._queue: deque[tuple[Callable[[], None], TickResults]] = deque()
        self._fences: deque[Callable[[], None]] = deque()  # takes the place of the queue on the other ranks
        self.replays = self.eager_ticks = 0

    @property
    def has_room(self) -> bool:
        """Whether a pair of pinned buffers is free for another tick."""
        return len(self._queue) + len(self.unfinished) < self.queue_size

    def initialise(self) -> None:
        """Prepare a workspace whose memory is new."""
        self.workspace.initialise(self._spec.frequencies, self._spec.sliding_frequencies)
        self._pinned.rewind()

    def compile(self) -> None:
        muted = self._communicator.muted() if self._communicator else nullcontext()
        with muted, self._platform.compiling() as only_compiles:
            for work in (self._work | self._warm_ups).values() if only_compiles else ():
                work()

    def capture(self) -> None:
        self._platform.synchronize()
        self.graphs.capture(self._work.items())

    def encode(self, plan: Plan | None) -> Ints:
        """Write the next tick's commands to their pinned buffer, and return them."""
        message = self._pinned.message
        return message[: self._encoder.encode(plan, message)]

    def launch(self, plan: Plan | None, bucket: Bucket, words: int) -> None:
        """On rank 0, launch the tick that was just encoded."""
        while len(self.unfinished) > (plan.overlaps if plan else 0):
            self._finish_oldest()
        self._launch_tick(bucket, words, is_warm_up=plan is None)
        self.unfinished.append((plan, bucket))
        # A send blocks until the next stage receives. With a tick in every stage, one must come back first.
        if len(self.unfinished) == self._stages:
            self._finish_oldest()
        if self._stages > 1:
            self.run((_SEND, bucket))

    def follow(self, rows: int, prompts: bool, is_warm_up: bool, message: bytes) -> None:
        """On another rank, launch a tick from rank 0's commands."""
        if len(self._fences) == self.queue_size:  # wait for the tick that last used the pinned buffer
            self._fences.popleft()()
        words = np.frombuffer(message, np.int32)
        self._pinned.message[: len(words)] = words
        self._launch_tick(Bucket(rows, prompts), len(words), is_warm_up)
        self._fences.append(self._platform.fence())

    def collect(self) -> TickResults:
        """Wait for the oldest tick."""
        if not self._queue:
            self._finish_oldest()
        wait, results = self._queue[0]
        wait()
        self._queue.popleft()
        return results

    def finish_ticks(self) -> None:
        """Until a tick is finished, a pipeline's last stage waits to send it back and takes no other call."""
        while self.unfinished:
            self._finish_oldest()

    def run(self, key: Hashable) -> bool:
        """Launch one graph, or the same work eagerly. Returns whether it was a graph."""
        graph = self.graphs.select(key)
        (self._work[key] if graph is None else graph.replay)()
        return graph is not None

    def close(self) -> None:
        self.graphs.delete()
        self._queue.clear()
        self._exchange.close()

    def _launch_tick(self, bucket: Bucket, words: int, is_warm_up: bool) -> None:
        self._pinned.before_tick(words)
        if is_warm_up:
            self._warm_ups[bucket]()
        else:
            replayed = self.run(bucket)
            self.replays += replayed
            self.eager_ticks += not replayed

    def _finish_oldest(self) -> None:
        plan, bucket = self.unfinished.popleft()
        if self._stages > 1:
            self.run((_FINISH, bucket))
        logit_rows = plan.decode_rows + int(np.count_nonzero(plan.prefill.task)) if plan else 0
        results = self._pinned.after_tick(logit_rows, plan is not None and plan.reports_loops)
        self._queue.append((self._platform.fence(), results))
