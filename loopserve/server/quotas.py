"""What open calls may hold together, and each call's share of it."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Self

from loopserve.server.responses import ApiError


@dataclass(eq=False)
class Quota:
    """Only the event loop changes `used`."""

    unit: str
    limit: int
    used: int = 0
    _sharers: Counter[Hashable] = field(default_factory=Counter)

    @property
    def call_limit(self) -> int:
        """One call may have half, so that it cannot shut out all others."""
        return self.limit // 2

    def check_room(self, amount: int) -> None:
        if self.used + amount > self.limit:
            message = f"the queue is full: {self.used} {self.unit} are open, and the limit is {self.limit}"
            raise ApiError(429, message, code="queue_full")

    @contextmanager
    def share(self, item: Hashable, amount: int) -> Iterator[None]:
        """Count `item` once, for as long as any call holds it."""
        if item not in self._sharers:
            self.check_room(amount)
            self.used += amount
        self._sharers[item] += 1
        try:
            yield
        finally:
            self._sharers[item] -= 1
            if not self._sharers[item]:
                del self._sharers[item]
                self.used -= amount


class Reservation:
    """One call's share of some quotas. Leaving the `with` block gives back what is left."""

    def __init__(self) -> None:
        self._held: dict[Quota, int] = defaultdict(int)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for quota, amount in self._held.items():
            quota.used -= amount
        self._held.clear()

    def take(self, quota: Quota, amount: int) -> None:
        quota.check_room(amount)
        self.overdraw(quota, amount)

    def overdraw(self, quota: Quota, amount: int) -> None:
        """Count what is already in memory, even past the limit."""
        quota.used += amount
        self._held[quota] += amount

    def release(self, quota: Quota, amount: int) -> None:
        """Releases at most what is held, since a call's samples may end after the call has."""
        amount = min(amount, self._held[quota])
        quota.used -= amount
        self._held[quota] -= amount
