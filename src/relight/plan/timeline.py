"""Memory over time, in terms of a trace's values, so that it can be read for any batch."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from operator import mul

Term = tuple[int, float]  # a value, and so many times its bytes


class Timeline:
    """Each amount grows with the size of one value. The highest point is where they add up most."""

    def __init__(self) -> None:
        self._values: list[int] = []
        self._factors: list[float] = []

    def add(self, terms: Iterable[Term]) -> None:
        for value, factor in terms:
            self._values.append(value)
            self._factors.append(factor)

    def take(self, values: Iterable[int]) -> None:
        self.add((value, 1) for value in values)

    def free(self, values: Iterable[int]) -> None:
        self.add((value, -1) for value in values)

    def peak(self, sizes: Sequence[int]) -> int:
        changes = map(mul, self._factors, map(sizes.__getitem__, self._values))
        return round(max(accumulate(changes, initial=0.0)))


def for_a_moment(terms: Sequence[Term]) -> list[Term]:
    return [*terms, *[(value, -factor) for value, factor in reversed(terms)]]
