"""Holding one state of a storage that others can reach, whatever they do to it."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol
from weakref import ReferenceType, WeakKeyDictionary, WeakSet, WeakValueDictionary, ref

import torch
from torch import Tensor, UntypedStorage

from relight.compat.devices import device_of
from relight.compat.private import data_address, is_copy_on_write, is_held_by_cpp, lazy_clone
from relight.values import arming
from relight.values.arming import StorageRef, disarm
from relight.values.host import HostCopy
from relight.values.views import (
    as_bytes,
    copy_of,
    copy_of_storage,
    geometry_of,
    host_bytes,
    same_bits,
    view,
)

_SMALL_BYTES = 2**14


class Source(Protocol):
    """A tape that can make its outputs again."""

    depth: int  # how many tapes lie before it in a chain of such

    def feed(self, snapshot: "Snapshot") -> bool:
        """Takes on a later tape's input, unless it is too late for that."""

    def rebuild(self) -> None:
        """Brings back all inputs that it has taken on, and that were dropped."""

    def inputs(self) -> Iterable["Snapshot"]: ...

    def weights_have_stayed(self) -> bool: ...


class Snapshot:
    """A tensor as it was when a tape read it, whatever happens to its storage afterwards."""

    def __init__(self, tensor: Tensor, storage: UntypedStorage, outside: bool = False) -> None:
        self.storage = ref(storage)
        self.tensor: Tensor | None = None  # None while it is dropped or on the host
        self.source: Source | None = None
        self.value_in_source = -1
        self.on_host: HostCopy | None = None
        self.in_graph = tensor.grad_fn is not None
        # Running statistics and the like are copied outright, so that a write never moves them.
        self.is_small = outside and not self.in_graph and storage.nbytes() <= _SMALL_BYTES
        # Whoever takes a pointer to shared memory gets a copy. On a card that is queued too late
        # for a stream that has waited already, as NCCL's has. So an activation is copied now.
        is_open = self.in_graph and device_of(tensor.device).is_card
        self.shares = not (self.is_small or is_open) and arming.may_share(tensor)
        # Arming shows no write through a pointer that was taken earlier: as in another step.
        self.is_checked = self.shares and storage in _met
        _met.add(storage)
        # A batch cut from a large tensor does not bring all of that tensor into the step.
        is_cut = not (self.in_graph or self.is_small) and 2 * tensor.nbytes < storage.nbytes()
        self.watch = None
        if self.shares or self.is_small:
            self.is_copy = not arming.can_watch(tensor, storage)
        else:
            self.watch = None if is_cut else arming.watch(tensor, self.storage)
            self.is_copy = self.watch is None
        if outside and tensor.is_cpu and _may_be_exported(tensor):
            self.is_copy = True
        if self.is_copy:
            self.is_checked = False
            self.tensor, self.shares, self.is_small = copy_of(tensor), False, False
        else:
            self.tensor = lazy_clone(tensor.detach()) if self.shares else copy_of_storage(tensor)
        self.geometry = geometry_of(self.tensor)
        whole = self.tensor.untyped_storage().nbytes()
        self.nbytes = whole if self.in_graph else min(whole, tensor.nbytes)

    def covers(self, tensor: Tensor) -> bool:
        if self.tensor is None:
            return False
        if self.is_copy:
            return same_bits(self.tensor, tensor)
        if self.is_small:  # on a GPU another copy costs less than a comparison
            return tensor.is_cpu and host_bytes(self.tensor) == host_bytes(tensor)
        if self.shares:
            is_shared = data_address(tensor) == data_address(self.tensor)
            return is_shared and not arming.is_exposed(self.storage)
        return self.watch is not None and self.watch.holds(tensor)

    def separate(self) -> None:
        """Copies now, on the right device and stream, so that a write leaves the data in place."""
        if self.shares and self.tensor is not None:
            self.tensor, self.shares = copy_of_storage(self.tensor), False

    def restore(self, tensor: Tensor) -> None:
        """Takes back its values, which were rebuilt or have come from the host."""
        self.tensor, self.is_copy = view(tensor, self.geometry), True

    def brought_back(self) -> Tensor:
        """Its tensor, rebuilt or fetched if that has left memory."""
        if self.tensor is None and self.source:
            self.source.rebuild()
        elif self.tensor is None and self.on_host:
            self.restore(self.on_host.fetch())
            self.on_host = None
        assert self.tensor is not None
        return self.tensor

    def retake(self, tensor: Tensor) -> None:
        """Shares `tensor`'s memory again, after a kernel that is known only to read it."""
        self.tensor = lazy_clone(view(tensor.detach(), self.geometry))

    def rejoin(self, tensor: Tensor) -> bool:
        """Shares memory with `tensor` again, if the pointer that parted them has only read."""
        if not self.shares or self.tensor is None:
            return False
        is_same = torch.equal(as_bytes(self.tensor), as_bytes(tensor))
        if is_same := is_same and arming.can_watch(tensor, tensor.untyped_storage()):
            self.retake(tensor)
        return is_same

    def move_to_host(self, copy: HostCopy) -> None:
        self.on_host, self.source, self.is_checked = copy, None, False
        self.release()

    def release(self) -> None:
        self.tensor, self.shares = None, False
        if not (self.is_copy or self.is_small) and (storage := self.storage()) is not None:
            disarm(storage)

    def __del__(self) -> None:
        # A snapshot whose storage was written has been replaced, and must leave the new one alone.
        if self.tensor is not None and _snapshots.get(self.storage, self) is self:
            self.release()


def _may_be_exported(tensor: Tensor) -> bool:
    """Whether DLPack may hold `tensor`, from before relight was there to see that."""
    is_constant = not tensor.requires_grad and tensor._base is None
    return is_constant and is_held_by_cpp(tensor)


_met: WeakSet[UntypedStorage] = WeakSet()
_snapshots: WeakValueDictionary[StorageRef, Snapshot] = WeakValueDictionary()
_exports: WeakKeyDictionary[UntypedStorage, "_Export"] = WeakKeyDictionary()


class _Export(NamedTuple):
    source: ReferenceType[Source]
    value: int


def has_no_pointers(storage: UntypedStorage) -> None:
    """Notes that our own kernels have moved this storage, so no old pointer can write it."""
    _met.discard(storage)


def snapshot_of(tensor: Tensor, storage: UntypedStorage, outside: bool = False) -> Snapshot:
    """The snapshot of `tensor`'s present state. All tapes that read that state share it."""
    key = ref(storage)
    found = _snapshots.get(key)
    # A small snapshot's storage is armed only while a block reads it.
    if found and found.covers(tensor) and (not found.is_small or arming.can_watch(tensor, storage)):
        return found
    export = _exports.pop(storage, None)
    untouched = export is not None and is_copy_on_write(tensor)
    made = _snapshots[key] = Snapshot(tensor, storage, outside)
    source = (
        export.source() if export and untouched and made.in_graph and not made.is_copy else None
    )
    if export and source is not None and source.feed(made):
        made.source, made.value_in_source = source, export.value
    return made


def before_write(storage: UntypedStorage) -> None:
    """Gives any snapshot of `storage` a copy of its own, before a write that is seen coming."""
    if (found := _snapshots.get(ref(storage))) is not None:
        found.separate()
    disarm(storage)


def export(storage: UntypedStorage, source: Source, value: int) -> None:
    """Notes that `source` can rebuild this armed storage, for the block that reads it next."""
    _exports[storage] = _Export(ref(source), value)
