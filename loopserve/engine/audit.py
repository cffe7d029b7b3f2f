"""The engine's invariants, as code."""

import numpy as np
import torch

from loopserve.planning.plan import NO_RECORDS, Ints
from loopserve.scheduler.invariants import check_accounts, check_prefixes, require, written_records
from loopserve.scheduler.scheduler import Scheduler
from loopserve.worker.worker import Worker


class Auditor:
    """Remembers a fingerprint of each written page from one audit to the next."""

    def __init__(self, worker: Worker, scheduler: Scheduler) -> None:
        self._worker, self._scheduler = worker, scheduler
        self._pages = self._generations = self._prints = NO_RECORDS

    def check(self) -> None:
        """Raises AssertionError. Queued ticks are waited for and left unread, so the schedule does not change."""
        check_accounts(self._scheduler)
        check_prefixes(self._scheduler)
        if self._worker.regions.kv.resident:
            self._worker.platform.synchronize()
            self._check_tables()
            self._check_contents()

    def _check_tables(self) -> None:
        scheduler, page_table = self._scheduler, self._worker.runner.state.page_table
        for sequence, running in scheduler.running.items():
            admitted = scheduler.kv.allocations[running.slot].page_table
            known, loops = admitted.shape
            later = sequence.loops_by_position()[known:]
            found = np.array(page_table[running.slot, :loops, : known + len(later)].T.tolist())
            require(np.array_equal(found[:known], admitted), f"slot {running.slot}'s page table lost its prompt")
            expected = scheduler.kv.page_table_for(scheduler.kv.decoded.of(running.slot), later, loops)
            require(
                np.array_equal(found[known:], expected), f"slot {running.slot}'s page table is not what its exits imply"
            )

    def _check_contents(self) -> None:
        pool = self._scheduler.kv.pool
        pages = pool.pages_of(written_records(self._scheduler))
        generations, prints = pool.pages.generations[pages], self._fingerprints(pages)
        both, now, before = np.intersect1d(pages, self._pages, assume_unique=True, return_indices=True)
        changed = both[(generations[now] == self._generations[before]) & (prints[now] != self._prints[before])]
        require(not changed.size, f"written records have changed: {changed[:8].tolist()}")
        self._pages, self._generations, self._prints = pages, generations, prints

    def _fingerprints(self, pages: Ints) -> Ints:
        words = self._worker.kv_cache.pages(self._worker.regions.kv.data)
        odd = 2 * torch.arange(words.shape[1], dtype=torch.int32, device=words.device) + 1
        batches = torch.from_numpy(pages).to(words.device).split(max(1, 2**23 // words.shape[1]))
        return np.array(torch.cat([(words[ids] * odd).sum(1, dtype=torch.int32) for ids in batches]).tolist(), np.int32)
