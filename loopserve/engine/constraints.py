"""Keeps each constrained sample's token mask on its way to the device.

Threads compute the masks, and only the engine's thread publishes them. A row waits on the device until its mask is
there, so timing changes no result. Where a grammar forces tokens, their masks are published together with the one after
them, and the device takes those tokens as drafts.
"""

import threading
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import cast

from loopserve.engine.request import Sample
from loopserve.scheduler.scheduler import Scheduler
from loopserve.scheduler.sequence import ScheduledTick
from loopserve.text.matcher import Matcher
from loopserve.worker.worker import Worker

WAIT_SECONDS = 0.001  # for a tick's masks, while the device works on the ticks that are queued
IDLE_SECONDS = 0.02  # for any mask, when no row can go on without one
PARALLEL_SECONDS = 0.0002  # masks that take this long on average are mostly outside the GIL, so threads help
SLOW_SECONDS = 0.003  # a grammar whose masks take this long on average goes to the slow lane
_FAST_THREADS, _SLOW_THREADS = 16, 2  # a thread starts only if all others are busy


class _Lane:
    """A queue of samples that have a new token. With quick masks one job drains it: several only queue for the GIL."""

    def __init__(self, threads: int, most_forced: int, done: deque[Sample], progress: threading.Event) -> None:
        self.queue: deque[Sample] = deque()
        self._pool = ThreadPoolExecutor(threads, "loopserve grammar")
        self._threads, self._most_forced, self._done, self._progress = threads, most_forced, done, progress
        self._jobs: list[Future[None]] = []
        self._started = 0

    def start(self) -> Future[None] | None:
        """If samples are queued, a new job takes over, since the running one may be stuck in a slow grammar."""
        if not self.queue:
            return None
        self._jobs = [job for job in self._jobs if not job.done()]
        if len(self._jobs) >= self._threads:
            return None
        self._started += 1
        self._jobs.append(self._pool.submit(self._drain, self._started))
        return self._jobs[-1]

    def close(self) -> None:
        self.queue.clear()
        self._pool.shutdown()

    def _drain(self, number: int) -> None:
        """Once a newer job has started, this one goes on only while its masks are worth a thread."""
        seconds = 0.0
        with suppress(IndexError):  # the queue is empty
            while number == self._started or seconds > PARALLEL_SECONDS:
                sample = self.queue.popleft()
                if (matcher := sample.matcher) is not None:  # a sample that has finished has none
                    # A stop string asks the matcher about each token as it comes, so then it cannot go ahead.
                    _advance(matcher, sample.data.token_ids[-1], 0 if sample.group.params.stop else self._most_forced)
                    seconds = matcher.grammar.seconds_per_token
                self._done.append(sample)
                if not self._progress.is_set():
                    self._progress.set()


def _advance(matcher: Matcher, token: int, most_forced: int) -> None:
    start, grammar = time.perf_counter(), matcher.grammar
    try:
        matcher.advance(token)
        matcher.take_forced(most_forced)
    except BaseException as error:  # a panic in Rust does not derive from Exception
        matcher.error = repr(error)
    seconds = (time.perf_counter() - start) / (1 + len(matcher.forced))
    grammar.seconds_per_token += (seconds - grammar.seconds_per_token) / 8


class ConstraintManager:
    def __init__(self, worker: Worker, scheduler: Scheduler) -> None:
        self._worker, self._scheduler = worker, scheduler
        self.pending: set[Sample] = set()
        """The samples whose next mask has not been taken from the threads."""
        self._done: deque[Sample] = deque()
        self._progress = threading.Event()
        most_forced = worker.capacity.masks_per_slot - 1
        self._fast = _Lane(_FAST_THREADS, most_forced, self._done, self._progress)
        self._slow = _Lane(_SLOW_THREADS, most_forced, self._done, self._progress)

    def admit(self, tick: ScheduledTick) -> None:
        """Call this before the tick is launched, since a slot still has the mask of its previous sample."""
        for new in tick.admitted:
            if new.group.is_constrained and (running := tick.by_slot[new.slot]) is not None:
                if running.sequence in self.pending:
                    self._worker.runner.masks.withdraw(new.slot)
                else:
                    self._publish(new.slot, cast(Sample, running.sequence))

    def add(self, sample: Sample) -> None:
        """Queue the next mask of a sample that has a new token and has not finished."""
        matcher = cast(Matcher, sample.matcher)
        if not matcher.forced:
            self.pending.add(sample)
            (self._slow if matcher.grammar.seconds_per_token > SLOW_SECONDS else self._fast).queue.append(sample)
            return
        matcher.forced.popleft()  # the device has the next mask already
        if not matcher.forced and matcher.error is not None:
            self.pending.add(sample)
            self._done.append(sample)

    def compute(self) -> None:
        """Start computing the queued masks, and wait briefly for them."""
        self._progress.clear()
        self._slow.start()
        if (job := self._fast.start()) is not None:
            wait([job], WAIT_SECONDS)
        if not self._done and self.pending.issuperset(self._scheduler.running):
            self._progress.wait(IDLE_SECONDS)

    def publish(self) -> list[Sample]:
        """Send the masks that are ready to the device. Finishes and returns the samples whose matcher has failed."""
        failed, slots = [], self._scheduler.running
        for _ in range(len(self._done)):
            sample = self._done.popleft()
            self.pending.remove(sample)
            if sample.finish_reason is not None:
                continue
            if (matcher := cast(Matcher, sample.matcher)).error is not None and not matcher.forced:
                sample.finish("error", f"the constraint of structured_outputs has failed: {matcher.error}")
                failed.append(sample)
            elif (running := slots.get(sample)) is not None:
                self._publish(running.slot, sample)
        return failed

    def close(self) -> None:
        self._fast.close()
        self._slow.close()
        self._done.clear()
        self.pending.clear()

    def _publish(self, slot: int, sample: Sample) -> None:
        matcher, prompt, output = cast(Matcher, sample.matcher), sample.group.prompt, sample.data.token_ids
        token, masks = output[-1] if output else int(prompt[-1]), []
        for forced, mask in matcher.forced:
            masks.append((token, mask))
            token = forced
        if matcher.error is None:
            masks.append((token, matcher.mask))
        self._worker.runner.masks.publish(slot, len(prompt) - 1 + len(output), masks)
