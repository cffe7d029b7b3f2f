"""What open calls may hold together, and each call's share of it."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Self

from loopserve.server.responses import ApiError


@dataclass(eq=False)
class Quota:
    """Only the event loop changes `used`."""

    unit: str
    limit: int
    used: int = 0

    @property
    def call_limit(self) -> int:
        """One call may have half, so that it cannot shut out all others."""
        return self.limit // 2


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
        if quota.used + amount > quota.limit:
            message = f"the queue is full: {quota.used} {quota.unit} are open, and the limit is {quota.limit}"
            raise ApiError(429, message, code="queue_full")
        self.overdraw(quota, amount)

    def overdraw(self, quota: Quota, amount: int) -> None:
        """Count what is already in memory, even past the limit."""
        quota.used += amount
        self._held[quota] += amount

    def release(self, quota: Quota, amount: int) -> None:
        """Never more than is held, since a call's samples may end after the call has."""
        amount = min(amount, self._held[quota])
        quota.used -= amount
        self._held[quota] -= amount
