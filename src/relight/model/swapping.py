"""Noticing, on the first step, that weights are fetched for each block."""

from torch import Tensor, nn

from relight.budget.books import Books
from relight.compat import private
from relight.values.kinds import is_dense


class SwapWatch:
    def __init__(self, books: Books) -> None:
        self._books = books
        self._places: dict[int, int] = {}  # of the weights, when the first step began

    def step_begins(self) -> None:
        is_first = self._books.logbook.steps == 1
        weights = self._books.inventory.parameters() if is_first else ()
        self._places = {id(each): _place_of(each) for each in weights}

    def look_at(self, block: nn.Module) -> None:
        """Notes if this block's weights have moved, perhaps into an earlier block's place."""
        if self._places:
            places = ((self._places.get(id(p)), _place_of(p)) for p in block.parameters())
            self._books.lessons.weights_move |= any(then and then != now for then, now in places)


def _place_of(weight: Tensor) -> int:
    with private.without_torch_function():
        return private.data_address(weight) if is_dense(weight) else 0
