"""While a block runs: where autograd will find each tensor that it saves."""

from collections.abc import Sequence
from functools import partial
from typing import Any
from weakref import ref

from torch import Tensor
from torch.nn import Parameter

from relight.compat.private import is_copy_on_write, version_counter
from relight.ir.records import OUTSIDE, SavedAs, Saving
from relight.replay.saved import Saved, if_moved, if_repointed, put_together
from relight.trace.tracker import MADE, PINNED, UNKNOWN, WEIGHT, Tracked, Tracker, relative
from relight.values import engines
from relight.values.arming import StorageRef
from relight.values.kinds import Splitter, Unrepeatable, hollow, is_dense
from relight.values.store import SavedStorage
from relight.values.views import geometry_of, view
from relight.values.weights import is_weight, parameter_of

Pending = list[tuple[Saved | None, Tensor]]  # with None for one that autograd holds itself

_OTHER = Saving(SavedAs.OTHER)


class SavingTracker(Tracker):
    def save(self, saved: Saved, tensor: Tensor, result: Any = None) -> None:
        """Makes `saved` let go of `tensor`, wherever it can be found again."""
        if not is_dense(tensor):
            self._save_in_parts(saved, tensor)
            return
        self._save_dense(saved, tensor)
        if tensor is not result and not (
            isinstance(result, tuple) and id(tensor) in map(id, result)
        ):
            self.saved_inputs.append((ref(tensor), saved))

    def save_all(
        self, pending: Pending, result: Any = None, arguments: Sequence[Any] = ()
    ) -> tuple[Saving, ...]:
        """Saves all that the last call gave autograd, and tells how, for a follower to copy."""
        places, found = {id(each): place for place, each in enumerate(arguments)}, list[Saving]()
        for saved, tensor in pending:
            if saved is None:
                place = places.get(id(tensor._base))
                of_weight = _OTHER if place is None else Saving(SavedAs.WEIGHT, place)
                found.append(of_weight if type(tensor._base) is Parameter else Saving(SavedAs.HELD))
                continue
            before = len(self.saves)
            self.save(saved, tensor, result)
            if len(self.saves) != before + 1 or self.saves[-1][1].state != MADE or saved.detour:
                is_held = (
                    type(tensor) is Parameter and saved.counter is tensor and id(tensor) in places
                )
                found.append(Saving(SavedAs.HELD, places[id(tensor)]) if is_held else _OTHER)
            elif id(tensor) in places:
                found.append(Saving(SavedAs.ARGUMENT, places[id(tensor)]))
            elif tensor is result:
                found.append(Saving(SavedAs.RESULT))
            else:
                self.saved_views[len(self.calls) - 1, len(found)] = saved.geometry
                found.append(Saving(SavedAs.VIEW, self.saves[-1][1].value))
        return tuple(found)

    def final_saves(self) -> tuple[tuple[int, int], ...]:
        """Lists each saved value as the block ends, with the count of calls before its saving."""
        saves = self.followed_saves
        if moved := {v: each for v, each in self.adopted.items() if each.value != v}:
            self.saves += [(at, moved[value]) for at, value in saves if value in moved]
            saves = [each for each in saves if each[1] not in moved]
        known = [(at, each.value) for at, each in self.saves if each.state != UNKNOWN]
        return tuple(sorted(saves + known))

    def _save_in_parts(self, saved: Saved, tensor: Tensor) -> None:
        splitter = Splitter()
        try:
            template = splitter.split(tensor)
        except Unrepeatable:
            _hold(saved, tensor.detach())
            if not is_weight(tensor):
                self.tape.opaque_bytes += tensor.numel() * tensor.element_size()
            return
        saved.counter, saved.geometry = hollow(tensor), None
        parts = [Saved() for _ in splitter.tensors]
        saved.detour = partial(put_together, template, parts)
        for place, (part, inner) in enumerate(zip(parts, splitter.tensors, strict=True)):
            part.tape, part.version = saved.tape, inner._version
            self._save_dense(part, inner, splitter.owners.get(place))

    def _save_dense(self, saved: Saved, tensor: Tensor, owner: Tensor | None = None) -> None:
        """Points `saved` at whatever its storage holds when the block ends, as autograd would."""
        key = ref(tensor.untyped_storage())
        tracked = self.storages.get(key)
        saved.geometry = geometry = geometry_of(tensor)
        saved.detour = None
        if tracked is None or tracked.state != MADE or not is_copy_on_write(tensor):
            self.check(tensor)
            if owner is not None or (tracked and tracked.state == WEIGHT) or is_weight(tensor):
                self._save_weight(saved, tensor, owner)
                return
            if tracked is None:
                tracked = self.storages[key] = Tracked(UNKNOWN, -1, None, OUTSIDE)
            if tracked.cause is OUTSIDE and not tensor.requires_grad:
                self._follow_buffer(saved, tensor, key)
        if tracked.saved is None:
            tracked.saved = SavedStorage()
            if tracked.state != MADE:
                tracked.saved.fill(tensor.detach(), geometry)
            elif self.looks_closely:
                self.exposed.append(tensor.detach())
        if self.keeps is None and tracked.state == MADE and tracked.value not in self.store.kept:
            self.keep(
                tracked.value, view(tensor.detach(), tracked.geometry), self.sizes[tracked.value]
            )
        is_shared = tracked.is_untouched and saved.version == tracked.version
        saved.storage, saved.counter = tracked.saved, None if is_shared else version_counter(tensor)
        self.saves.append((len(self.calls), tracked))

    def _follow_buffer(self, saved: Saved, tensor: Tensor, key: StorageRef) -> None:
        """Lets a saved buffer be found after a swap, since it may be a frozen weight."""
        root, tracked = tensor if tensor._base is None else tensor._base, self.storages[key]
        if type(root) is Tensor and tracked.state == PINNED:
            geometry = None if root is tensor else saved.geometry
            held = ref(self.store.snapshots[tracked.value])
            saved.detour = partial(if_repointed, ref(root), key, geometry, held)

    def _save_weight(self, saved: Saved, tensor: Tensor, owner: Tensor | None) -> None:
        parameter = parameter_of(tensor) if owner is None else owner
        saved.counter = tensor if tensor is parameter else tensor.detach()
        if tensor is not parameter or engines.gatherer(parameter):
            value = self.read(tensor, owner).value
            weight = self.store.weights.get(value)
            if weight and weight.sharded and saved.geometry:
                saved.geometry = relative(saved.geometry, weight.parameter)
                saved.storage, saved.counter = SavedStorage(), version_counter(tensor)
                saved.storage.value = value
                return
            if weight:
                self.saved_weights.add(value)
                weights = self.store.weights
                saved.detour = partial(if_moved, saved.counter, weight.parameter, weights)
        _hold(saved, saved.counter)

    def repointed(self, tensor: Tensor) -> None:
        """Follows `tensor.data = ...`, whose new data autograd would see in a saved input."""
        self.results.pop(id(tensor), None)
        if isinstance(tensor, Parameter):
            self.repointed_weights[id(tensor)] = tensor
        for reference, saved in self.saved_inputs:
            if reference() is tensor:
                self._save_dense(saved, tensor)


def _hold(saved: Saved, tensor: Tensor) -> None:
    saved.storage, saved.geometry = SavedStorage(), None
    saved.counter = saved.storage.tensor = tensor
