"""What a tape needs to know about a torch function. `ops.py` has the table."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from relight.ir.arguments import Spread, always
from relight.ir.flops import Constants, Sizes
from relight.ir.rowwise import RowRule

ArgumentTest = Callable[[tuple[Any, ...], dict[str, Any]], bool]


class Kind(Enum):
    PASS = "makes no value and writes none"
    ALIAS = "gives the same storage another place in the graph"
    REPOINT = "gives a tensor another storage"
    POINTWISE = "is priced in bytes, and no backend switch affects it"
    PRODUCT = "is a matrix product"
    ATTENTION = "is attention"
    CONVOLUTION = "is a convolution"
    OTHER = "is anything else that can be replayed"
    PINNED = "is never replayed"
    COLLECTIVE = "writes its arguments, perhaps later and from another thread"
    BACKWARD = "runs autograd"

    def __init__(self, _: str) -> None:
        self.replayable = self.name in ("POINTWISE", "PRODUCT", "ATTENTION", "CONVOLUTION", "OTHER")


class Backward(Enum):
    """The memory that a call's backward takes, besides the gradients that it gives."""

    PASSES_ON = "none, and it gives the very gradient that it got"
    SIMPLE = "none"
    DIVIDES = "none, unless the divisor wants a gradient too"
    SOFTMAX = "one temporary on a card, which multiplies the gradient by the result first"
    SCRATCH = "two temporaries"


class Argument(NamedTuple):
    place: int
    name: str = ""


class Summary(NamedTuple):
    """The figures of a call that stands for many, and makes them again in its own backward."""

    rounds: int  # in each of which it makes them for some of the rows
    flops: float = 0.0
    backward_flops: float = 0.0  # in plain training
    repeated_flops: float = 0.0  # of the forward, which its backward makes again
    moved_bytes: int = 0
    eager_bytes: int = 0  # that plain training moves for it
    calls: int = 0  # in one round
    scratch_bytes: int = 0  # of one round
    sum_bytes: int = 0  # in backward, for the weights' gradients
    plain_bytes: int = 0  # that plain training saves within those calls
    whole_bytes: int = 0  # that their backward takes in plain training


@dataclass(frozen=True, eq=False, slots=True)
class Op:
    name: str
    kind: Kind = Kind.OTHER
    reason: str = ""  # why its results are pinned
    pinned_if: ArgumentTest | None = None  # for that reason, though its kind is replayable
    on_tape: "Op | None" = None  # of a collective, if every rank can replay it
    is_foreign: bool = False  # a kernel with no rule, whose every replay is checked
    writes: tuple[Argument, ...] = ()  # that it may write
    writes_if: ArgumentTest = always
    pure: bool = False  # writes nothing but `writes`, even if it takes a mutable pointer
    raw: bool = False  # takes mutable pointers to all that it reads
    draws: bool = True  # may move a generator
    draws_by_shard: bool = False  # on a wrapper subclass, which may keep a generator of its own
    autocasts: bool = False  # autocast casts all its arguments down
    saves_first: bool = False  # all that it saves is ready before its kernel runs
    adds: ArgumentTest | None = None  # whether a GPU's threads add up its result in any order
    wobbles: bool = False  # they do, and it is of floats
    # Whether it names a place twice, so that any write may win. None if it cannot.
    names_twice: Callable[[tuple[Any, ...], dict[str, Any]], Tensor | None] | None = None
    permutes: bool = False  # its last result names each place along an axis once
    compares: bool = False  # its backward looks for the elements that equal its result
    rounds: bool = False  # to whole numbers
    lags: ArgumentTest | None = None  # whether it returns before a GPU has filled its result
    discrete: bool = False  # a rounding difference could flip its result
    regular: bool = False  # pure, works in no place, and its constants decide whether it draws
    spread: Callable[..., Spread] | None = None  # makes all its tensors positional
    is_view: ArgumentTest | None = None  # whether it only gives a view
    converts: bool = False  # it saves nothing, and gives a view where that will do
    leaves_gaps: bool = False  # may leave memory uninitialised
    # From the geometries of its inputs: that `requires_grad` does not choose its kernel.
    ignores_grad: Callable[[Sequence[Any]], bool] | None = None
    flops: Callable[[Sizes, torch.Size], float] | None = None
    priced_by: Callable[[Sequence[Any], dict[str, Any]], Constants] | None = None  # for `flops`
    backward: Backward = Backward.SCRATCH
    rows: RowRule | None = None  # unless it mixes them
    gradients: int | None = None  # in a compiled block: how many of its inputs get one
    summary: Summary | None = None

    def as_called(self, args: Sequence[Any], kwargs: dict[str, Any]) -> "Op":
        """Gives this op with the constants that its price depends on, which no trace holds."""
        return _with_constants(self, **self.priced_by(args, kwargs)) if self.priced_by else self

    def written(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Tensor]:
        """The tensors that a call says it writes. Arming finds the rest, but only afterwards."""
        writes = self.writes if self.writes_if(args, kwargs) else ()
        found = [args[place] if place < len(args) else kwargs.get(name) for place, name in writes]
        found += [kwargs.get("out"), args[0] if kwargs.get("inplace") else None]
        for item in found:
            for each in item if isinstance(item, list | tuple) else (item,):
                if isinstance(each, Tensor):
                    yield each


@lru_cache(maxsize=1024)
def wobbling(op: Op) -> Op:
    return op if op.wobbles else replace(op, wobbles=True)


@lru_cache(maxsize=1024)  # traces compare ops by identity
def _with_constants(op: Op, **constants: Any) -> Op:
    assert op.flops is not None
    return replace(op, flops=partial(op.flops, **constants), priced_by=None)
