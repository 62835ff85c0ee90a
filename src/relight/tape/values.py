"""Holding one state of one storage, and viewing it again.

A storage is *armed* by making it copy-on-write with no second owner. That costs no memory and
never moves the data, and the state ends as soon as anybody takes a pointer to write through:
an in-place call, `.data`, numpy, Triton or a C extension alike.
"""

import ctypes
from collections.abc import Callable
from typing import TYPE_CHECKING, Any
from weakref import ReferenceType, WeakKeyDictionary, WeakValueDictionary, ref

import torch
from torch import Tensor, UntypedStorage

from relight._torch import data_address, is_copy_on_write, lazy_clone
from relight.tape.layout import Geometry

if TYPE_CHECKING:
    from relight.tape.tape import Tape

StorageRef = ReferenceType[UntypedStorage]

_SMALL_BYTES = 2**14


def geometry_of(tensor: Tensor) -> Geometry:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype


def view(base: Tensor, geometry: Geometry) -> Tensor:
    size, stride, offset, dtype = geometry
    if dtype is base.dtype:
        return base.as_strided(size, stride, offset)
    return view_storage(base.untyped_storage(), geometry)


def view_storage(storage: UntypedStorage, geometry: Geometry) -> Tensor:
    size, stride, offset, dtype = geometry
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, size, stride)


def arm(tensor: Tensor) -> bool:
    """False for memory that torch does not own outright, such as numpy's or shared memory."""
    try:
        lazy_clone(tensor)
    except RuntimeError:
        return False
    return True


def _can_watch(tensor: Tensor, storage: UntypedStorage) -> bool:
    # A numpy array may point into a storage that is not resizable, and write unnoticed.
    return storage.resizable() and arm(tensor)


def disarm(storage: UntypedStorage) -> None:
    """torch cannot resize an armed storage, nor note a stream on it."""
    storage.data_ptr()


def as_bytes(tensor: Tensor) -> Tensor:
    """All of `tensor`'s storage."""
    storage = tensor.untyped_storage()
    return view_storage(storage, (torch.Size([storage.nbytes()]), (1,), 0, torch.uint8))


def _host_bytes(tensor: Tensor) -> bytes:
    return ctypes.string_at(data_address(tensor), tensor.untyped_storage().nbytes())


def copy_of(tensor: Tensor) -> Tensor:
    """A real copy with the same strides, of no more memory than `tensor` spans."""
    return _span(tensor).clone().as_strided(tensor.shape, tensor.stride(), 0)


def same_bits(one: Tensor, other: Tensor) -> bool:
    if (one.shape, one.stride(), one.dtype) != (other.shape, other.stride(), other.dtype):
        return False
    return torch.equal(_span(one).view(torch.uint8), _span(other).view(torch.uint8))


def _span(tensor: Tensor) -> Tensor:
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.detach().as_strided((last + 1 if tensor.numel() else 0,), (1,))


class Guard:
    """A tensor as it was when a tape read it, whatever happens to its storage afterwards."""

    def __init__(self, tensor: Tensor, storage: UntypedStorage, outside: bool = False) -> None:
        self.storage = ref(storage)
        self.tensor: Tensor | None = None  # None once dropped
        self.source: tuple[Tape, int] | None = None  # the tape and value that can rebuild it
        self.fetch: Callable[[], Tensor] | None = None  # or how it comes back from the host
        self.in_graph = tensor.grad_fn is not None
        self.is_copy = not _can_watch(tensor, storage)
        # Running statistics and the like are copied outright, so that a write never moves them.
        is_state = outside and not (self.is_copy or self.in_graph)
        self.is_small = is_state and storage.nbytes() <= _SMALL_BYTES
        self.tensor = copy_of(tensor) if self.is_copy else lazy_clone(tensor.detach())
        if self.is_small:
            disarm(self.tensor.untyped_storage())
        self.geometry = geometry_of(self.tensor)
        # A batch cut from a large tensor does not bring all of that tensor into the step.
        whole = self.tensor.untyped_storage().nbytes()
        self.nbytes = whole if self.in_graph else min(whole, tensor.nbytes)

    def covers(self, tensor: Tensor) -> bool:
        if self.tensor is None:
            return False
        if self.is_copy:
            return same_bits(self.tensor, tensor)
        if self.is_small:  # on a GPU another copy costs less than a comparison
            return tensor.is_cpu and _host_bytes(self.tensor) == _host_bytes(tensor)
        return data_address(tensor) == data_address(self.tensor)

    def retake(self, tensor: Tensor) -> None:
        """Share `tensor`'s memory again, after a kernel that is known only to read it."""
        self.tensor = lazy_clone(view(tensor.detach(), self.geometry))

    def release(self) -> None:
        self.tensor = None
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
    if found and found.covers(tensor) and (not found.is_small or _can_watch(tensor, storage)):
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


def export(storage: UntypedStorage, tape: "Tape", value: int) -> None:
    """Note that `tape` can rebuild this armed storage, for the block that reads it next."""
    _exports[storage] = ref(tape), value


class Weight:
    """A parameter, which is never copied: a changed one is an error, as in plain autograd."""

    __slots__ = ("is_copy", "parameter", "sharded", "tensor", "version")

    def __init__(self, parameter: Any, tensor: Tensor, sharded: bool) -> None:
        self.parameter = parameter
        self.is_copy = False
        try:
            self.version: int | None = parameter._version
        except RuntimeError:  # it was made in inference mode
            self.version = None
        self.sharded = sharded
        # An engine frees a sharded weight by swapping `.data`, so nothing may hold its storage.
        self.tensor = None if sharded else tensor.detach()

    def changed(self) -> bool:
        return self.version is not None and self.version != self.parameter._version

    def preserve(self) -> None:
        """Take a copy after all: a block is about to write this weight, as a codebook's update."""
        if self.tensor is not None and self.version is not None and not self.changed():
            whole = self.tensor.untyped_storage().clone()
            self.tensor, self.version = view_storage(whole, geometry_of(self.tensor)), None
            self.is_copy = True
