"""A cache that is limited in bytes."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

T = TypeVar("T")


class SizedCache(Generic[T]):
    """Keeps the values that were used last, and finds any other that is still in use. Threads may share one."""

    def __init__(self, max_bytes: int, size: Callable[[T], int]) -> None:
        self._max_bytes, self._size = max_bytes, size
        self._recent: OrderedDict[Hashable, T] = OrderedDict()
        self._alive: WeakValueDictionary[Hashable, T] = WeakValueDictionary()
        self._being_made: dict[Hashable, Future[T]] = {}
        self._lock = threading.Lock()
        self.bytes = 0

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        """Of the threads that ask for a missing value at once, one makes it."""
        with self._lock:
            if (value := self._alive.get(key)) is not None:
                return self._keep(key, value)
            if (other := self._being_made.get(key)) is None:
                made = self._being_made[key] = Future()
        if other is not None:
            return other.result() if other.exception() is None else self.get(key, make)
        try:
            made.set_result(value := make())
        except BaseException:
            with self._lock:
                del self._being_made[key]
            made.set_exception(LookupError())  # those who wait try for themselves
            raise
        with self._lock:
            self._alive[key] = value
            del self._being_made[key]
            return self._keep(key, value)

    def _keep(self, key: Hashable, value: T) -> T:
        if key not in self._recent:
            self._recent[key] = value
            self.bytes += self._size(value)
        self._recent.move_to_end(key)
        while self.bytes > self._max_bytes and len(self._recent) > 1:
            self.bytes -= self._size(self._recent.popitem(last=False)[1])
        return value
