"""The arguments of a call: which are constants, and what they say about the call."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

CONSTANT_TYPES = {
    *(type(None), type(...), bool, int, float, complex, str, bytes, range),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size),
}

Spread = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]


def spread_list(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Spread:
    """A `cat` or `stack` with its tensors as positional arguments, if it has the usual form."""
    if not 0 < len(args) <= 2 or type(args[0]) not in (list, tuple) or "out" in kwargs:
        return func, args, kwargs
    return _taking_list(func), tuple(args[0]), {"dim": args[1], **kwargs} if args[1:] else kwargs


@cache
def _taking_list(func: Callable[..., Any]) -> Callable[..., Any]:
    def call(*tensors: Any, **kwargs: Any) -> Any:
        return func(tensors, **kwargs)

    vars(call)["unspread"] = func
    return call


def spread_keywords(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Spread:
    """A call with the tensors among its keywords, such as a norm's weight, as last arguments."""
    names = tuple([name for name, value in kwargs.items() if isinstance(value, Tensor)])
    if not names or "out" in kwargs:
        return func, args, kwargs
    others = {name: value for name, value in kwargs.items() if name not in names}
    return _taking_keywords(func, names), (*args, *[kwargs[name] for name in names]), others


@cache
def _taking_keywords(func: Callable[..., Any], names: tuple[str, ...]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        first = len(args) - len(names)
        return func(*args[:first], **dict(zip(names, args[first:], strict=True)), **kwargs)

    vars(call)["unspread"] = func
    return call


def is_constant(item: Any) -> bool:
    kind = type(item)
    return kind in CONSTANT_TYPES or (kind is tuple and all(type(each) is int for each in item))


BASIC_INDICES = {int, slice, type(None), type(...)}


def casts_to_own_dtype(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return (
        len(args) + len(kwargs) == 2
        and (args[-1] if not kwargs else kwargs.get("dtype")) is args[0].dtype
    )


def indexes_plainly(args: tuple[Any, ...], _: dict[str, Any]) -> bool:
    index = args[1] if type(args[1]) is tuple else (args[1],)
    return args[0].layout is torch.strided and BASIC_INDICES.issuperset(map(type, index))


def is_contiguous(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return not kwargs and args[0].layout is torch.strided and bool(args[0].is_contiguous())


def drops_nothing(_: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return kwargs.get("training") is False or (type(p := kwargs.get("p")) is float and p == 0)


def always(*_: object) -> bool:
    return True


def drops_in_cudnn(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    has_dropout = any(type(each) is float and each > 0 for each in (*args, *kwargs.values()))
    return has_dropout and bool(args) and bool(torch.backends.cudnn.is_acceptable(args[0]))


def moves_to_host_unawaited(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    given = [*args[1:], *kwargs.values()]
    places = [each.device if isinstance(each, Tensor) else each for each in given]
    flags = [each for each in args[1:] if type(each) is bool]
    is_unawaited = kwargs.get("non_blocking", flags[:1] == [True])
    return bool(is_unawaited) and any(str(place).startswith("cpu") for place in places)


def copies_to_host_unawaited(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return bool(args[0].is_cpu and (args[2] if args[2:] else kwargs.get("non_blocking")))


def is_float32(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return not kwargs and args[0].dtype is torch.float32


def needs_no_folding(inputs: Sequence[Any]) -> bool:
    """Whether matmul takes these inputs with no copy, and so ignores `requires_grad`."""
    if len(inputs) < 2:
        return False
    left, right = inputs[:2]
    if len(right.size) > 2:
        return bool(left.size[:-2] == right.size[:-2])
    step = 1
    for length, stride in zip(left.size[::-1], left.stride[::-1], strict=True):
        if stride != step:
            return False
        step *= length
    return len(left.size) > 1
