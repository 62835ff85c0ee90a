"""What autograd holds in place of a saved tensor, and how it gets the tensor back."""

from collections.abc import Callable, Mapping
from typing import Any
from weakref import ReferenceType

from torch import Tensor

from relight.compat import private
from relight.compat.private import backward_id, data_address
from relight.errors import modified_in_place
from relight.ir.records import Geometry
from relight.replay.tape import Tape
from relight.values.arming import StorageRef, own_copy
from relight.values.kinds import fill
from relight.values.snapshots import Snapshot
from relight.values.store import SavedStorage
from relight.values.views import geometry_of, view
from relight.values.weights import Weight


class Saved:
    """What autograd holds in place of a saved tensor."""

    tape: Tape
    version = 0
    storage: SavedStorage | None = None
    geometry: Geometry | None = None
    counter: Tensor | None = None  # shares the tensor's version counter, and none of its memory
    detour: Callable[[], Tensor | None] | None = None  # gives the tensor, unless `storage` is to
    # With no `storage`, `counter` is the tensor itself. It may be a view of this weight.
    parameter: Tensor | None = None


def if_moved(tensor: Tensor, parameter: Tensor, weights: Mapping[int, Weight]) -> Tensor | None:
    """Gives a saved view of a weight that has moved since forward, or None if it has not."""
    with private.without_torch_function():
        for weight in weights.values():
            if weight.parameter is parameter and weight.storage() is tensor.untyped_storage():
                is_moved = weight.is_repointed()
                return view(weight.now("a block"), geometry_of(tensor)) if is_moved else None
    return None


def if_repointed(
    root: ReferenceType[Tensor],
    storage: StorageRef,
    geometry: Geometry | None,
    snapshot: ReferenceType[Snapshot],
) -> Tensor | None:
    """Gives a saved buffer that has been given other data since, or None if it has not."""
    with private.without_torch_function():
        if (buffer := root()) is None or buffer.untyped_storage() is storage():
            return None
        if geometry is None:
            return buffer.detach()
        if (held := snapshot()) is None or held.tensor is None or held.is_copy:
            return None
        return view(held.tensor, geometry)


def put_together(template: Any, parts: list[Saved]) -> Tensor:
    whole: Tensor = fill(template, [unpack(part) for part in parts])
    return whole.detach()


def unpack(saved: Saved) -> Tensor:
    storage, counter = saved.storage, saved.counter
    if counter is None:
        if storage is not None and storage.is_ready and saved.detour is None:
            geometry: Any = saved.geometry
            tensor: Any = storage.tensor
            return tensor if geometry == storage.geometry else view(tensor, geometry)
        counter = storage.counter if storage else None
    if counter is not None and counter._version != saved.version:
        raise modified_in_place(counter._version, saved.version, saved.tape.name)
    if saved.detour is not None and (found := saved.detour()) is not None:
        return found
    if storage is not None:
        return _from_tape(saved, storage)
    assert counter is not None
    if saved.parameter is None or data_address(saved.parameter) == data_address(counter):
        return counter
    found = if_moved(counter, saved.parameter, saved.tape.store.weights)
    return counter if found is None else found


def _from_tape(saved: Saved, storage: SavedStorage) -> Tensor:
    tape = saved.tape
    if tape.finish is not None:
        tape.finish()
    if tape.backward != backward_id():
        tape.enter_backward()
    tensor = storage.tensor
    if storage.on_host is not None:
        return storage.on_host.as_saved(saved.geometry or storage.geometry)  # type: ignore[arg-type]
    if tensor is None:
        tensor = tape.supply(storage)
    if storage.is_lent:
        tensor = own_copy(tensor)
    if saved.geometry is None or saved.geometry == storage.geometry:
        return tensor
    return view(tensor, saved.geometry)


private.hide_from_dynamo(unpack)
