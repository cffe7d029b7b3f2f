"""The executor, through which the engine reaches its workers. This one has a single worker, in this process."""

from collections.abc import Iterable, Mapping
from operator import attrgetter
from typing import Any

from loopserve.config import EngineConfig
from loopserve.layers.loader import Weight
from loopserve.ops.state import Bucket
from loopserve.planning.plan import Ints, Plan
from loopserve.worker.pinned import TickResults
from loopserve.worker.worker import Worker


class Executor:
    """Its methods are called inside `Platform.active`, apart from those that take a caller's tensors."""

    worker: Worker  # rank 0

    def __init__(self, config: EngineConfig) -> None:
        self.worker = Worker(config, config.device)

    def start(self) -> None:
        self._lay_out("load_weights")

    def change_loops(self, loops: Mapping[str, Any], loop_limit: int | None) -> None:
        self._lay_out("change_loops", loops, loop_limit)

    def _lay_out(self, method: str, *arguments: object) -> None:
        """Put the weights in place with `method`, size the KV pool by the tightest rank, and capture the graphs."""
        fitting = self.call(method, *arguments)
        self.call("allocate", {name: min(capacity[name] for capacity in fitting) for name in fitting[0]})
        if self.worker.runner.graphs.missing:
            self.capture()

    def call(self, method: str, *arguments: object) -> list[Any]:
        """Call a method of every worker, like vLLM's `collective_rpc`. An error is raised once all have finished."""
        return [attrgetter(method)(self.worker)(*arguments)]

    def commit(self, method: str, *arguments: object) -> None:
        """Like `call`, for a step that cannot be undone: if it fails on one of several ranks, they are all stopped."""
        self.call(method, *arguments)

    def check_health(self) -> None:
        """Raise `EngineStateError` if a worker has been lost."""

    @property
    def has_room(self) -> bool:
        return self.worker.runner.has_room

    def launch(self, plan: Plan) -> None:
        self._launch(plan, self.worker.runner.buckets.fit(plan.rows, bool(plan.prefill.prompt.any())))

    def collect(self) -> TickResults:
        """Wait for the oldest tick."""
        return self.worker.runner.collect()

    def finish_ticks(self) -> None:
        """Queue the ends of the ticks that are still in a pipeline, so that no stage is left waiting."""

    def capture(self) -> None:
        """Capture the graphs on all ranks, or on none."""
        for bucket in self.worker.runner.buckets.all:  # a tick without rows loads its kernels and changes nothing
            self._launch(None, bucket)
            self.collect()
        try:
            self.call("runner.capture")
        except Exception:
            self.commit("runner.graphs.delete")
            raise

    def stage_weights(self, pairs: Iterable[tuple[str, Weight]]) -> None:
        """Send the other ranks their slices, which they hold until `write_weight` or `drop_staged`."""

    def write_weight(self, name: str, tensor: Weight, written: set[str]) -> None:
        platform = self.worker.platform
        platform.synchronize()  # the caller may still be computing it
        with platform.active():
            self.worker.loader.write(name, tensor, written)
        platform.synchronize()  # and may reuse its buffer for the next

    def drop_staged(self) -> None:
        pass

    def close(self) -> None:
        self.worker.close()

    def _launch(self, plan: Plan | None, bucket: Bucket) -> None:
        message = self.worker.runner.encode(plan)
        self._send_commands(bucket, plan is None, message)
        self.worker.runner.launch(plan, bucket, len(message))

    def _send_commands(self, bucket: Bucket, is_warm_up: bool, message: Ints) -> None:
        pass
