"""A call, and the values that it reads and makes. Values are numbered as the tape met them.

No call holds a shape, so that batches of every length share them.
"""

from enum import Enum
from math import prod
from typing import Any, NamedTuple

import torch

from relight.ir.op import Op


class Geometry(NamedTuple):
    """How a tensor views its storage."""

    size: torch.Size
    stride: tuple[int, ...]
    offset: Any
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return prod(self.size) * self.dtype.itemsize


class Read(NamedTuple):
    place: int  # among the call's arguments
    value: int
    view: int | None  # among the views of its tape. None for the tensor as it was made
    requires_grad: bool
    twin: int | None = None  # the place of an earlier argument that was the very same object


class Origin(Enum):
    RESULT = "the call returned it"
    SAVED = "the call made it for autograd alone"
    WRITTEN = "the call wrote it over an argument"
    SENT = "it has no bytes, and stands for the call's having talked to other ranks"


RESULT, SAVED, WRITTEN, SENT = Origin
NO_BYTES = Geometry(torch.Size([0]), (1,), 0, torch.uint8)


class Make(NamedTuple):
    origin: Origin
    place: int  # among the results, the saved tensors or the arguments
    value: int
    requires_grad: bool


class Call(NamedTuple):
    op: Op
    reads: tuple[Read, ...]
    makes: tuple[Make, ...]


class SavedAs(Enum):
    ARGUMENT = "the very tensor at that place, whose value a call has made"
    RESULT = "the call's one result"
    VIEW = "some view of that value, which a call has made"
    WEIGHT = "a view of the weight at that place, which autograd holds"
    HELD = "the weight at that place, or with no place autocast's copy of one"
    OTHER = "anything else"


class Saving(NamedTuple):
    """One tensor that a call had autograd save."""

    how: SavedAs
    which: int = -1


class Cause(NamedTuple):
    """Why a value is pinned."""

    module: str
    call: str
    reason: str


OUTSIDE = Cause("", "input", "it comes from outside the block")
