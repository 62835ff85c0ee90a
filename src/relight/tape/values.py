"""Holding one state of a storage that others can reach, whatever they do to it."""

from collections.abc import Callable
from typing import TYPE_CHECKING
from weakref import ReferenceType, WeakKeyDictionary, WeakValueDictionary, ref

from torch import Tensor, UntypedStorage

from relight._torch import data_address, is_copy_on_write, lazy_clone
from relight.tape import arming
from relight.tape.arming import StorageRef, disarm
from relight.tape.views import copy_of, copy_of_storage, geometry_of, host_bytes, same_bits, view

if TYPE_CHECKING:
    from relight.tape.tape import Tape

_SMALL_BYTES = 2**14


class Guard:
    """A tensor as it was when a tape read it, whatever happens to its storage afterwards."""

    def __init__(self, tensor: Tensor, storage: UntypedStorage, outside: bool = False) -> None:
        self.storage = ref(storage)
        self.tensor: Tensor | None = None  # None once dropped
        self.source: tuple[Tape, int] | None = None  # the tape and value that can rebuild it
        self.fetch: Callable[[], Tensor] | None = None  # or how it comes back from the host
        self.in_graph = tensor.grad_fn is not None
        # Running statistics and the like are copied outright, so that a write never moves them.
        self.is_small = outside and not self.in_graph and storage.nbytes() <= _SMALL_BYTES
        self.shares = not self.is_small and arming.may_share(tensor)
        # A batch cut from a large tensor does not bring all of that tensor into the step.
        is_cut = not (self.in_graph or self.is_small) and 2 * tensor.nbytes < storage.nbytes()
        self.watch = arming.watch(tensor, storage) if self.shares or not is_cut else None
        self.is_copy = self.watch is None
        if self.is_copy:
            self.tensor, self.shares, self.is_small = copy_of(tensor), False, False
        else:
            self.tensor = lazy_clone(tensor.detach()) if self.shares else copy_of_storage(tensor)
        self.geometry = geometry_of(self.tensor)
        whole = self.tensor.untyped_storage().nbytes()
        self.nbytes = whole if self.in_graph else min(whole, tensor.nbytes)

    def covers(self, tensor: Tensor) -> bool:
        if self.tensor is None:
            return False
        if self.is_copy or self.watch is None:
            return same_bits(self.tensor, tensor)
        if self.is_small:  # on a GPU another copy costs less than a comparison
            return tensor.is_cpu and host_bytes(self.tensor) == host_bytes(tensor)
        if self.shares:
            return data_address(tensor) == data_address(self.tensor)
        return self.watch.holds(tensor)

    def separate(self) -> None:
        """Before a write: copy now, on the right device and stream, and leave the data in place."""
        if self.shares and self.tensor is not None:
            self.tensor, self.shares = copy_of_storage(self.tensor), False

    def retake(self, tensor: Tensor) -> None:
        """Share `tensor`'s memory again, after a kernel that is known only to read it."""
        self.tensor = lazy_clone(view(tensor.detach(), self.geometry))

    def release(self) -> None:
        self.tensor, self.shares = None, False
        if not (self.is_copy or self.is_small) and (storage := self.storage()) is not None:
            disarm(storage)

    def __del__(self) -> None:
        # A guard whose storage was written has been replaced, and must leave the new one alone.
        if self.tensor is not None and _guards.get(self.storage, self) is self:
            self.release()


_guards: WeakValueDictionary[StorageRef, Guard] = WeakValueDictionary()
_exports: WeakKeyDictionary[UntypedStorage, tuple[ReferenceType["Tape"], int]] = WeakKeyDictionary()


def guard(tensor: Tensor, storage: UntypedStorage, outside: bool = False) -> Guard:
    """The guard of `tensor`'s present state. All tapes that read that state share it."""
    key = ref(storage)
    found = _guards.get(key)
    # A small guard's storage is armed only while a block reads it.
    if found and found.covers(tensor) and (not found.is_small or arming.watch(tensor, storage)):
        return found
    export = _exports.pop(storage, None)
    untouched = export is not None and is_copy_on_write(tensor)
    made = _guards[key] = Guard(tensor, storage, outside)
    if (
        export
        and untouched
        and made.in_graph
        and not made.is_copy
        and (tape := export[0]()) is not None
        and tape.calls
    ):
        made.source = tape, export[1]
        tape.feeds.append(ref(made))
    return made


def before_write(storage: UntypedStorage) -> None:
    """For a write that is seen coming."""
    if (found := _guards.get(ref(storage))) is not None:
        found.separate()
    disarm(storage)


def export(storage: UntypedStorage, tape: "Tape", value: int) -> None:
    """Note that `tape` can rebuild this armed storage, for the block that reads it next."""
    _exports[storage] = ref(tape), value
