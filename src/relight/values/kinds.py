"""The kinds of tensors, and how each is taken apart into dense ones and put together again.

That turns any call into one whose tensors are dense and positional. Most are like that already.
"""

import enum
import numbers
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.nn import Parameter
from torch.nn.parameter import is_lazy

from relight.compat import groups, private
from relight.ir.arguments import CONSTANT_TYPES


class Unrepeatable(Exception):
    """A call cannot be replayed, for the reason given."""


def is_dense(tensor: Tensor) -> bool:
    """Whether `tensor` is fully described by its storage, dtype, size, stride and offset."""
    kind = type(tensor)
    if kind is not Tensor and kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return False
    if kind is not Tensor and is_lazy(tensor):
        return False
    try:
        private.storage_address(tensor)
    except RuntimeError:
        return False
    has_lazy_bit = tensor.is_conj() or tensor.is_neg() or private.is_zero_tensor(tensor)
    return not (has_lazy_bit or tensor.is_nested or tensor.is_quantized)


class Composite(NamedTuple):
    """All of a tensor that is not dense, but the dense tensors inside it."""

    join: Callable[[dict[str, Any]], Tensor]
    requires_grad: bool
    parts: dict[str, Any]


class Hole(NamedTuple):
    """Where a template's arguments had a tensor."""

    place: int
    attributes: dict[str, Any] | None = None  # what hung on it, where a Function may read it


_Parts = tuple[dict[str, Any], Callable[[dict[str, Any]], Tensor]]

_COMPRESSED = {
    torch.sparse_csr: ("crow_indices", "col_indices"),
    torch.sparse_bsr: ("crow_indices", "col_indices"),
    torch.sparse_csc: ("ccol_indices", "row_indices"),
    torch.sparse_bsc: ("ccol_indices", "row_indices"),
}


def _take_apart(tensor: Any) -> _Parts | None:
    """The parts of a tensor that is not dense, and how to join them. None for an unknown kind."""
    if private.is_wrapper_subclass(tensor):
        names, context = tensor.__tensor_flatten__()
        join = partial(_join_wrapper, type(tensor), context, tensor.shape, tensor.stride())
        return {name: getattr(tensor, name) for name in names}, join
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__ or is_lazy(tensor):
        return None
    if tensor.layout is torch.sparse_coo:
        indices, values = private.coo_parts(tensor.detach())
        join = partial(_join_coo, tensor.shape, tensor.is_coalesced())
        return {"indices": indices, "values": values}, join
    if tensor.layout in _COMPRESSED:
        names = (*_COMPRESSED[tensor.layout], "values")
        parts = {name: getattr(tensor.detach(), name)() for name in names}
        return parts, partial(_join_compressed, tensor.shape, tensor.layout)
    if tensor.layout is torch.strided and (tensor.is_conj() or tensor.is_neg()):
        flip = partial(private.flip_signs, conj=tensor.is_conj(), neg=tensor.is_neg())
        return {"stored": flip(tensor.detach())}, lambda parts: flip(parts["stored"])
    return None


def _join_wrapper(cls: Any, context: Any, size: Any, stride: Any, parts: dict[str, Any]) -> Tensor:
    private.name_ragged_axis(parts, size)
    whole: Tensor = cls.__tensor_unflatten__(parts, context, size, stride)
    return whole


def _join_coo(size: torch.Size, is_coalesced: bool, parts: dict[str, Any]) -> Tensor:
    options: Any = {"is_coalesced": is_coalesced, "check_invariants": False}
    indices, values = parts["indices"], parts["values"]
    return torch.sparse_coo_tensor(indices, values, size, device=values.device, **options)


def _join_compressed(size: torch.Size, layout: torch.layout, parts: dict[str, Any]) -> Tensor:
    options: Any = {"layout": layout, "device": parts["values"].device, "check_invariants": False}
    compressed, plain, values = parts.values()
    return torch.sparse_compressed_tensor(compressed, plain, values, size, **options)


def inner_tensors(tensor: Any) -> Iterator[Tensor]:
    """The dense tensors that make up `tensor`."""
    if is_dense(tensor):
        yield tensor
    elif (found := _take_apart(tensor)) is not None:
        for part in found[0].values():
            if isinstance(part, Tensor):
                yield from inner_tensors(part)


def bytes_of(tensor: Tensor) -> int:
    if type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested:
        return tensor.nbytes
    with private.without_torch_function():
        return sum(each.nbytes for each in inner_tensors(tensor))


def tensors_in(item: Any) -> Iterator[Tensor]:
    """The dense tensors in nested lists, tuples and dicts, in a fixed order."""
    if type(item) is Tensor and is_dense(item):
        yield item
    elif isinstance(item, Tensor):
        yield from inner_tensors(item)
    elif isinstance(item, (list, tuple, dict)):
        for each in item.values() if isinstance(item, dict) else item:
            yield from tensors_in(each)


def storages_in(item: Any) -> Iterator[UntypedStorage]:
    return (tensor.untyped_storage() for tensor in tensors_in(item))


class Splitter:
    """Takes the dense tensors out of nested arguments, and leaves a template for `fill`."""

    def __init__(self, any_object: bool = False) -> None:
        self.tensors: list[Tensor] = []
        self.owners: dict[int, Tensor] = {}  # by place, the parameter that a tensor is inside of
        self.generators: list[torch.Generator] = []
        self.objects: list[Any] = []  # of other kinds, which only `any_object` allows
        self.has_parts = self.has_wrappers = False
        self._any_object = any_object

    def split(self, item: Any) -> Any:
        kind = type(item)
        if kind in CONSTANT_TYPES:
            return item
        if isinstance(item, Tensor):
            return self._split_tensor(item)
        if kind is tuple or kind is list:
            return kind([self.split(each) for each in item])
        if kind is dict:
            return {key: self.split(each) for key, each in item.items()}
        if kind is slice:
            return slice(self.split(item.start), self.split(item.stop), self.split(item.step))
        if isinstance(item, torch.Generator):
            self.generators.append(item)
        elif isinstance(item, tuple):  # a named one, such as torch.max gives
            if list(tensors_in(item)):
                return tuple(map(self.split, item))
            self.objects.append(item)
        elif not isinstance(item, numbers.Number | enum.Enum | torch.SymInt):
            if not self._any_object:
                raise Unrepeatable(f"it takes a {kind.__name__}, which may change")
            self.objects.append(item)
        return item

    def _split_tensor(self, tensor: Any) -> Any:
        if is_dense(tensor):
            self.tensors.append(tensor)
            return Hole(len(self.tensors) - 1, dict(vars(tensor)) if self._any_object else None)
        if (found := _take_apart(tensor)) is None:
            raise Unrepeatable("it takes a tensor that is not dense")
        if getattr(tensor, "completed", True) is False:  # the call would wait for it too
            groups.wait_for(tensor.elem)
        self.has_parts = True
        self.has_wrappers |= private.is_wrapper_subclass(tensor) and not tensor.is_nested
        first, (parts, join) = len(self.tensors), found
        parts |= {name: self.split(x) for name, x in parts.items() if isinstance(x, Tensor)}
        if isinstance(root := tensor if tensor._base is None else tensor._base, Parameter):
            self.owners |= dict.fromkeys(range(first, len(self.tensors)), root)
        return Composite(join, tensor.requires_grad, parts)


def hollow(whole: Any) -> Tensor:
    """A tensor that shares the version counter of one in parts, and none of its memory."""
    if not private.is_wrapper_subclass(whole):
        return private.version_counter(next(inner_tensors(whole)))
    shell = whole.detach()
    for name in shell.__tensor_flatten__()[0]:
        if isinstance(part := getattr(shell, name), Tensor):
            setattr(shell, name, torch.empty(0, dtype=part.dtype, device="cpu"))
    return shell  # type: ignore[no-any-return]


def fill(template: Any, tensors: Sequence[Tensor]) -> Any:
    kind = type(template)
    if kind is Hole:
        tensor = tensors[template.place]
        if template.attributes:
            tensor = writable(tensor) if tensor.requires_grad else tensor.detach()
            vars(tensor).update(template.attributes)
        return tensor
    if kind is tuple or kind is list:
        return kind([fill(each, tensors) for each in template])
    if kind is dict:
        return {key: fill(each, tensors) for key, each in template.items()}
    if kind is slice:
        return slice(*fill((template.start, template.stop, template.step), tensors))
    if kind is Composite:
        join, requires_grad, parts = template
        whole = join(fill(parts, tensors))
        if requires_grad and torch.is_grad_enabled():
            return writable(whole)
        return whole.detach().requires_grad_(requires_grad)
    return template


def writable(tensor: Tensor) -> Tensor:
    """An alias that requires a gradient and is no leaf, so that an in-place call may take it."""
    with torch.enable_grad():
        alias: Tensor = _Alias.apply(tensor.detach().requires_grad_())
    return alias


class _Alias(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.detach()


@dataclass(slots=True)
class Positional:
    """`func`, taking just its dense tensors."""

    func: Callable[..., Any]
    args: Any
    kwargs: Any

    def __call__(self, *tensors: Tensor) -> Any:
        return self.func(*fill(self.args, tensors), **fill(self.kwargs, tensors))

    def name_device(self, result: Any) -> None:
        """Names the result's device in a call with no tensor, since the default may change."""
        if isinstance(result, Tensor) and not result.is_cpu:
            self.kwargs["device"] = result.device
