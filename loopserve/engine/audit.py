"""The engine's invariants, as code."""

import numpy as np
import torch

from loopserve.engine.machine import Machine
from loopserve.scheduler.invariants import check_accounts, require, written_records
from loopserve.scheduler.scheduler import Scheduler
from loopserve.scheduler.sequence import NO_RECORDS, Ints


class Auditor:
    """Remembers a fingerprint of each written record from one audit to the next."""

    def __init__(self, machine: Machine, scheduler: Scheduler) -> None:
        self._machine, self._scheduler = machine, scheduler
        self._records = self._lives = self._prints = NO_RECORDS

    def check(self) -> None:
        """Raises AssertionError. Queued ticks are waited for and left unread, so the schedule does not change."""
        check_accounts(self._scheduler)
        if self._machine.kv_memory.resident:
            self._machine.platform.synchronize()
            self._check_tables()
            self._check_contents()

    def _check_tables(self) -> None:
        scheduler, page_table = self._scheduler, self._machine.runner.state.page_table
        for sequence, running in scheduler.running.items():
            known, loops = running.page_table.shape
            later = sequence.loops_by_position()[known:]
            found = np.array(page_table[running.slot, :loops, : known + len(later)].T.tolist())
            require(np.array_equal(found[:known], running.page_table), f"slot {running.slot}'s table lost its prompt")
            expected = scheduler.page_table_for(scheduler.log.of(running.slot), later, loops)
            require(np.array_equal(found[known:], expected), f"slot {running.slot}'s table is not what its exits imply")

    def _check_contents(self) -> None:
        records = written_records(self._scheduler)
        lives, prints = self._scheduler.pool.lives[records], self._fingerprints(records)
        both, now, before = np.intersect1d(records, self._records, assume_unique=True, return_indices=True)
        changed = both[(lives[now] == self._lives[before]) & (prints[now] != self._prints[before])]
        require(not changed.size, f"written records have changed: {changed[:8].tolist()}")
        self._records, self._lives, self._prints = records, lives, prints

    def _fingerprints(self, records: Ints) -> Ints:
        words = self._machine.runner.state.pool.flatten(1).view(torch.int32)
        odd = 2 * torch.arange(words.shape[1], dtype=torch.int32, device=words.device) + 1
        batches = torch.from_numpy(records).to(words.device).split(max(1, 2**23 // words.shape[1]))
        return np.array(torch.cat([(words[ids] * odd).sum(1, dtype=torch.int32) for ids in batches]).tolist(), np.int32)
