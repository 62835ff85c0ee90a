"""Whether a write by index names a place twice. The answer stays on the device."""

from typing import Any

import torch
from torch import Tensor

from relight.ir.arguments import BASIC_INDICES

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]


def _given(args: Arguments, kwargs: Keywords, place: int, name: str) -> Any:
    return args[place] if place < len(args) else kwargs.get(name)


def _twice_along(places: Tensor, dim: int) -> Tensor | None:
    if not places.ndim or (length := places.shape[dim]) < 2:
        return None
    for axis, stride in enumerate(places.stride()):
        if not stride and axis != dim % places.ndim:  # an expanded index repeats itself there
            places = places.narrow(axis, 0, min(1, places.shape[axis]))
    ordered = places.sort(dim).values
    return (ordered.narrow(dim, 1, length - 1) == ordered.narrow(dim, 0, length - 1)).any()


def accumulates(args: Arguments, kwargs: Keywords) -> bool:
    return bool(_given(args, kwargs, 3, "accumulate"))


def reduces(_: Arguments, kwargs: Keywords) -> bool:
    return kwargs.get("reduce") is not None


def of_index_copy(args: Arguments, kwargs: Keywords) -> Tensor | None:
    return _twice_along(_given(args, kwargs, 2, "index"), 0)


def of_scatter(args: Arguments, kwargs: Keywords) -> Tensor | None:
    """Checks a scatter's index, unless it writes one scalar, for which order does not matter."""
    if reduces(args, kwargs) or not isinstance(_given(args, kwargs, 3, "src"), Tensor):
        return None
    return _twice_along(_given(args, kwargs, 2, "index"), _given(args, kwargs, 1, "dim"))


def of_put(args: Arguments, kwargs: Keywords) -> Tensor | None:
    if accumulates(args, kwargs):
        return None
    size = _given(args, kwargs, 0, "input").numel() or 1
    return _twice_along(_given(args, kwargs, 1, "index").flatten() % size, 0)


def of_unpooling(axes: int, args: Arguments, kwargs: Keywords) -> Tensor | None:
    return _twice_along(_given(args, kwargs, 1, "indices").flatten(-axes), -1)


def of_index_put(args: Arguments, kwargs: Keywords) -> Tensor | None:
    if accumulates(args, kwargs):
        return None
    index = [slice(None) if each is None else each for each in _given(args, kwargs, 1, "indices")]
    return _twice_in(_given(args, kwargs, 0, "input"), index)


def of_assignment(args: Arguments, _: Keywords) -> Tensor | None:
    target, index, value = args
    if not isinstance(value, Tensor):
        return None
    # torch reads a list of anything but numbers as a tuple.
    is_several = type(index) is list and not all(type(each) in (int, bool) for each in index)
    return _twice_in(target, list(index) if is_several or isinstance(index, tuple) else [index])


def _twice_in(target: Tensor, index: list[Any]) -> Tensor | None:
    """Checks an index by its whole numbers, since slices and masks name no place twice."""
    if all(type(each) in BASIC_INDICES for each in index):
        return None
    items = [x if type(x) in BASIC_INDICES else torch.as_tensor(x) for x in index]
    spans = [x.ndim if _is_mask(x) else int(x is not None and x is not ...) for x in items]
    places, axis = None, 0
    for item, span in zip(items, spans, strict=True):
        if isinstance(item, Tensor) and item.ndim and not _is_mask(item):
            length = target.shape[axis] or 1
            own = item.long() % length
            places = own if places is None else places * length + own.to(places.device)
        axis += target.ndim - sum(spans) if item is ... else span
    if places is None or (twice := _twice_along(places.flatten(), 0)) is None:
        return None
    for mask in filter(_is_mask, items) if places.ndim == 1 else ():
        twice = twice & (mask.sum() == 1).to(twice.device)  # or each has a place of its own in it
    return twice


def _is_mask(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dtype in (torch.bool, torch.uint8)
