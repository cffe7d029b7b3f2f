"""A worker with a few more orders, by which tests choose its platform, look at it and break it."""

import zlib

from loopserve import errors
from loopserve.executor import shard
from loopserve.executor.follower import Follower
from loopserve.executor.runners import FollowingRunner, RankRunner
from loopserve.executor.worker import main
from loopserve.worker.platform import choose_platform
from tests.doubles import SimulatedGpu


def platform_of(kind):
    """A replacement for `choose_platform`. A replay that ran late would leave the other ranks waiting."""
    if kind in ("simulated", "unstable"):
        return lambda _: SimulatedGpu(stable=kind == "simulated", late=False)
    return choose_platform


def observe(machine, residency):
    runner = machine.runner
    with machine.platform.active():
        machine.platform.synchronize()
        weights = (
            zlib.crc32(machine.weight_memory.data.clone().cpu().numpy()) if machine.weight_memory.resident else None
        )
    return {
        "resident": [region.resident for region in machine.regions],
        "asleep": sorted(residency.asleep),
        "has_graphs": runner.graphs.pool is not None,
        "captures": runner.graphs.captures,
        "eager_ticks": runner.eager_ticks,
        "replays": runner.replays,
        "offloaded_bytes": residency.offloaded_bytes,
        "saved_weights": residency.weight_tape.written_bytes,
        "record_bytes": machine.record_bytes,
        "records": machine.capacity.records,
        "weights": weights,
        "tensors": {name: list(target.shape) for name, target in machine.weights.own.items()},
    }


def use(self, kinds):
    shard.choose_platform = platform_of(kinds[self._rank])


def fail_once(self, rank, path, error):
    """Make the method at `path`, from the follower, raise at its next call."""
    if rank == self._rank:
        *owners, name = path.split(".")
        owner = self
        for attribute in owners:
            owner = getattr(owner, attribute)

        def raising(*_):
            delattr(owner, name)
            raise getattr(errors, error, RuntimeError)("on purpose")

        setattr(owner, name, raising)


def capture_without_links(runner):
    """Ranks that share a card have no graphs. This shows that all but their collectives can be captured."""
    with runner._platform.active(), runner.links.muted():
        runner.capture_own()
    runner.graphs.delete()


def counted_run(self, bucket):
    """As rank 0 counts them, which leaves out the ticks without rows that come before a capture."""
    replayed = RankRunner._run(self, bucket)
    if self._message_words > 1 + 2 * len(self._encoder._counts):
        self.replays += replayed
        self.eager_ticks += not replayed


def measured_follow(self, bucket, message, follow=FollowingRunner.follow):
    self._message_words = len(message) // 4
    follow(self, bucket, message)


if __name__ == "__main__":
    Follower.capture_without_links = lambda self: capture_without_links(self.runner)
    Follower.use, Follower.fail_once = use, fail_once
    Follower.observe = lambda self: observe(self.machine, self.residency) | {"staged": len(self.staged)}
    FollowingRunner._run, FollowingRunner.follow = counted_run, measured_follow
    main()
