"""A trial: one more run of an opaque call, on copies, to see whether it repeats."""

from collections.abc import Callable, Iterable, Sequence
from enum import Enum
from typing import Any, NamedTuple, TypeVar
from weakref import ref

import torch
from torch import Tensor

from relight.compat import allocations, generators, private
from relight.ir.records import Geometry
from relight.replay.executor import never_unpacked
from relight.values.arming import StorageRef
from relight.values.digests import is_marked, mark
from relight.values.kinds import writable
from relight.values.views import copy_of, geometry_of, same_bits

T = TypeVar("T")


class _Buffer(NamedTuple):
    storage: StorageRef
    geometry: Geometry
    device: torch.device


class Buffers:
    """The empty tensors that a call asks for, and of which it may leave a part as it finds it.

    A later run gets them marked. They are filled before it begins, because the call may make a
    stream of its own wait first, and whatever is queued after that races with its kernel.
    """

    def __init__(self) -> None:
        self._noted: dict[int, _Buffer] = {}  # by the order in which it asked

    def noting(self, func: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Makes the call, and notes the empty tensors that it asks for."""

        def note(_: object, make: Callable[[], Tensor]) -> Tensor:
            made = make()
            buffer = _Buffer(ref(made.untyped_storage()), geometry_of(made), made.device)
            self._noted[len(self._noted)] = buffer
            return made

        with allocations.supplied(note):
            result = func(*args, **kwargs)
        self._noted = {at: x for at, x in self._noted.items() if x.storage() is not None}
        return result

    def marked(self, func: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        ready = {
            at: mark(torch.empty_strided(size, stride, dtype=dtype, device=device))
            for at, (_, (size, stride, _, dtype), device) in self._noted.items()
        }
        turns = iter(range(max(ready, default=0) + 1))

        def give(size: Sequence[int], make: Callable[[], Tensor]) -> Tensor:
            found = ready.pop(next(turns, -1), None)
            return found if found is not None and found.shape == tuple(size) else make()

        with allocations.supplied(give):
            return func(*args, **kwargs)


class Trial:
    """Copies what a call may overwrite, so that it can be tried before or after the real one."""

    def __init__(
        self, tensors: Sequence[Tensor], copied: Iterable[Tensor], own: Sequence[torch.Generator]
    ) -> None:
        self._tensors = tensors
        self._copies = {id(each): copy_of(each.detach()) for each in copied}
        self._draws = generators.states_of(generators.generators_for([*tensors, *own], {}))

    def run(self, func: Callable[..., T]) -> T:
        given = {id(each): self._stand_in(each) for each in self._tensors}
        private.push_saved_hooks(lambda _: None, never_unpacked)
        try:
            return generators.rewound(self._draws, func, *[given[id(x)] for x in self._tensors])
        finally:
            private.pop_saved_hooks()

    def _stand_in(self, tensor: Tensor) -> Tensor:
        if (copy := self._copies.get(id(tensor))) is None:
            return tensor.detach().requires_grad_(tensor.requires_grad)
        return writable(copy) if tensor.requires_grad else copy

    def written(self) -> set[int]:
        """The ids of the tensors whose copies it has changed. The real call must not have run."""
        copies = self._copies
        return {id(x) for x in self._tensors if not same_bits(x, copies.get(id(x), x))}


class Likeness(Enum):
    SAME = "bit for bit"
    NEAR = "as sums in another order are"
    OTHER = "not even that"


def has_gaps(trial: Sequence[Tensor]) -> bool:
    return any(gaps is not None and bool(gaps.any()) for gaps in map(is_marked, trial))


def likeness_of(trial: Sequence[Tensor], real: Sequence[Tensor]) -> Likeness:
    found = {Likeness.OTHER} if len(trial) != len(real) else set(map(_likeness, trial, real))
    return next((each for each in reversed(Likeness) if each in found), Likeness.SAME)


def _likeness(trial: Tensor, real: Tensor) -> Likeness:
    if (trial.shape, trial.dtype) != (real.shape, real.dtype):
        return Likeness.OTHER
    if same_bits(trial, real):
        return Likeness.SAME
    trial, real = trial.detach(), real.detach()
    trial = trial if (gaps := is_marked(trial)) is None else real.where(gaps, trial)
    if not trial.is_floating_point():
        return Likeness.SAME if torch.equal(trial, real) else Likeness.OTHER
    order = 4 * torch.finfo(trial.dtype).eps
    dtype = torch.float64 if trial.dtype is torch.float64 else torch.float32
    trial, real = (each.to(dtype).nan_to_num(0, 1, -1) for each in (trial, real))
    distance, size = float((trial - real).norm()), float(trial.norm())
    return (
        Likeness.OTHER if distance > order * size else Likeness.NEAR if distance else Likeness.SAME
    )
