"""What autograd holds in place of a saved tensor, and how it gets the tensor back."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from relight.compat import private
from relight.compat.private import data_address
from relight.execute.tape import Tape
from relight.ir.records import Geometry
from relight.store.kinds import fill
from relight.store.store import SavedStorage
from relight.store.views import geometry_of, view
from relight.store.weights import Weight


class Saved:
    """What autograd holds in place of a saved tensor."""

    __slots__ = ("counter", "geometry", "parts", "storage", "tape", "template", "version")

    tape: Tape
    storage: SavedStorage | None
    geometry: Geometry | None
    counter: Tensor | None  # shares the tensor's version counter, and none of its memory
    version: int
    template: Any  # for a wrapper subclass: how to put `parts` together
    parts: "list[Saved] | None"


def modified_in_place(tensor_version: int, expected: int, place: str) -> RuntimeError:
    """Saved-tensor hooks switch off autograd's own check, so this stands in for its error."""
    return RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace "
        f"operation: a tensor saved in {place} is at version {tensor_version}; expected version "
        f"{expected} instead. This fails without relight too. Hint: "
        "torch.autograd.set_detect_anomaly(True) shows the call that saved it."
    )


# A view of a weight, its version, the parameter, and the weights of its tape.
SavedWeight = tuple[Tensor, int, Tensor, Mapping[int, Weight]]


def _moved(tensor: Tensor, parameter: Tensor, weights: Mapping[int, Weight]) -> Tensor:
    """The parameter has moved, and its old place may be another weight's by now."""
    with private.without_torch_function():
        for weight in weights.values():
            if weight.parameter is parameter and weight.storage() is tensor.untyped_storage():
                return view(weight.now("a block"), geometry_of(tensor))
    return tensor


def unpack(saved: Saved | SavedWeight) -> Tensor:
    if isinstance(saved, tuple):
        weight, version, parameter, weights = saved
        if weight._version != version:
            raise modified_in_place(weight._version, version, "a block")
        is_in_place = data_address(parameter) == data_address(weight)
        return weight if is_in_place else _moved(weight, parameter, weights)
    tape, storage, counter = saved.tape, saved.storage, saved.counter
    if counter is None and storage is not None:
        counter = storage.counter
    if counter is not None and counter._version != saved.version:
        raise modified_in_place(counter._version, saved.version, tape.name)
    if saved.parts is not None:
        whole: Tensor = fill(saved.template, [unpack(part) for part in saved.parts])
        return whole.detach()
    if storage is None:
        assert counter is not None
        return counter  # its call is still running, so this is the tensor itself
    if tape.finish is not None:
        tape.finish()
    if tape.backward != private.backward_id():
        tape.enter_backward()
    tensor = storage.tensor
    if tensor is None:
        tensor = tape.supply(storage)
    if saved.geometry is None or saved.geometry == storage.geometry:
        return tensor
    return view(tensor, saved.geometry)


private.hide_from_dynamo(unpack)
