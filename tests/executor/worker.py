"""A rank's process with a few more calls, by which tests choose its platform, look at it and break it."""

import zlib

from loopserve import errors
from loopserve.executor.process import WorkerHost, main
from loopserve.worker import worker as worker_module
from loopserve.worker.platform import choose_platform
from tests.doubles import SimulatedGpu


def platform_of(kind):
    """A replacement for `choose_platform`. A replay that ran late would leave the other ranks waiting."""
    if kind in ("simulated", "unstable"):
        return lambda _: SimulatedGpu(stable=kind == "simulated", late=False)
    return choose_platform


def observe(worker):
    runner, memory = worker.runner, worker.regions.weights
    with worker.platform.active():
        worker.platform.synchronize()
        weights = zlib.crc32(memory.data.clone().cpu().numpy()) if memory.resident else None
    return {
        "resident": [region.resident for region in worker.regions],
        "has_graphs": runner.graphs.pool is not None,
        "captures": runner.graphs.captures,
        "eager_ticks": runner.eager_ticks,
        "replays": runner.replays,
        "offloaded_bytes": worker.offloader.offloaded_bytes,
        "saved_weights": worker.offloader.host_weights.written_bytes,
        "record_bytes": worker.kv_cache.record_bytes,
        "records": worker.capacity.records,
        "weights": weights,
        "tensors": {name: list(target.shape) for name, target in worker.loader.stored.items()},
        "staged": len(worker.staged),
    }


def use(host, kinds):
    worker_module.choose_platform = platform_of(kinds[host.rank])


def fail_once(host, rank, path, error):
    """Make the method at `path`, from the worker, raise at its next call. Without a worker, that of the next one."""
    if rank == host.rank:
        *owners, name = path.split(".")
        owner = host.worker or worker_module.Worker
        for attribute in owners:
            owner = getattr(owner, attribute)
        original = getattr(owner, name)

        def raising(*_):
            setattr(owner, name, original)
            raise getattr(errors, error, RuntimeError)("on purpose")

        setattr(owner, name, raising)


def capture_without_links(worker):
    """Ranks that share a card have no graphs. This shows that all but their collectives can be captured."""
    with worker.platform.active(), worker.communicator.muted():
        worker.runner.capture()
    worker.runner.graphs.delete()


if __name__ == "__main__":
    WorkerHost.use, WorkerHost.fail_once = use, fail_once
    WorkerHost.observe = lambda host: observe(host.worker)
    WorkerHost.capture_without_links = lambda host: capture_without_links(host.worker)
    main()
