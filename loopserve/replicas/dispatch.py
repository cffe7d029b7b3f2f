"""Decides which replica runs which request."""

import itertools
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from loopserve.engine.logprobs import LazyLogprobs
from loopserve.engine.request import Request
from loopserve.replicas.group import ReplicaGroup, ReplicaHandle
from loopserve.replicas.messages import ReplicaStatus, SampleResult, WorkOrder, WorkReport
from loopserve.text import Tokenizer

_ORDERS_AHEAD = 2  # so a replica finds its next round waiting, and its device stays busy


@dataclass
class _Load:
    """The requests that one replica holds."""

    requests: dict[int, Request] = field(default_factory=dict)
    samples: int = 0  # unfinished samples
    waiting: int = 0  # samples that had no slot at its last report

    def put(self, request: Request) -> None:
        self.requests[request.serial] = request
        self.samples += request.unfinished

    def remove(self, serial: int) -> Request:
        request = self.requests.pop(serial)
        self.samples -= request.unfinished
        return request


class Dispatcher:
    """A replica holds about two batches. The rest waits here, and goes to whichever replica has room first."""

    def __init__(self, group: ReplicaGroup, slots: int, tokenizer: Tokenizer | None) -> None:
        self._group, self._slots, self._tokenizer = group, slots, tokenizer
        self._queue: deque[Request] = deque()
        self._serials, self._started = itertools.count(), False
        self.statuses: dict[ReplicaHandle, ReplicaStatus] = {}
        """Each replica's latest status. It is emptied by any call that may change a status."""
        self._loads = {member: _Load() for member in group.members}

    @property
    def has_started(self) -> bool:
        """Whether work has begun on the requests that are open."""
        return self._started and (bool(self._queue) or any(load.requests for load in self._loads.values()))

    def add(self, request: Request) -> None:
        request.serial, self._started = next(self._serials), self.has_started
        self._queue.append(request)

    def advance(self) -> list[Request]:
        """Sends orders, waits briefly, and returns the requests of which a sample has finished."""
        self._started = True
        self._requeue_lost()
        self._send()
        updated: dict[Request, None] = {}
        for member, report in self._group.answers():
            self.statuses[member] = report.status
            updated |= dict.fromkeys(self._apply_report(self._loads[member], report))
        return list(updated)

    def abort(self, requests: Sequence[Request]) -> None:
        """Reports that are under way may still name these requests. They are ignored."""
        serials = {request.serial for request in requests}
        self._queue = deque(request for request in self._queue if request.serial not in serials)
        for member, load in self._loads.items():
            held = [load.remove(serial).serial for serial in serials & load.requests.keys()]
            if not load.requests:
                load.waiting = 0
            if held and member in self._group.members:
                member.call("work", WorkOrder({}, held, rebalance=False))

    def _requeue_lost(self) -> None:
        for member in self._loads.keys() - self._group.members:
            self._requeue(list(self._loads.pop(member).requests.values()))

    def _requeue(self, requests: list[Request]) -> None:
        """Put requests back at the front of the queue, since results are wanted in order."""
        self._queue.extendleft(sorted(requests, key=lambda request: -request.serial))

    def _send(self) -> None:
        loads, limit = self._loads, 2 * self._slots
        assigned: dict[ReplicaHandle, list[Request]] = {member: [] for member in loads}
        while self._queue and (with_room := [member for member, load in loads.items() if load.samples < limit]):
            # A replica may run out of KV before it runs out of slots, so one with an empty queue goes first.
            member = min(with_room, key=lambda member: (loads[member].waiting > 0, loads[member].samples))
            assigned[member].append(request := self._queue.popleft())
            loads[member].put(request)
        short = any(not load.waiting and load.samples < self._slots for load in loads.values())
        for member, load in loads.items():
            groups = {request.serial: (request.group, _unfinished_samples(request)) for request in assigned[member]}
            while groups or (load.requests and len(member.calls) < _ORDERS_AHEAD):
                member.call("work", WorkOrder(groups, [], rebalance=short and load.waiting > 0))
                groups = {}

    def _apply_report(self, load: _Load, report: WorkReport) -> list[Request]:
        updated = []
        for result in report.results:
            if (request := load.requests.get(result.serial)) is not None:
                load.remove(request.serial)
                self._store_result(request, result)
                if request.unfinished:
                    load.put(request)
                updated.append(request)
        self._requeue([load.remove(serial) for serial in report.handed_back if serial in load.requests])
        load.waiting = report.status.stats.waiting if load.requests else 0
        return updated

    def _store_result(self, request: Request, result: SampleResult) -> None:
        """A sample is empty in this process until it has finished."""
        sample = request.samples[result.sample]
        sample.data, sample.cached_tokens, sample.stream = result.data, result.cached_tokens, None
        if result.logprobs is not None:
            sample.data.logprobs = LazyLogprobs(self._tokenizer, result.logprobs)
        if result.prompt_scores is not None:
            request.prompt_scores = result.prompt_scores
        sample.finish(result.finish_reason, result.stop_reason)


def _unfinished_samples(request: Request) -> set[int]:
    return {index for index, sample in enumerate(request.samples) if sample.finish_reason is None}
