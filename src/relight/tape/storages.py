"""While a block runs: which value each storage holds."""

from collections.abc import Callable
from typing import Any
from weakref import ref

import torch
from torch import Tensor, UntypedStorage
from torch.nn import Parameter

from relight._torch import is_copy_on_write
from relight.tape import rules, values
from relight.tape.arguments import Splitter, Unrepeatable, hollow, is_dense
from relight.tape.arming import StorageRef, arm
from relight.tape.layout import Geometry, Wiring
from relight.tape.ops import Op
from relight.tape.tape import Cause, Cell, Saved, Tape, live
from relight.tape.values import Guard
from relight.tape.views import extent_of, geometry_of, view, view_storage
from relight.tape.weights import Weight

# MADE: by a replayable call, and armed. GUARDED: pinned as it was. UNKNOWN: pinned when next read.
MADE, GUARDED, UNKNOWN, WEIGHT = range(4)

OUTSIDE = Cause("", "input", "it comes from outside the block")
UNSEEN = "it was written, or its memory was handed out, where torch cannot see"

_NOTHING = torch.empty(0, device="cpu")


def _no_result() -> None:
    return None


class Slot:
    __slots__ = ("cause", "cell", "geometry", "is_untouched", "result", "state", "value", "version")

    version: int  # of `result`

    def __init__(self, state: int, value: int, geometry: Any, cause: Any = None) -> None:
        self.state = state
        self.value = value
        self.geometry: Geometry = geometry
        self.cause: Cause = cause
        self.cell: Cell | None = None
        # As a call made it, with no alias: its saved tensors need no witness so far.
        self.is_untouched = state == MADE
        self.result: Callable[[], Any] = _no_result  # the very object that a call gave

    def touch(self, tensor: Tensor | None) -> None:
        """This storage, in which `tensor` lies, may be written from now on: watch its version."""
        if self.is_untouched and self.cell is not None and self.cell.witness is None:
            result = self.result()
            if (tensor := tensor if result is None else result) is not None:
                self.cell.witness = witness_of(tensor)
        self.is_untouched = False


class Storages:
    """Numbers the values of one tape. It holds storages weakly: the block frees them as ever."""

    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self.slots: dict[StorageRef, Slot] = {}
        self.results: dict[int, Slot] = {}  # by the id of a result, which spares looking at it
        self.sizes: list[int] = []
        self.geometries: list[Geometry] = []
        self.wiring: list[Wiring] = []
        self.saves: list[tuple[int, Slot]] = []
        self.saved_inputs: list[tuple[Callable[[], Tensor | None], Saved]] = []
        self.overwritten: set[int] = set()
        self.context = "a raw kernel"  # who is to blame if a raw pointer is taken
        self.exposed: list[Tensor] = []  # see `expose`
        self.keeps, self.allowance = tape.host.keeps, tape.host.allowance

    def _number(self, nbytes: int, geometry: Geometry) -> int:
        self.sizes.append(nbytes)
        self.geometries.append(geometry)
        return len(self.sizes) - 1

    def made(
        self, tensor: Tensor, storage: UntypedStorage, slot: Slot | None = None
    ) -> Slot | None:
        """A replayable call has made a new storage, or written the one in `slot`."""
        if not arm(tensor):
            self.lose(tensor, ("a call", "torch does not own its result's memory"))
            return None
        geometry = tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype
        value = self._number(storage.nbytes(), geometry)
        if slot is None:
            slot = self.slots[ref(storage)] = Slot(MADE, value, geometry)
        else:
            self._retire(slot, tensor)
            slot.state, slot.value, slot.geometry = MADE, value, geometry
            if slot.cell is not None:
                slot.cell.tensor = None
        slot.result, slot.version, self.results[id(tensor)] = ref(tensor), tensor._version, slot
        if self.keeps and value in self.keeps:
            self.keep(value, tensor)
        return slot

    def keep(self, value: int, tensor: Tensor) -> None:
        if self.sizes[value] <= self.allowance:
            self.allowance -= self.sizes[value]
            self.tape.kept[value] = tensor.detach()

    def aliased(self, tensor: Tensor) -> None:
        """`tensor` is about to get an alias, which may have a version counter of its own."""
        if is_weight(tensor):
            self.read(tensor)  # so that the alias is known for a weight
        else:
            self.touch(tensor)

    def touch(self, tensor: Tensor) -> None:
        if (slot := self.slots.get(ref(tensor.untyped_storage()))) is not None:
            slot.touch(tensor)

    def _retire(self, slot: Slot, tensor: Tensor) -> None:
        if slot.state == MADE:
            slot.touch(tensor)
            slot.result = _no_result
            self.overwritten.add(slot.value)
            if self.tape.kept.pop(slot.value, None) is not None:
                self.allowance += self.sizes[slot.value]

    def lose(self, tensor: Tensor, why: tuple[str, str]) -> Slot:
        """No replayable call explains what `tensor`'s storage holds now."""
        key = ref(tensor.untyped_storage())
        slot = self.slots.get(key)
        cause = Cause(self.tape.host.locate(), *why)
        if slot is None:
            slot = self.slots[key] = Slot(UNKNOWN, -1, None, cause)
        elif slot.state != WEIGHT:
            self._retire(slot, tensor)
            slot.state, slot.value, slot.cause = UNKNOWN, -1, cause
            if slot.cell is not None:
                slot.cell.tensor, slot.cell.geometry = tensor.detach(), geometry_of(tensor)
        return slot

    def knows(self, tensor: Tensor) -> bool:
        try:
            return ref(tensor.untyped_storage()) in self.slots
        except RuntimeError:
            return False

    def check(self, tensor: Tensor, cause: tuple[str, str] | None = None) -> Slot | None:
        """`tensor`'s slot, after looking whether it is still armed."""
        slot = self.slots.get(ref(tensor.untyped_storage()))
        if slot is not None and slot.state <= GUARDED and not is_copy_on_write(tensor):
            self.lose(tensor, cause or (self.context, UNSEEN))
        return slot

    def check_all(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            if not is_copy_on_write(tensor):
                self.check(tensor)

    def read(self, tensor: Tensor, owner: Tensor | None = None) -> Slot:
        """The slot that a call reads. The recorder handles the common case, MADE, itself."""
        slot, storage = self.check(tensor), tensor.untyped_storage()
        if slot is not None and slot.state <= GUARDED:
            return slot
        parameter = parameter_of(tensor) if owner is None else owner
        if slot is not None and slot.state == WEIGHT:
            weight = self.tape.weights[slot.value]
            is_alias = parameter is None
            parameter = weight.parameter if is_alias else parameter
            is_same = parameter is weight.parameter and not weight.is_copy
            if is_same and weight.is_untouched() and (not is_alias or weight.covers(tensor)):
                return slot
        if parameter is not None:
            return self._read_weight(tensor, storage, parameter)
        if slot is None:
            slot = self.slots[ref(storage)] = Slot(UNKNOWN, -1, None, OUTSIDE)
        guard = values.guard(tensor, storage, outside=slot.cause is OUTSIDE)
        value = self._number(guard.nbytes, guard.geometry)
        self.tape.guards[value], self.tape.pins[value] = guard, slot.cause
        if guard.is_copy:
            # Writes to it go unnoticed, so the slot stays unknown and each read looks again.
            return Slot(UNKNOWN, value, geometry_of(tensor))
        slot.state, slot.value, slot.geometry = GUARDED, value, guard.geometry
        return slot

    def _read_weight(self, tensor: Tensor, storage: UntypedStorage, parameter: Tensor) -> Slot:
        sharded = rules.gatherer(parameter) is not None
        geometry = geometry_of(tensor)
        value = self._number(tensor.nbytes, relative(geometry, parameter) if sharded else geometry)
        weight = self.tape.weights[value] = Weight(parameter, tensor, ref(storage), sharded)
        if not (sharded or self.tape.host.trusts_weights):
            weight.start_watching(storage, span_of(tensor, parameter))
        slot = self.slots[ref(storage)] = Slot(WEIGHT, value, geometry)
        return slot

    def about_to_write(self, tensor: Tensor) -> Slot | None:
        """Prepare for a declared write. Gives the slot, if a tape can replay such a write."""
        storage = tensor.untyped_storage()
        slot = self.slots.get(ref(storage))
        if slot is None or slot.state != MADE:
            for tape in list(live):
                for weight in tape.weights.values():
                    if weight.tensor is not None and weight.tensor.untyped_storage() is storage:
                        weight.preserve()
        values.before_write(storage)
        if slot is not None:
            slot.touch(tensor)
            slot.result = _no_result
        return slot if slot and slot.state <= GUARDED and slot.geometry[3] is tensor.dtype else None

    def settle(self, saved: Saved | None, tensor: Tensor, result: Any = None) -> None:
        """Make `saved` let go of `tensor`, wherever it can be found again."""
        if saved is None:
            return
        if is_dense(tensor):
            self._save(saved, tensor)
            if tensor is not result and not (
                isinstance(result, tuple) and id(tensor) in map(id, result)
            ):
                self.saved_inputs.append((ref(tensor), saved))
            return
        splitter = Splitter()
        try:
            saved.template = splitter.split(tensor)
        except Unrepeatable:
            saved.witness = tensor.detach()
            saved.cell, saved.geometry = Cell(saved.witness), None
            return
        saved.witness = hollow(tensor)
        saved.parts = [Saved() for _ in splitter.tensors]
        for place, (part, inner) in enumerate(zip(saved.parts, splitter.tensors, strict=True)):
            part.tape, part.parts, part.version = saved.tape, None, inner._version
            self._save(part, inner, splitter.owners.get(place))

    def _save(self, saved: Saved, tensor: Tensor, owner: Tensor | None = None) -> None:
        """Point `saved` at whatever its storage holds when the block ends, as autograd would."""
        key = ref(tensor.untyped_storage())
        slot = self.slots.get(key)
        saved.geometry = geometry = geometry_of(tensor)
        if slot is None or slot.state != MADE or not is_copy_on_write(tensor):
            self.check(tensor)
            if owner is not None or (slot and slot.state == WEIGHT) or is_weight(tensor):
                self._save_weight(saved, tensor, owner)
                return
            if slot is None:
                slot = self.slots[key] = Slot(UNKNOWN, -1, None, OUTSIDE)
        if slot.cell is None:
            slot.cell = Cell() if slot.state == MADE else Cell(tensor.detach(), geometry)
        if self.keeps is None and slot.state == MADE and slot.value not in self.tape.kept:
            self.keep(slot.value, view(tensor.detach(), slot.geometry))
        saved.cell, saved.witness = slot.cell, witness_of(tensor)
        if slot.is_untouched and saved.version == slot.version:
            slot.cell.witness = saved.witness
        self.saves.append((len(self.wiring), slot))

    def _save_weight(self, saved: Saved, tensor: Tensor, owner: Tensor | None) -> None:
        parameter = parameter_of(tensor) if owner is None else owner
        if parameter is None or rules.gatherer(parameter):
            value = self.read(tensor, owner).value
            weight = self.tape.weights[value]
            if weight.sharded and saved.geometry:
                saved.cell, saved.geometry = Cell(), relative(saved.geometry, weight.parameter)
                saved.cell.value, saved.witness = value, witness_of(tensor)
                return
        saved.witness = tensor if tensor is parameter else tensor.detach()
        saved.cell, saved.geometry = Cell(saved.witness), None

    def expose(self) -> None:
        """A Function begins whose end goes unseen. Hold what it may overwrite, to look later."""
        self.check_all(self.exposed)
        self.exposed = [
            view_storage(storage, slot.geometry)
            for key, slot in self.slots.items()
            if slot.state == MADE and slot.cell is not None and (storage := key()) is not None
        ]

    def repointed(self, tensor: Tensor) -> None:
        """After `tensor.data = ...`. Autograd holds a saved input itself, and sees the new data."""
        self.results.pop(id(tensor), None)
        for reference, saved in self.saved_inputs:
            if reference() is tensor:
                self._save(saved, tensor)

    def distrust_last(self, op: Op, cause: tuple[str, str]) -> None:
        """Pin what the last call made, if that was `op`."""
        if self.wiring and self.wiring[-1][0] is op:
            made = {make[2] for make in self.wiring[-1][2]}
            for key, slot in list(self.slots.items()):
                if slot.value in made and (storage := key()) is not None:
                    self.lose(view_storage(storage, slot.geometry), cause)

    def guard_of(self, slot: Slot) -> Guard | None:
        return self.tape.guards[slot.value] if slot.state == GUARDED else None


def span_of(tensor: Tensor, parameter: Tensor) -> Geometry:
    """What later reads of this weight may cover: all of the parameter, or else of the storage."""
    storage = tensor.untyped_storage()
    if is_dense(parameter) and parameter.untyped_storage() is storage:
        own, read = (extent_of(geometry_of(each)) for each in (parameter, tensor))
        if own.start <= read.start and read.stop <= own.stop:
            return geometry_of(parameter)
    return torch.Size([storage.nbytes()]), (1,), 0, torch.uint8


def witness_of(tensor: Tensor) -> Tensor:
    """A tensor that shares `tensor`'s version counter, and none of its memory."""
    witness = tensor.detach()
    if not tensor.is_meta:
        witness.data = _NOTHING
    return witness


def parameter_of(tensor: Tensor) -> Tensor | None:
    """The parameter that `tensor` is, or is a view of."""
    if type(tensor) is Tensor:
        base = tensor._base
        return base if type(base) is not Tensor and isinstance(base, Parameter) else None
    return tensor if isinstance(tensor, Parameter) else None


def is_weight(tensor: Tensor) -> bool:
    return parameter_of(tensor) is not None


def relative(geometry: Geometry, parameter: Tensor) -> Geometry:
    """`geometry` within a private copy of `parameter`, which may now lie in a larger buffer."""
    size, stride, offset, dtype = geometry
    start = parameter.storage_offset() * parameter.element_size() // dtype.itemsize
    return size, stride, offset - start, dtype
