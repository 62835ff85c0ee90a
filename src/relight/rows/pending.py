"""Row-wise calls that have been made, and not computed yet."""

from collections import Counter
from collections.abc import Callable, Container, Iterable, MutableMapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor

from relight.compat import settings
from relight.rows.operation import Operation, Outline, as_tuple
from relight.values.kinds import fill


class Given:
    """A real tensor that a pending call reads."""

    tensor: Tensor  # where its gradient goes
    outline: Outline

    def checked(self) -> Tensor:
        """In the graph, with the values that it had when the call was made. Or it raises."""
        raise NotImplementedError


@dataclass(eq=False, slots=True)
class Pending:
    operation: Operation
    reads: tuple["Value", ...]
    module: str = ""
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


def calls_behind(
    wanted: Iterable[Pending], stops: Callable[[Result], bool] = lambda _: False
) -> list[Pending]:
    """`wanted` and the calls that lead to them, in the order of their making."""
    found, waiting = set(wanted), list(wanted)
    while waiting:
        for read in waiting.pop().reads:
            if isinstance(read, Result) and read.call not in found and not stops(read):
                found.add(read.call)
                waiting.append(read.call)
    return sorted(found, key=lambda call: call.number)


def given_to(calls: Iterable[Pending]) -> list[Given]:
    return list({x: None for call in calls for x in call.reads if isinstance(x, Given)})


def trained_by(value: Result) -> list[Given]:
    """Lists the inputs that the gradient of `value` reaches."""
    calls = calls_behind([value.call], lambda read: not read.outline.requires_grad)
    return [x for x in given_to(calls) if x.outline.requires_grad and value.outline.requires_grad]


def real_of(value: Value, real: MutableMapping[Value, Tensor]) -> Tensor:
    return value.checked() if isinstance(value, Given) and value not in real else real[value]


def run_whole(
    calls: Sequence[Pending],
    wanted: Container[Pending],
    real: MutableMapping[Value, Tensor],
    caller: Caller = lambda call, args, kwargs: call.operation.template.func(*args, **kwargs),
) -> None:
    """Makes the calls as plain training would, and leaves the results of `wanted` in `real`."""
    inner = {value for call in calls if call not in wanted for value in call.results}
    uses = Counter(read for call in calls for read in call.reads)
    with settings.LOCK, settings.Switcher() as switcher, settings.autocast_scope():
        for call in calls:
            args, kwargs = call.operation.template.args, call.operation.template.kwargs
            tensors = [*[real_of(read, real) for read in call.reads], *call.objects]
            switcher.set(call.operation.settings)
            torch.set_autocast_cache_enabled(call.caches_casts)
            results = as_tuple(caller(call, fill(args, tensors), fill(kwargs, tensors)))
            real.update(zip(call.results, results, strict=True))
            del tensors, results
            uses.subtract(call.reads)
            for value in (*call.reads, *call.results):
                if value in inner and not uses[value]:
                    real.pop(value, None)
