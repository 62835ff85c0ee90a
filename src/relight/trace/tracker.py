"""While a block runs: which value each storage holds."""

from collections.abc import Callable
from typing import Any
from weakref import ref

import torch
from torch import Tensor
from torch.nn import Parameter

from relight.compat.private import is_copy_on_write, lazy_clone, storage_users, version_counter
from relight.ir.op import Op
from relight.ir.ops import HANDED_OUT
from relight.ir.records import NO_BYTES, OUTSIDE, SENT, Call, Cause, Geometry, Make
from relight.ir.trace import Unsure
from relight.replay.audit import Audit
from relight.replay.saved import Saved
from relight.replay.tape import Tape, live_weights
from relight.trace.request import Request
from relight.values import engines
from relight.values.arming import StorageRef, arm
from relight.values.kinds import is_dense
from relight.values.snapshots import before_write, snapshot_of
from relight.values.store import SavedStorage
from relight.values.views import geometry_of, view_storage
from relight.values.weights import Weight, is_weight, parameter_of, span_of

# MADE: by a replayable call, and armed. PINNED: as it was. UNKNOWN: pinned when it is next read.
MADE, PINNED, UNKNOWN, WEIGHT = range(4)

_MOST_EXPOSED = 32

UNSEEN = "it was written, or its memory was handed out, where torch cannot see"


def _no_result() -> None:
    return None


class Tracked:
    """What a tape knows of one storage: which value it holds, and how far to trust that."""

    __slots__ = (
        "cause",
        "geometry",
        "is_untouched",
        "result",
        "saved",
        "state",
        "value",
        "version",
    )

    version: int  # of `result`

    def __init__(self, state: int, value: int, geometry: Any, cause: Any = None) -> None:
        self.state = state
        self.value = value
        self.geometry: Geometry = geometry
        self.cause: Cause = cause
        self.saved: SavedStorage | None = None
        # As a call made it, with no alias: its saved tensors need no version counter so far.
        self.is_untouched = state == MADE
        self.result: Callable[[], Any] = _no_result  # the very object that a call gave

    def forget_result(self) -> None:
        self.result = _no_result

    def touch(self, tensor: Tensor | None) -> None:
        """Starts watching the version of this storage, which may be written from now on."""
        if self.is_untouched and self.saved is not None and self.saved.counter is None:
            result = self.result()
            if (tensor := tensor if result is None else result) is not None:
                self.saved.counter = version_counter(tensor)
        self.is_untouched = False


_NO_VALUE = Tracked(UNKNOWN, -1, None)


class Tracker:
    """Numbers the values of one tape. It holds storages weakly: the block frees them as ever."""

    def __init__(self, request: Request, device: torch.device) -> None:
        self.request = request
        self.tape = Tape(request.name, device)
        if request.audits:
            self.tape.audit = Audit(request.like_audits, self.tape.findings)
        self.store = self.tape.store
        self.storages: dict[StorageRef, Tracked] = {}
        self.results: dict[int, Tracked] = {}  # by the id of a result, which spares looking at it
        self.sizes: list[int] = []
        self.geometries: list[Geometry] = []
        self.views: list[Geometry] = []
        self.calls: list[Call] = []
        self.written_calls: list[int] = []  # the places of those that no follower took
        self.has_new_figures = False  # a shape or a constant is not as in the example
        self.from_below: set[int] = set()  # the places of those that C++ may have made
        self.breaks: set[int] = set()  # so many calls in, something else needed the tracker
        self.permutations: dict[int, tuple[Any, int, int]] = {}  # by id: itself, version, value
        self.unsure = Unsure()
        self.sent: set[int] = set()  # the values that stand for collectives
        self.late_saves: list[tuple[int, Callable[[], Any]]] = []  # after so many of those
        self.unseen_bytes = 0  # that raw code has touched
        self.unreplayed_collectives = self.pins_asked_for = 0
        self.modules: list[str] = []
        self.nested: list[range] = []
        self.saves: list[tuple[int, Tracked]] = []
        self.followed_saves: list[tuple[int, int]] = []  # with the values as they were then
        self.adopted: dict[int, Tracked] = {}  # from a follower, by the value that each held then
        self.saved_views: dict[tuple[int, int], Any] = {}  # by call, and place among its own
        self.unshared_weights: list[Weight] = []  # that may have no witness yet
        self.saved_inputs: list[tuple[Callable[[], Tensor | None], Saved]] = []
        self.overwritten: set[int] = set()
        self.saved_weights: set[int] = set()  # those that autograd holds an alias of
        self.has_written_weights = False
        self.preserved: list[Weight] = []  # copied, of any tape, because this block wrote them
        self.repointed_weights: dict[int, Tensor] = {}  # by id
        self.blamed = "a raw kernel"  # if a raw pointer is taken
        self.exposed: list[Tensor] = []  # see `expose`
        self.looks_closely = request.looks_closely or request.audits
        self.keeps, self.allowance = request.keeps, request.allowance

    def _number(self, nbytes: int, geometry: Geometry) -> int:
        self.sizes.append(nbytes)
        self.geometries.append(geometry)
        return len(self.sizes) - 1

    # What calls make.

    def made(self, tensor: Tensor) -> bool:
        """Numbers a call's dense result as a new value, if it is one. Tells whether it was."""
        if (key := ref(tensor.untyped_storage())) in self.storages:
            return False
        try:
            lazy_clone(tensor)  # arms it
        except RuntimeError:
            if not self._arm_result(tensor):  # which is slower, and knows more kinds
                return False
        tracked = self.storages[key] = Tracked(MADE, -1, None)
        self._take_as_new(tensor, tracked)
        return True

    def written(self, tensor: Tensor, tracked: Tracked) -> bool:
        """Numbers what a call has written into this storage. False if that must be pinned."""
        if not self._arm_result(tensor):
            return False
        self._retire(tracked, tensor)
        if tracked.saved is not None:
            tracked.saved.empty()
        self._take_as_new(tensor, tracked)
        return True

    def _arm_result(self, tensor: Tensor) -> bool:
        if not (is_armed := arm(tensor)):
            self.lose(tensor, "a call", "torch does not own its result's memory")
        return is_armed

    def _take_as_new(self, tensor: Tensor, tracked: Tracked) -> None:
        tracked.state, tracked.geometry = MADE, geometry_of(tensor)
        tracked.value = self._number(tensor.untyped_storage().nbytes(), tracked.geometry)
        tracked.result, tracked.version = ref(tensor), tensor._version
        self.results[id(tensor)] = tracked
        if self.keeps and tracked.value in self.keeps:
            self.keep(tracked.value, tensor, self.sizes[tracked.value])

    def communicated(self) -> Make:
        """Numbers the empty value that stands for a call's having talked to other ranks."""
        self.sent.add(value := self._number(0, NO_BYTES))
        return Make(SENT, 0, value, False)

    def keep(self, value: int, tensor: Tensor, nbytes: int) -> None:
        if nbytes <= self.allowance:
            self.allowance -= nbytes
            self.store.keep(value, tensor)

    def keep_nothing(self) -> bool:
        """Drops all kept values and keeps no more. Tells whether that has freed anything."""
        kept, self.keeps = list(self.store.kept), frozenset()
        self.store.drop(kept)
        return bool(kept)

    def _retire(self, tracked: Tracked, tensor: Tensor) -> None:
        if tracked.state == MADE:
            tracked.touch(tensor)
            tracked.result = _no_result
            self.overwritten.add(tracked.value)
            if tracked.value in self.store.kept:
                self.store.drop([tracked.value])
                self.allowance += self.sizes[tracked.value]

    # What no replayable call explains.

    def lose(self, tensor: Tensor, call: str, reason: str) -> None:
        key, cause = ref(tensor.untyped_storage()), Cause(self.request.locate(), call, reason)
        if (tracked := self.storages.get(key)) is None:
            self.storages[key] = Tracked(UNKNOWN, -1, None, cause)
        elif tracked.state != WEIGHT:
            self._retire(tracked, tensor)
            tracked.state, tracked.value, tracked.cause = UNKNOWN, -1, cause
            if tracked.saved is not None:
                tracked.saved.fill(tensor.detach(), geometry_of(tensor))

    def knows(self, tensor: Tensor) -> bool:
        try:
            return ref(tensor.untyped_storage()) in self.storages
        except RuntimeError:
            return False

    def check(self, tensor: Tensor, call: str = "", reason: str = UNSEEN) -> Tracked | None:
        """Gives the record of `tensor`'s storage, pinned first if a write has disarmed it."""
        tracked = self.storages.get(ref(tensor.untyped_storage()))
        is_disarmed = tracked and tracked.state <= PINNED and not is_copy_on_write(tensor)
        if tracked and is_disarmed and not self.was_only_read(tensor, tracked):
            self.unseen_bytes += tensor.nbytes or 1
            self.lose(tensor, call or self.blamed, reason)
        return tracked

    def was_only_read(self, tensor: Tensor, tracked: Tracked) -> bool:
        """Whether a kernel that took a pointer to this pinned input has left it unchanged."""
        return tracked.state == PINNED and self.store.snapshots[tracked.value].rejoin(tensor)

    def check_all(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            if not is_copy_on_write(tensor):
                self.check(tensor)

    def look_before_freeing(self) -> None:
        """Checks the saved values that `expose` has held for raw writes, and lets them go."""
        for tensor in self.exposed:
            if (
                not is_copy_on_write(tensor)
                and self.storages[ref(tensor.untyped_storage())].state == MADE
            ):
                self.request.looks_closely = True
                self.check(tensor)
        in_use = [each for each in self.exposed if storage_users(each.untyped_storage()) > 1]
        self.exposed = in_use[-_MOST_EXPOSED:]

    def expose(self) -> None:
        """Holds the saved values that a Function may overwrite, when its end will go unseen."""
        self.look_before_freeing()
        self.exposed = [
            view_storage(storage, each.geometry)
            for key, each in self.storages.items()
            if each.state == MADE and each.saved is not None and (storage := key()) is not None
        ]

    def distrust_last(self, op: Op, reason: str) -> None:
        """Pins what the last call made, if that was `op`."""
        if self.calls and self.calls[-1].op.name == op.name:
            made = {make.value for make in self.calls[-1].makes}
            for key, each in list(self.storages.items()):
                if each.value in made and (storage := key()) is not None:
                    self.lose(view_storage(storage, each.geometry), op.name, reason)

    # What calls read and write.

    def look_up(self, tensor: Any) -> tuple[Tracked, Geometry | None]:
        """Gives the value that `tensor` holds, if it is dense, and how it views that."""
        tracked = self.results.get(id(tensor))
        # `set_` reaches no mode, but it moves the version.
        is_as_made = tracked and tracked.result() is tensor and tracked.version == tensor._version
        if tracked and is_as_made and is_copy_on_write(tensor):
            return tracked, tracked.geometry
        if type(tensor) is Parameter:
            try:
                key, geometry = ref(tensor.untyped_storage()), geometry_of(tensor)
            except RuntimeError:
                return _NO_VALUE, None
            if key not in self.storages:
                return self.read_weight(tensor, key, geometry, tensor), geometry
        elif not (isinstance(tensor, Tensor) and is_dense(tensor)):
            return _NO_VALUE, None
        tracked = self.storages.get(ref(tensor.untyped_storage()))
        if tracked is None or tracked.state > PINNED or not is_copy_on_write(tensor):
            tracked = self.read(tensor)
        return tracked, geometry_of(tensor)

    def for_replay(self, tracked: Tracked, geometry: Geometry) -> Geometry:
        """Gives a view's geometry as replay will need it, which differs for a sharded weight."""
        weight = self.store.weights.get(tracked.value)
        return relative(geometry, weight.parameter) if weight and weight.sharded else geometry

    def read(self, tensor: Tensor, owner: Tensor | None = None) -> Tracked:
        """Gives the value that `tensor` holds, pinned if it is new. It may be a part of `owner`."""
        tracked, storage = self.check(tensor), tensor.untyped_storage()
        if tracked is not None and tracked.state <= PINNED:
            return tracked
        parameter = parameter_of(tensor) if owner is None else owner
        if tracked is not None and tracked.state == WEIGHT:
            weight, is_alias = self.store.weights[tracked.value], parameter is None
            parameter = weight.parameter if is_alias else parameter
            is_same = parameter is weight.parameter and not weight.is_copy
            if is_same and weight.is_untouched() and (not is_alias or weight.covers(tensor)):
                return tracked
        if parameter is not None:
            return self.read_weight(tensor, ref(storage), geometry_of(tensor), parameter)
        if tracked is None:
            tracked = self.storages[ref(storage)] = Tracked(UNKNOWN, -1, None, OUTSIDE)
        snapshot = snapshot_of(tensor, storage, outside=tracked.cause is OUTSIDE)
        snapshot.is_checked |= snapshot.shares and tracked.cause.reason in (UNSEEN, HANDED_OUT)
        value = self._number(snapshot.nbytes, snapshot.geometry)
        self.store.pin(value, snapshot, tracked.cause)
        if snapshot.is_copy:
            # Writes to it go unnoticed, so it stays unknown and each read looks again.
            return Tracked(UNKNOWN, value, geometry_of(tensor))
        tracked.state, tracked.value, tracked.geometry = PINNED, value, snapshot.geometry
        return tracked

    def read_weight(
        self, tensor: Tensor, key: StorageRef, geometry: Geometry, parameter: Tensor
    ) -> Tracked:
        value, request = len(self.sizes), self.request
        tracked = self.storages[key] = Tracked(WEIGHT, value, geometry)
        self.sizes.append(tensor.nbytes)
        if engines.gathering and engines.gatherer(parameter):
            weight, geometry = Weight(parameter, None, key, None), relative(geometry, parameter)
        else:
            span = geometry if tensor is parameter else span_of(tensor, parameter)
            given = None if request.trusts_weights else span
            weight = Weight(parameter, tensor, key, given, request.audits)
            if geometry.offset:  # in one flat buffer, like blocks' weights differ in that alone
                geometry = geometry._replace(offset=0)
        self.geometries.append(geometry)
        self.store.add_weight(value, weight)
        self.unshared_weights.append(weight)
        return tracked

    def aliased(self, tensor: Tensor) -> None:
        """Prepares for an alias of `tensor`, which may get a version counter of its own."""
        if is_weight(tensor):
            self.read(tensor)  # so that the alias is known for a weight
        else:
            self.touch(tensor)

    def touch(self, tensor: Tensor) -> None:
        if (tracked := self.storages.get(ref(tensor.untyped_storage()))) is not None:
            tracked.touch(tensor)

    def about_to_write(self, tensor: Tensor) -> Tracked | None:
        """Prepares for a declared write. Gives the storage, if a tape can replay such a write."""
        storage = tensor.untyped_storage()
        tracked = self.storages.get(ref(storage))
        if tracked is None or tracked.state != MADE:
            self.has_written_weights |= tracked is not None and tracked.state == WEIGHT
            for weight in live_weights():
                if weight.storage() is storage and self._is_needed(weight, tracked):
                    weight.preserve()
                    self.preserved.append(weight)
        before_write(storage)
        if tracked is None:
            return None
        tracked.touch(tensor)
        tracked.result = _no_result
        return (
            tracked if tracked.state <= PINNED and tracked.geometry.dtype is tensor.dtype else None
        )

    def _is_needed(self, weight: Weight, tracked: Tracked | None) -> bool:
        """Whether replay reads this weight, and the block has not just taken its `.data`."""
        if tracked is None or self.store.weights.get(tracked.value) is not weight:
            return True
        if tracked.value in self.saved_weights or any(
            read.value == tracked.value for call in self.calls for read in call.reads
        ):
            return True
        weight.distrust()
        return False


def relative(geometry: Geometry, parameter: Tensor) -> Geometry:
    """Gives `geometry` within a private copy of `parameter`, which may lie in a larger buffer."""
    start = parameter.storage_offset() * parameter.element_size() // geometry.dtype.itemsize
    return geometry._replace(offset=geometry.offset - start)
