"""The kinds of tensors, and how each is taken apart into dense ones and put together again.

That turns any call into one whose tensors are dense and positional. Most are like that already.
"""

import enum
import numbers
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.nn import Parameter
from torch.nn.parameter import is_lazy

from relight.compat import private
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
        tensor.untyped_storage()
    except RuntimeError:
        return False
    return not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())


class Composite(NamedTuple):
    """All of a wrapper subclass, such as a DTensor, but the dense tensors inside it."""

    cls: Any
    context: Any
    size: torch.Size
    stride: tuple[int, ...]
    requires_grad: bool
    parts: dict[str, Any]


class _Hole(NamedTuple):
    place: int
    attributes: dict[str, Any]  # what hung on the tensor, where a Function may read it


def inner_tensors(tensor: Any) -> Iterator[Tensor]:
    """The dense tensors that make up `tensor`."""
    if is_dense(tensor):
        yield tensor
    elif private.is_wrapper_subclass(tensor):
        for name in tensor.__tensor_flatten__()[0]:
            if isinstance(part := getattr(tensor, name), Tensor):
                yield from inner_tensors(part)


def tensors_in(item: Any) -> Iterator[Tensor]:
    """The dense tensors in nested lists, tuples and dicts, in a fixed order."""
    if isinstance(item, Tensor):
        yield from inner_tensors(item)
    elif isinstance(item, list | tuple | dict):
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
        self.has_wrappers = False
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
            return tuple(map(self.split, item)) if list(tensors_in(item)) else item
        elif not (self._any_object or isinstance(item, numbers.Number | enum.Enum)):
            raise Unrepeatable(f"it takes a {kind.__name__}, which may change")
        return item

    def _split_tensor(self, tensor: Any) -> Any:
        if is_dense(tensor):
            self.tensors.append(tensor)
            return _Hole(len(self.tensors) - 1, dict(vars(tensor)) if self._any_object else {})
        if not private.is_wrapper_subclass(tensor) or tensor.is_nested:
            raise Unrepeatable("it takes a tensor that is not dense")
        if getattr(tensor, "completed", True) is False:
            raise Unrepeatable("a collective is still writing its argument")
        self.has_wrappers = True
        names, context = tensor.__tensor_flatten__()
        first, parts = len(self.tensors), {name: getattr(tensor, name) for name in names}
        parts |= {name: self.split(x) for name, x in parts.items() if isinstance(x, Tensor)}
        if isinstance(root := tensor if tensor._base is None else tensor._base, Parameter):
            self.owners |= dict.fromkeys(range(first, len(self.tensors)), root)
        return Composite(
            type(tensor), context, tensor.shape, tensor.stride(), tensor.requires_grad, parts
        )


def hollow(wrapper: Any) -> Tensor:
    """A wrapper that shares the version counter of this one, and none of its memory."""
    shell = wrapper.detach()
    for name in shell.__tensor_flatten__()[0]:
        if isinstance(part := getattr(shell, name), Tensor):
            setattr(shell, name, torch.empty(0, dtype=part.dtype, device="cpu"))
    return shell  # type: ignore[no-any-return]


def fill(template: Any, tensors: Sequence[Tensor]) -> Any:
    kind = type(template)
    if kind is _Hole:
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
        cls, context, size, stride, requires_grad, parts = template
        whole = cls.__tensor_unflatten__(fill(parts, tensors), context, size, stride)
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
