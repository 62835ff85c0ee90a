"""A weight as forward read it. Each later use proves it unchanged, with no work in a steady step.

While its storage stays armed, that is the proof. Once somebody has taken a pointer to it, a witness
decides, and may find the values in the parameter's new place instead. The witness is a checksum if
one is at hand, or if this weight has needed one before. Otherwise it is a twin: a second owner of
the memory, which costs nothing unless that pointer is taken, and then keeps the old values.
"""

from collections.abc import Callable
from threading import RLock, get_ident
from typing import Any
from weakref import WeakSet, finalize, ref

import torch
from torch import Tensor, UntypedStorage
from torch.nn import Parameter

from relight.compat.private import backward_id, data_address, is_copy_on_write, lazy_clone
from relight.errors import ReplayError
from relight.ir.records import Geometry
from relight.values import arming
from relight.values.arming import StorageRef
from relight.values.digests import checksum_of, differ
from relight.values.kinds import is_dense
from relight.values.snapshots import before_write
from relight.values.views import (
    as_bytes,
    bytes_in,
    copy_of_storage,
    extent_of,
    geometry_of,
    same_bits,
    view,
)

# Weights that must outlast an engine's freeing them, as the head's must for lazy logits.
_lasting: WeakSet["Weight"] = WeakSet()
_lasting_lock = RLock()


def make_lasting(weight: "Weight") -> None:
    with _lasting_lock:
        _lasting.add(weight)


def lasting() -> list["Weight"]:
    with _lasting_lock:
        return list(_lasting)


_NOWHERE: Any = type(None)  # as a reference to a storage that is gone
_disturbed: set[int] = set()  # the ids of parameters to which a pointer was taken at a bad time


def before_resizing(storage: UntypedStorage) -> None:
    if backward_id() < 0:
        for weight in [each for each in lasting() if each.storage() is storage]:
            weight.preserve()
    if storage.device.type in ("cpu", "cuda") and storage.resizable():
        before_write(storage)


class Weight:
    tensor: Tensor | None
    span: Geometry | None
    version: int | None
    watch: arming.Watch | None = None
    checksum: Any = None
    twin: Tensor | None = None
    is_copy = sharded = False

    def __init__(
        self,
        parameter: Any,
        tensor: Tensor | None,
        storage: StorageRef,
        span: Geometry | None,
        sums: bool = True,
        shares: bool = False,
    ) -> None:
        """`span` covers all that will be read. It is None if an engine answers for the weight.

        `tensor` is None if the engine frees it by swapping `.data`: nothing may hold it then.
        If it `shares`, no kernel will take a pointer to it, and it has its twin from the start.
        """
        self.parameter, self.storage, self.span = parameter, storage, span
        self.thread = get_ident()  # whose step it belongs to
        try:
            self.version = parameter._version
        except RuntimeError:  # it was made in inference mode
            self.version = None
        if tensor is None:
            self.tensor, self.sharded = None, True
            return
        alias = self.tensor = tensor.detach()
        if span is None:
            return
        watch = self.watch = arming.watches.get(storage)
        if watch is not None and is_copy_on_write(alias):
            if (checksum := watch.checksums.get(span)) is not None:  # it lasts as the watch does
                self.checksum = checksum
                return
        elif shares and watch is not None and id(parameter) not in _disturbed:
            self.watch, self.twin = arming.watch_again(alias, storage, watch)
            if self.twin is not None:
                return
        else:
            self.watch = arming.watch(alias, storage)
        if sums or self.watch is None or id(parameter) in _disturbed:
            self._take_checksum()
        elif shares:
            self.twin = lazy_clone(alias)

    def _take_checksum(self) -> None:
        assert self.tensor is not None and self.span is not None
        watch = self.watch or arming.Watch()
        if self.span not in watch.checksums:
            found = checksum_of(self.tensor, extent_of(self.span))
            watch.checksums = {**watch.checksums, self.span: found}
        self.checksum = watch.checksums[self.span]

    def share(self, may_share: bool) -> bool:
        """Gives it a witness once forward is done with it, and tells whether that is a twin."""
        if self.checksum is None and self.watch and self.tensor is not None:
            if may_share and self.watch.holds(self.tensor):
                self.twin = lazy_clone(self.tensor)
            else:
                self.unshare(sums=True)
        return self.twin is not None

    def unshare(self, sums: bool) -> None:
        """Drops its twin before pointers are taken. With `sums`, a checksum takes its place."""
        if self.watch and self.tensor is not None and self.watch.holds(self.tensor):
            self.twin = None
            if sums and self.checksum is None:
                self._take_checksum()

    def is_untouched(self) -> bool:
        """Whether its version and arming alone prove that it holds what forward read."""
        if self.version is not None and self.version != self.parameter._version:
            return False
        if self.span is None or self.tensor is None:
            return True
        return self.watch is not None and self.watch.holds(self.tensor)

    def distrust(self) -> None:
        self.twin = None
        if self.version is not None:
            self.version = -1

    def rearm(self) -> None:
        """Arms the weight again, after calls that are known only to read it."""
        if self.tensor is not None:
            arming.rearm(self.tensor)

    def covers(self, tensor: Tensor) -> bool:
        if self.span is None:
            return True
        own, wanted = extent_of(self.span), extent_of(geometry_of(tensor))
        return bool(own.start <= wanted.start and wanted.stop <= own.stop)

    def has_stayed(self) -> bool:
        """Whether the parameter is where forward read it, with the same values."""
        return self.is_copy or (not self.is_repointed() and self._is_intact())

    def now(self, owner: str) -> Tensor:
        """The values that forward read. `owner` names the block, for the error."""
        tensor, watch = self.tensor, self.watch
        assert tensor is not None
        if watch and not watch.ended and self.version != -1 and is_copy_on_write(tensor):
            return tensor
        if self._is_intact():
            return tensor
        if (moved := self._at_new_place()) is not None:
            return moved
        shape = list(tensor.shape)
        if tensor.numel() and not tensor.untyped_storage().nbytes():
            raise ReplayError(
                f"relight: a weight of {owner} with shape {shape} was freed after forward and is "
                "not back for its backward. Shard or swap the model in units that are whole blocks."
            )
        raise self.changed(owner)

    def changed(self, owner: str) -> ReplayError:
        return ReplayError(
            f"relight: a weight of {owner} with shape {list(self.parameter.shape)} has been "
            "modified by an inplace operation between forward and backward, so the values that "
            "forward read are gone. Run backward before the optimizer steps, or run the forward "
            "again."
        )

    def preserve(self, copy: Callable[[Tensor], Tensor] = copy_of_storage) -> None:
        """Copies the weight, which is about to be written, as in a codebook's update."""
        if self.tensor is not None and not self.is_copy and self._is_intact():
            self.tensor, self.is_copy = copy(self.tensor), True
            self.version = self.span = self.checksum = self.watch = self.twin = None

    def rejoin(self) -> None:
        """Lets go of a copy, or of an old place, if the parameter has the same values again."""
        parameter, held = self.parameter, self.tensor
        is_apart = held is not None and is_dense(parameter) and self.is_repointed()
        if held is None or not is_apart or parameter.device != held.device:
            return
        geometry = geometry_of(parameter)
        if geometry == geometry_of(held) and same_bits(held, parameter):
            key = ref(parameter.untyped_storage())
            self.is_copy, self.checksum, self.twin = False, None, None
            Weight.__init__(self, parameter, parameter, key, geometry)

    def _is_intact(self) -> bool:
        tensor = self.tensor
        if tensor is None or self.span is None:
            is_freed = tensor is not None and tensor.numel() and not tensor.untyped_storage().size()
            return self.is_untouched() and not is_freed
        if self.is_untouched():
            return True
        if id(self.parameter) not in _disturbed:
            _disturbed.add(id(self.parameter))
            finalize(self.parameter, _disturbed.discard, id(self.parameter))
        if self.twin is not None:
            self.checksum, self.twin = checksum_of(self.twin, extent_of(self.span)), None
        # Its version may have moved with no write, as when a storage is given back to it.
        is_armed = self.version != -1 and self.watch is not None and self.watch.holds(tensor)
        if not (is_armed or self._matches(tensor)):
            return False
        self.watch = arming.watch(tensor, ref(tensor.untyped_storage()))
        if self.version is not None:
            self.version = self.parameter._version
        return True

    def _matches(self, tensor: Tensor) -> bool:
        assert self.span is not None
        extent = extent_of(self.span)
        if self.checksum is None or tensor.untyped_storage().nbytes() < extent.stop:
            return False
        return not differ(self.checksum, checksum_of(tensor, extent))

    def is_repointed(self) -> bool:
        """Whether the parameter has been given other memory. A wrapper subclass has none."""
        is_wrapper = type(self.parameter).__torch_dispatch__ is not Tensor.__torch_dispatch__
        if self.tensor is None or is_wrapper:
            return False
        return data_address(self.parameter) != data_address(self.tensor)

    def _at_new_place(self) -> Tensor | None:
        if self.span is None or not self.is_repointed() or self.parameter.is_meta:
            return None
        assert self.tensor is not None
        found, extent = self.parameter.detach(), extent_of(geometry_of(self.parameter))
        own = extent_of(self.span)
        if len(extent) != len(own) or found.untyped_storage().nbytes() < extent.stop:
            return None
        if extent != own or found.device != self.tensor.device:
            # The tape's views count from the start of the storage.
            copy = torch.empty(own.stop, dtype=torch.uint8, device=self.tensor.device)
            found = copy[own.start :].copy_(as_bytes(found, extent))
        return view(found, geometry_of(self.tensor)) if self._matches(found) else None


def span_of(tensor: Tensor, parameter: Tensor) -> Geometry:
    """Gives the memory that reads of a weight may cover: the parameter, or else its storage."""
    storage = tensor.untyped_storage()
    if is_dense(parameter) and parameter.untyped_storage() is storage:
        own, read = extent_of(whole := geometry_of(parameter)), extent_of(geometry_of(tensor))
        if own.start <= read.start and read.stop <= own.stop:
            return whole
    return bytes_in(range(storage.nbytes()))


def parameter_of(tensor: Tensor) -> Tensor | None:
    """The parameter that `tensor` is, or is a view of."""
    if type(tensor) is Tensor:
        base = tensor._base
        return (
            base
            if base is not None and type(base) is not Tensor and isinstance(base, Parameter)
            else None
        )
    return tensor if isinstance(tensor, Parameter) else None


def is_weight(tensor: Tensor) -> bool:
    return parameter_of(tensor) is not None


class CastWeight(Weight):
    """autocast's copy of a weight, which autograd holds anyway, and which nobody can write."""

    is_copy = True
    version = span = None

    def __init__(self, parameter: Tensor, cast: Tensor) -> None:
        self.parameter, self.tensor, self.storage = parameter, cast, _NOWHERE

    def now(self, owner: str) -> Tensor:
        assert self.tensor is not None
        return self.tensor.detach()

    def is_repointed(self) -> bool:
        return False
