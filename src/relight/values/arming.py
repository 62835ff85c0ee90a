"""Noticing any write to a storage.

A storage is *armed* by making it copy-on-write with no second owner. That costs no memory and
never moves the data, and the state ends as soon as anybody takes a pointer to write through:
an in-place call, `.data`, numpy, Triton or a C extension alike.
"""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any
from weakref import ReferenceType, ref

from torch import Tensor, UntypedStorage

from relight.compat.devices import device_of
from relight.compat.private import is_copy_on_write, lazy_clone
from relight.values.views import copy_of_storage

StorageRef = ReferenceType[UntypedStorage]


class Watch:
    """One unbroken stretch of time in which a storage is armed, and so holds the same bytes."""

    ended = False
    checksums: Mapping[Any, Any] = MappingProxyType({})  # of the parts that anybody has needed

    def holds(self, tensor: Tensor) -> bool:
        return not self.ended and is_copy_on_write(tensor)


watches: dict[StorageRef, Watch] = {}
_exposed: set[StorageRef] = set()


def exposed(storage: UntypedStorage) -> None:
    """Notes that somebody keeps a pointer to `storage`, so its writes can no longer be seen."""
    _exposed.add(ref(storage, _exposed.discard))


def is_exposed(key: StorageRef) -> bool:
    return key in _exposed


def watch(tensor: Tensor, key: StorageRef) -> Watch | None:
    """Arms its storage. None if a write could go unnoticed, as through numpy or shared memory."""
    found = watches.get(key)
    if found is not None and is_copy_on_write(tensor):
        return found
    if not can_watch(tensor, storage := tensor.untyped_storage()):
        return None
    made = watches[ref(storage, _end_watch)] = Watch()
    return made


def watch_again(tensor: Tensor, key: StorageRef, old: Watch) -> tuple[Watch | None, Tensor | None]:
    """Arms a storage that was written, and gives its new watch and a second owner of it."""
    old.ended = True
    try:
        twin = lazy_clone(tensor) if key().resizable() else None  # type: ignore[union-attr]
    except RuntimeError:
        twin = None
    if twin is None:
        watches.pop(key, None)
        return None, None
    made = watches[key] = Watch()  # under the old key, which ends it with the storage
    return made, twin


def can_watch(tensor: Tensor, storage: UntypedStorage) -> bool:
    """Arms the storage. False if an earlier pointer, such as numpy's, may write it unseen."""
    is_reachable = not storage.resizable() or (_exposed and ref(storage) in _exposed)
    return not is_reachable and (is_copy_on_write(tensor) or arm(tensor))


def _end_watch(key: StorageRef) -> None:
    if (found := watches.pop(key, None)) is not None:
        found.ended = True


def arm(tensor: Tensor) -> bool:
    """Arms a storage that may have been written. False if torch does not own it outright."""
    _end_watch(ref(tensor.untyped_storage()))
    try:
        rearm(tensor)
    except RuntimeError:
        return False
    return True


def rearm(tensor: Tensor) -> None:
    """Arms it again after a kernel that is known only to read it, so that its watch goes on."""
    lazy_clone(tensor.detach() if tensor.is_complex() else tensor)  # it has no complex derivative


def disarm(storage: UntypedStorage) -> None:
    """Ends the arming, since torch can neither resize an armed storage nor note a stream on it."""
    storage.data_ptr()


def disarm_all() -> None:
    for storage in [found for key in list(watches) if (found := key()) is not None]:
        disarm(storage)


def disarm_if_watched(tensor: Tensor) -> None:
    if ref(storage := tensor.untyped_storage()) in watches:
        disarm(storage)


def may_share(tensor: Tensor) -> bool:
    """Whether a second owner is safe here.

    The copy that a write then forces lands on the current device, by way of the null stream.
    """
    return device_of(tensor.device).is_on_default_stream()


def own_copy(tensor: Tensor) -> Tensor:
    """Gives the same values, in a tensor that the caller may overwrite."""
    return lazy_clone(tensor) if may_share(tensor) else copy_of_storage(tensor)
