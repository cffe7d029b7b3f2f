"""A GPU's ways of failing, on the CPU."""

from collections import deque

import torch

from loopserve.worker.memory import Region, out_of_memory
from loopserve.worker.platform import Platform

JUNK = 0xFF  # NaN in every float type, and -1 as an integer
BUDGET = 36 * 2**20  # for KV and buffers


class JunkRegion(Region):
    """New and released memory is full of NaN. Unless it is stable, it comes back at another address."""

    def __init__(self, size, card):
        self.data = torch.empty(size, dtype=torch.uint8)
        self.card, self.stable, self.resident, self.address = card, card.stable, False, 0
        self.restore()

    def release(self):
        assert self.resident, "released twice"
        assert not self.card.queued, "released under a queued tick"
        self.data.fill_(JUNK)
        if not self.stable:  # as with PyTorch's allocator, where even taking a view then fails
            self.data.untyped_storage().resize_(0)
        self.resident = False

    def restore(self):
        assert not self.resident, "restored twice"
        if self.card.used + len(self.data) > self.card.size:
            raise out_of_memory(len(self.data), self.data.device)
        self.data.untyped_storage().resize_(len(self.data))
        self.data.fill_(JUNK)
        self.resident = True
        self.address += not self.stable


class StrictGraph:
    """Refuses to replay over memory that has gone or moved."""

    def __init__(self, work, card):
        self.work, self.card = work, card
        self.addresses = [region.address for region in card.regions]

    def replay(self):
        assert all(region.resident for region in self.card.regions), "replayed over released memory"
        assert self.addresses == [region.address for region in self.card.regions], "replayed a stale graph"
        self.card.queued.append(self.work)
        if not self.card.late:
            self.card.synchronize()


class SimulatedGpu(Platform):
    """Run-ahead, graphs and memory that is not the host's. Lower `size` to take memory away.

    With `late`, a replay runs only when it is waited for, which exposes a host buffer that is rewritten too soon.
    That needs the mapped command route, because copies on a CPU cannot be queued.
    """

    has_graphs = True
    run_ahead = 3
    speculates = True
    uses_host_memory = False

    def __init__(self, stable=True, late=True):
        super().__init__()
        self.stable, self.late, self.size = stable, late, 2**40
        self.regions, self.queued, self.pools, self.host_buffers = [], deque(), [], 0

    @property
    def used(self):
        return sum(len(region.data) for region in self.regions if region.resident)

    def region(self, size):
        self.regions.append(JunkRegion(size, self))
        return self.regions[-1]

    def host_buffer(self, shape, dtype):
        self.host_buffers += 1
        return super().host_buffer(shape, dtype)

    def kv_budget(self, held, utilization, buffers=0):
        return BUDGET - buffers

    def fence(self):
        marker = object()
        if self.queued:
            self.queued.append(marker)

        def wait():
            while marker in self.queued:
                self._run_oldest()

        return wait

    def synchronize(self):
        while self.queued:
            self._run_oldest()

    def _run_oldest(self):
        work = self.queued.popleft()
        if callable(work):
            with self.active():
                work()

    def graph_pool(self):
        self.pools.append(object())
        return self.pools[-1]

    def capture(self, work, pool):
        assert pool is self.pools[-1], "captured into an old pool"
        return StrictGraph(work, self)
