"""Row-wise calls that a block has made, and that have not been computed yet."""

from collections import Counter
from collections.abc import Callable, Container, Iterable, MutableMapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor

from relight.compat import settings
from relight.compat.private import is_copy_on_write
from relight.errors import ReplayError
from relight.rows.tiles.operation import Operation, Outline, as_tuple, outline_of, put_in


class Given:
    """A real tensor that a pending call reads."""

    def __init__(self, tensor: Tensor, alias: Tensor | None, is_armed: bool) -> None:
        self.tensor, self.alias, self.outline = tensor, alias, outline_of(tensor)
        self._version, self._is_armed = tensor._version, is_armed

    def unwatch(self) -> None:
        """The end of a block disarms it. A lazy tensor that is left then has only its version."""
        self._is_armed = False

    def checked(self) -> Tensor:
        """Each write that torch shows comes after the pending calls are computed. Others raise."""
        tensor = self.tensor
        if tensor._version != self._version or (self._is_armed and not is_copy_on_write(tensor)):
            raise unseen_write()
        return tensor


def unseen_write() -> ReplayError:
    return ReplayError(
        "relight: code that Python does not see, such as a C++ extension, may have "
        "written a tensor whose work tile=True had put off. Call that code through a "
        "torch.autograd.Function, or turn tile off."
    )


@dataclass(eq=False, slots=True)
class Pending:
    operation: Operation
    reads: tuple["Value", ...]
    module: str
    objects: Sequence[Any] = ()
    caches_casts: bool = field(default_factory=torch.is_autocast_cache_enabled)
    number: int = field(default_factory=count().__next__)

    @property
    def results(self) -> list["Result"]:
        return [Result(self, place) for place in range(len(self.operation.results))]


class Result(NamedTuple):
    call: Pending
    place: int

    @property
    def outline(self) -> Outline:
        return self.call.operation.results[self.place]


Value = Given | Result
Caller = Callable[[Pending, tuple[Any, ...], dict[str, Any]], Any]


def calls_behind(wanted: Iterable[Pending], stops: Container[Pending] = ()) -> list[Pending]:
    """`wanted` and the calls that lead to them, in the block's order, back to any of `stops`."""
    found, waiting = set(wanted), list(wanted)
    while waiting:
        for read in waiting.pop().reads:
            if isinstance(read, Result) and read.call not in found and read.call not in stops:
                found.add(read.call)
                waiting.append(read.call)
    return sorted(found, key=lambda call: call.number)


def real_of(value: Value, real: MutableMapping[Value, Tensor]) -> Tensor:
    return value.checked() if isinstance(value, Given) and value not in real else real[value]


def run_whole(
    calls: Sequence[Pending],
    wanted: Container[Pending],
    real: MutableMapping[Value, Tensor],
    caller: Caller = lambda call, args, kwargs: call.operation.template.func(*args, **kwargs),
) -> None:
    """Makes the calls as the block would have, and leaves the results of `wanted` in `real`."""
    inner = {value for call in calls if call not in wanted for value in call.results}
    uses = Counter(read for call in calls for read in call.reads)
    with settings.LOCK, settings.Switcher() as switcher, settings.autocast_scope():
        for call in calls:
            _, args, kwargs = call.operation.template
            tensors = [*[real_of(read, real) for read in call.reads], *call.objects]
            switcher.set(call.operation.settings)
            torch.set_autocast_cache_enabled(call.caches_casts)
            results = as_tuple(caller(call, put_in(args, tensors), put_in(kwargs, tensors)))
            real.update(zip(call.results, results, strict=True))
            del tensors, results
            uses.subtract(call.reads)
            for value in (*call.reads, *call.results):
                if value in inner and not uses[value]:
                    real.pop(value, None)
