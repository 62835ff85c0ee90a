"""Lets a stretch's backward find its inputs as forward read them.

Autograd gives a saved tensor as it is when backward runs. That will not do here: a stretch saves
inputs that plain training would not have saved, so the model is free to overwrite them.
"""

from functools import partial
from typing import NamedTuple
from weakref import ref

from torch import Tensor, UntypedStorage

from relight.compat import private
from relight.compat.private import data_address, storage_users
from relight.ir.records import Geometry
from relight.replay.saved import Saved
from relight.replay.tape import Tape
from relight.trace.tracker import PINNED, Tracked, Tracker
from relight.values.arming import StorageRef, own_copy
from relight.values.snapshots import Snapshot
from relight.values.store import SavedStorage
from relight.values.views import geometry_of, view, view_storage
from relight.values.weights import Weight


class _Input(NamedTuple):
    saved: Saved
    storage: StorageRef
    tracked: Tracked
    as_read: Tracked
    calls_so_far: int


class SavedInputs:
    """Those of the stretches on one tape."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self._inputs: list[_Input] = []

    def handle_of_weight(self, weight: Weight, tensor: Tensor) -> Saved:
        tracker, saved = self._tracker, Saved()
        saved.tape = tracker.tape
        saved.detour = partial(_weight_as_read, weight, geometry_of(tensor), tracker.tape.name)
        return saved

    def add(self, saved: Saved, tensor: Tensor) -> None:
        """Notes a saved input, once the stretch's call is on the tape."""
        tracker, key = self._tracker, ref(tensor.untyped_storage())
        tracker.saved_inputs = [each for each in tracker.saved_inputs if each[1] is not saved]
        tracked = tracker.read(tensor)
        as_read = Tracked(tracked.state, tracked.value, tracked.geometry)
        self._inputs.append(_Input(saved, key, tracked, as_read, len(tracker.calls)))

    def settle(self) -> None:
        """Before the tape closes: guards each input against the writes that it has had, or may."""
        tracker, old = self._tracker, dict[int, Tracked]()
        tracker.look_before_freeing()
        tracker.exposed.clear()  # or they would seem to outlive the block
        for saved, key, now, as_read, calls_so_far in self._inputs:
            if (storage := key()) is not None:
                tracker.check(view_storage(storage, as_read.geometry))
            assert saved.geometry is not None
            if now.value != as_read.value:
                tracked = old.setdefault(as_read.value, as_read)
                tracked.saved = saved.storage = tracked.saved or SavedStorage()
                saved.counter = saved.detour = None
                tracker.storages[_key_of_no_storage()] = tracked
                tracker.saves.append((calls_so_far, tracked))
            elif as_read.state == PINNED:
                snapshot = tracker.store.snapshots[as_read.value]
                saved.detour = partial(_pinned_as_read, tracker.tape, snapshot, saved.geometry)
                saved.counter = None
            elif storage is not None and storage_users(storage) > (now.value in tracker.store.kept):
                held = own_copy(view_storage(storage, as_read.geometry))  # others may write it
                saved.detour = partial(view, held, saved.geometry)
                saved.counter = saved.storage = None
            if saved.storage is not None:
                saved.storage.is_lent = True
        self._inputs.clear()


def _key_of_no_storage() -> StorageRef:
    key = ref(storage := UntypedStorage())
    hash(key)  # a weak reference has a hash only if that was asked for in time
    del storage
    return key


def _weight_as_read(weight: Weight, geometry: Geometry, owner: str) -> Tensor:
    with private.without_torch_function():
        return view(weight.now(owner), geometry)


def _pinned_as_read(tape: Tape, snapshot: Snapshot, geometry: Geometry) -> Tensor | None:
    """Gives a pinned input as the stretch read it, if it was written after the block."""
    with private.without_torch_function():
        if (storage := snapshot.storage()) is None:
            return None
        tape.enter_backward()
        held, now = snapshot.brought_back(), view_storage(storage, geometry)
        return None if data_address(held) == data_address(now) else view(held, geometry)
