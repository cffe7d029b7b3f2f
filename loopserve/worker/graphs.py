"""The CUDA graphs, one for each bucket of batch sizes."""

from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from loopserve.ops.state import Bucket
from loopserve.planning.shapes import Capacity
from loopserve.worker.platform import Graph, Platform


class Buckets:
    """A bucket chooses tiles and grids. Kernels skip rows past the real count.

    A GEMM takes as long for a part of a bucket as for all of it, so up to 2,048 rows buckets are one tile apart.
    """

    def __init__(self, capacity: Capacity) -> None:
        sizes = {1, 4, 16, 32, 64, 192, *range(128, 2049, 128)}
        if capacity.prefill_rows >= 1024:  # while prompts queue, every tick is full of prefill rows
            sizes |= {capacity.prefill_rows + rows for rows in (64, 128, 256, 384, 512)}
        self.sizes = [*sorted(size for size in sizes if size < capacity.rows), capacity.rows]
        self.all = list(dict.fromkeys(self.fit(size, prompts) for prompts in (False, True) for size in self.sizes))

    def fit(self, rows: int, prompts: bool) -> Bucket:
        return Bucket(self.sizes[bisect_left(self.sizes, rows)], prompts)


class Graphs:
    def __init__(self, platform: Platform, enabled: bool) -> None:
        self._platform, self.enabled = platform, enabled
        self._graphs: dict[Hashable, Graph] = {}
        self.pool: Any = None
        self.captures = 0

    @property
    def missing(self) -> bool:
        """Whether a capture is due."""
        return self.enabled and not self._graphs

    def select(self, key: Hashable) -> Graph | None:
        return self._graphs[key] if self._graphs else None

    def capture(self, ticks: Iterable[tuple[Hashable, Callable[[], None]]]) -> None:
        """Capture every bucket, or none."""
        pool = self._platform.graph_pool()
        self._graphs = {key: self._platform.capture(tick, pool) for key, tick in ticks}
        self.pool = pool
        self.captures += len(self._graphs)

    def delete(self) -> None:
        self._graphs, self.pool = {}, None
