"""A bounded cache."""

from threading import Lock
from typing import Generic, TypeVar

T = TypeVar("T")


class Cache(Generic[T]):
    """Forgets its oldest entries once their weights add up to more than `capacity`."""

    def __init__(self, capacity: int) -> None:
        self._room = capacity
        self._items: dict[object, T] = {}
        self._weights: dict[object, int] = {}
        self._lock = Lock()
        self.get = self._items.get

    def __len__(self) -> int:
        return len(self._items)

    def put(self, key: object, item: T, weight: int = 1) -> T:
        with self._lock:
            self._room += self._weights.pop(key, 0) - weight
            while self._room < 0 and self._weights:
                oldest = next(iter(self._weights))
                self._room += self._weights.pop(oldest)
                del self._items[oldest]
            self._items[key], self._weights[key] = item, weight
        return item
