"""Where a tensor's rows are, and how to take some of them."""

from math import prod
from typing import NamedTuple

import torch
from torch import Tensor


class Rows(NamedTuple):
    """An axis that reads as (outer, length, inner), as when batch and sequence are merged."""

    axis: int
    length: int
    outer: int = 1
    inner: int = 1

    def size_of_tile(self, size: torch.Size, count: int) -> torch.Size:
        """`size`, with only `count` rows."""
        own = self.outer * count * self.inner
        return torch.Size([*size[: self.axis], own, *size[self.axis + 1 :]])

    def window(self, whole: Tensor, rows: range) -> Tensor:
        """A view of these rows, with the axis in its three parts."""
        parts: Tensor = whole.unflatten(self.axis, (self.outer, self.length, self.inner))
        return parts.narrow(self.axis + 1, rows.start, len(rows))

    def read(self, whole: Tensor, rows: range) -> Tensor:
        return self.window(whole, rows).flatten(self.axis, self.axis + 2)

    def write(self, whole: Tensor, rows: range, tile: Tensor) -> None:
        window = self.window(whole, rows)
        window.copy_(tile.view(window.shape))

    def gradient_for(self, whole: Tensor) -> Tensor:
        return torch.empty_like(whole)

    def reshaped(self, size: torch.Size, other: torch.Size) -> "Rows | None":
        """The same rows once `size` is reshaped to `other`. None if they span two of its axes."""
        before = prod(size[: self.axis]) * self.outer
        for axis, extent in enumerate(other):
            outer, rest = divmod(before, prod(other[:axis]))
            if outer and not rest and extent % (outer * self.length) == 0:
                return Rows(axis, self.length, outer, extent // (outer * self.length))
        return None


class Picked:
    """Rows in any order, by their places among all axes but the last. Compared by identity."""

    def __init__(self, places: Tensor) -> None:
        self.places = places

    def read(self, whole: Tensor, rows: range) -> Tensor:
        """With no copy of the whole, which may be a slice of a teacher's logits."""
        places, parts = self.places[rows.start : rows.stop], list[Tensor]()
        if whole.is_contiguous():
            return whole.view(-1, whole.shape[-1])[places]
        for length in whole.shape[-2::-1]:
            parts, places = [places % length, *parts], places // length
        return whole[tuple(parts)]

    def write(self, whole: Tensor, rows: range, tile: Tensor) -> None:
        places = self.places[rows.start : rows.stop]
        whole.view(-1, whole.shape[-1]).index_add_(0, places, tile.to(whole.dtype))

    def gradient_for(self, whole: Tensor) -> Tensor:
        repeats = len(self.places) > prod(whole.shape[:-1])
        return whole.new_zeros(whole.shape, dtype=widened(whole.dtype) if repeats else None)


def widened(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def order_of(stride: tuple[int, ...]) -> list[int]:
    """The axes, from the one that is outermost in memory."""
    return sorted(range(len(stride)), key=lambda axis: -stride[axis])
