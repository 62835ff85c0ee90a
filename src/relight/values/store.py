"""The values of one tape. Each is in one place, and moves only through these methods."""

import threading
from collections.abc import Iterable, Mapping, Sequence, Set
from enum import Enum
from typing import Any
from weakref import ReferenceType, ref

from torch import Tensor, UntypedStorage

from relight.compat.private import storage_users
from relight.ir.records import Cause, Geometry
from relight.values import engines
from relight.values.arming import StorageRef, exposed, own_copy
from relight.values.checks import Doubt
from relight.values.digests import checksum_of, differ
from relight.values.host import HostCopy
from relight.values.snapshots import Snapshot, snapshot_of
from relight.values.views import view, view_storage
from relight.values.weights import Weight

_WRITTEN_UNSEEN = (
    "a tensor from outside was overwritten after the block had read it, through a pointer that was "
    "taken earlier. Give the block a clone of it."
)


class Place(Enum):
    WEIGHT = "weight"
    PINNED = "pinned"
    KEPT = "kept"
    ON_HOST = "on the host"
    DROPPED = "dropped"  # an input, which an earlier tape rebuilds
    NOWHERE = "replayed"


class SavedStorage:
    """Where autograd's saved tensors of one storage find it. It dies with the last of them."""

    tensor: Tensor | None = None
    geometry: Geometry | None = None
    value = -1
    is_ready = False  # replay has filled it for this backward, and there is nothing to check
    is_lent = False  # a stretch needs it as it was, whatever another backward does to it
    counter: Tensor | None = None  # of versions, for those that have none of their own
    on_host: HostCopy | None = None  # in place of a pinned tensor that no call has read
    original: StorageRef | None = None  # forward's own storage, if it outlived the block

    def fill(self, tensor: Tensor, geometry: Geometry) -> None:
        self.tensor, self.geometry = tensor, geometry

    def move_to_host(self, copy: HostCopy) -> None:
        self.tensor, self.on_host = None, copy

    def empty(self, original: StorageRef | None = None) -> None:
        self.tensor, self.original, self.is_ready = None, original or self.original, False


class Store:
    def __init__(self) -> None:
        self._kept: dict[int, Tensor] = {}
        self._snapshots: dict[int, Snapshot] = {}  # pinned values, and kept ones that others reach
        self._causes: dict[int, Cause] = {}
        self._weights: dict[int, Weight] = {}
        self._gathered: dict[int, Tensor] = {}
        self._on_host: dict[int, HostCopy] = {}
        self._checksums: dict[int, Any] = {}  # of the snapshots that arming does not prove
        self._saved: dict[int, ReferenceType[SavedStorage]] = {}
        self.kept: Mapping[int, Tensor] = self._kept
        self.snapshots: Mapping[int, Snapshot] = self._snapshots
        self.causes: Mapping[int, Cause] = self._causes  # of the pinned ones
        self.weights: Mapping[int, Weight] = self._weights
        self.add_weight = self._weights.__setitem__
        self.lock = threading.RLock()  # another device's backward may evict

    def place_of(self, value: int) -> Place:
        if (snapshot := self._snapshots.get(value)) is not None and snapshot.tensor is None:
            return Place.ON_HOST if snapshot.on_host else Place.DROPPED
        if value in self._causes:
            return Place.PINNED
        if snapshot is not None or value in self._kept:
            return Place.KEPT
        if value in self._on_host:
            return Place.ON_HOST
        return Place.WEIGHT if value in self._weights else Place.NOWHERE

    def optional(self) -> frozenset[int]:
        """The values that it holds and that could be replayed."""
        return frozenset([*self._kept, *[v for v in self._snapshots if v not in self._causes]])

    # While the tape is recorded.

    def keep(self, value: int, tensor: Tensor) -> None:
        self._kept[value] = tensor.detach()

    def keep_shared(self, value: int, storage: UntypedStorage) -> None:
        """Takes a snapshot of a kept value that outlives its block, where others can write it."""
        self._snapshots[value] = snapshot_of(self._kept.pop(value), storage)

    def pin(self, value: int, snapshot: Snapshot, cause: Cause) -> None:
        self._snapshots[value], self._causes[value] = snapshot, cause
        if snapshot.is_checked and snapshot.tensor is not None:
            self._checksums[value] = checksum_of(snapshot.tensor)

    def unpin(self, value: int) -> None:
        del self._snapshots[value], self._causes[value]

    def remove_weight(self, value: int) -> None:
        del self._weights[value]

    def add_saved(self, value: int, saved: SavedStorage) -> None:
        saved.value, self._saved[value] = value, ref(saved)

    def add_all_saved(self, by_value: Mapping[int, SavedStorage]) -> None:
        """Adds saved tensors that know their values already."""
        self._saved.update(zip(by_value, map(ref, by_value.values()), strict=True))

    # When memory is short.

    def drop(self, values: Iterable[int]) -> None:
        """Lets go of values that could be replayed."""
        with self.lock:
            for value in list(values):
                if self._kept.pop(value, None) is None and value not in self._causes:
                    self._snapshots.pop(value, None)

    def drop_input(self, value: int, on_host: HostCopy | None = None) -> None:
        """Lets go of an input that an earlier tape can rebuild, or of a pin that is on the host."""
        with self.lock:
            snapshot = self._snapshots[value]
            if saved := self.saved(value):
                saved.empty(snapshot.storage)
            snapshot.move_to_host(on_host) if on_host else snapshot.release()

    def holds_alone(self, value: int) -> bool:
        """Whether to let go of this snapshot would free its memory, and lose nothing else."""
        snapshot, saved = self._snapshots[value], self.saved(value)
        original, own = snapshot.storage(), saved.tensor if saved else None
        if (
            snapshot.tensor is None
            or snapshot.is_small
            or (own is not None and not snapshot.shares)
        ):
            return False
        if original is None or not snapshot.shares:
            return True
        return storage_users(original) == 1 and own is not None and snapshot.covers(own)

    def move_to_host(self, value: int, copy: HostCopy) -> None:
        self._on_host[value] = copy
        del self._kept[value]

    def on_host(self) -> list[HostCopy]:
        inputs = [each.on_host for each in self._snapshots.values() if each.on_host]
        return [*inputs, *self._on_host.values()]

    # In backward.

    def bring_back(self, geometries: Sequence[Geometry]) -> None:
        for value, each in self._on_host.items():
            self._kept[value] = view(each.fetch(), geometries[value])
        self._on_host.clear()

    def gather(self, fetched: list[Any], geometries: Sequence[Geometry]) -> None:
        read = {value: each.parameter for value, each in self._weights.items() if each.sharded}
        if fetched or read:
            whole = engines.gather(fetched, list(read.values()))
            for value, parameter in read.items():
                self._gathered[value] = view(whole[id(parameter)], geometries[value])

    def read(self, value: int, owner: str) -> Tensor:
        """A value that is held, for replay to read. `owner` names the block, for errors."""
        if (tensor := self._kept.get(value)) is not None:
            return tensor
        if (snapshot := self._snapshots.get(value)) is not None:
            tensor = snapshot.brought_back()
            # Forward could not tell whether a call wrote such a value, so replay has to assume it.
            return own_copy(tensor) if snapshot.is_copy else tensor
        weight = self._weights[value]
        if not weight.sharded:
            return weight.now(owner)
        if not weight.is_untouched():
            raise weight.changed(owner)
        return self._gathered[value]

    def check(self, value: int, doubts: list[Doubt]) -> None:
        """Adds the doubt whether a pin that arming cannot prove has been written since forward."""
        snapshot = self._snapshots.get(value)
        if value in self._checksums and snapshot and snapshot.tensor is not None:
            is_written = differ(self._checksums[value], checksum_of(snapshot.tensor))
            if is_written is True and (storage := snapshot.storage()) is not None:
                exposed(storage)
            doubts.append(Doubt(is_written, _WRITTEN_UNSEEN))

    def saved(self, value: int) -> SavedStorage | None:
        found = self._saved.get(value)
        return found() if found else None

    def unfilled(
        self, geometries: Sequence[Geometry], values: Iterable[int] | None = None
    ) -> dict[int, SavedStorage]:
        """Gives the saved storages, of `values` or of all, that autograd still waits for."""
        found, every = {}, self._saved
        for value in every if values is None else every.keys() & values:
            if (saved := every[value]()) is None or saved.tensor is not None:
                continue
            if saved.original is None or (storage := saved.original()) is None:
                found[value] = saved
            else:  # plain autograd would read this storage as it is now, so do the same
                saved.fill(view_storage(storage, geometries[value]), geometries[value])
        return found

    def hand_over(self, still_read: Set[int], still_wanted: Set[int]) -> dict[int, Tensor]:
        """Gives up what no later replay reads, so that backward frees it as it goes."""
        given = {value: self._kept.pop(value) for value in self._kept.keys() - still_read}
        # What autograd is handed now must not be emptied when this backward ends.
        self._saved = {value: self._saved[value] for value in still_wanted}
        if not still_wanted:
            self._snapshots.clear()
        return given

    def end_backward(self, replayed: Iterable[int]) -> None:
        """Lets go of all that another backward could get again."""
        self._gathered.clear()
        for value in replayed:
            if saved := self.saved(value):
                saved.empty()

    def wanted(self) -> Set[int]:
        return self._saved.keys()
