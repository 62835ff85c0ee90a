"""Puts a model, all that it holds, and the generators back as they were.

A deep copy would not do: it doubles the memory, and whoever else holds one of the old containers
would go on seeing the changed one. So each object is noted, and mended in place if it changed.
"""

import random
import sys
from argparse import Namespace
from collections import OrderedDict, UserDict, UserList, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from operator import is_
from pathlib import Path
from types import MemberDescriptorType, MethodType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from relight.compat import generators, modules
from relight.ir.arguments import CONSTANT_TYPES
from relight.store.arming import disarm
from relight.store.kinds import is_dense
from relight.store.snapshots import Snapshot

_CONTAINERS = (OrderedDict, dict, list, deque, set, bytearray)
_RECORDS = (nn.Module, Tensor, SimpleNamespace, Namespace, UserDict, UserList)
_NEVER_ENTERED = (type, Dataset, DataLoader, torch.optim.Optimizer)  # large, and no loss's to move
_FOUNDATIONS = (sys.stdlib_module_names | {"torch"}) - {"__main__"}
_ABSENT = object()

_included: ContextVar[tuple[tuple[Any, ...], tuple[Any, ...]]] = ContextVar(
    "included", default=((), ())
)


@contextmanager
def including(*owners: Any, but_not: Iterable[Any] = ()) -> Iterator[None]:
    """Inside, `restored` also puts back `owners` and what they hold, such as a trainer."""
    token = _included.set((owners, tuple(but_not)))
    try:
        yield
    finally:
        _included.reset(token)


@contextmanager
def restored(model: nn.Module) -> Iterator[None]:
    """Inside, gradients start from None. Afterwards, nothing shows that a step has run."""
    owners, left_out = _included.get()
    numpy: Any = sys.modules.get("numpy")
    with ExitStack() as undo:
        undo.callback(generators.restore, generators.states_of(generators.default_generators()))
        undo.callback(random.setstate, random.getstate())
        if numpy:
            undo.callback(numpy.random.set_state, numpy.random.get_state())
        snapshot = _Snapshot([model, *owners], left_out)
        undo.callback(snapshot.mend)
        _set_gradients_aside(snapshot.tensors, undo)
        _guard_values(snapshot.tensors, undo)
        yield


class _Snapshot:
    """What can be reached from `roots`, and how to put back all of it but the tensors' values."""

    def __init__(self, roots: list[Any], left_out: Iterable[Any]) -> None:
        self.tensors: list[Tensor] = []
        self._repairs: list[Callable[[], object]] = []
        seen = {id(each): each for each in left_out}
        waiting = [(root, _packages_of(type(root))) for root in roots]
        while waiting:
            item, packages = waiting.pop()
            if type(item) in CONSTANT_TYPES or id(item) in seen or _is_ours(item):
                continue
            seen[id(item)] = item
            if isinstance(item, nn.Module | Tensor):
                packages |= _packages_of(type(item))
            held = self._note_contents(item)
            if _is_entered(item, packages):
                held += self._note_attributes(item)
            waiting += [(each, packages) for each in held]

    def mend(self) -> None:
        for repair in self._repairs:
            repair()

    def _note_contents(self, item: Any) -> list[Any]:
        numpy: Any = sys.modules.get("numpy")
        note = self._repairs.append
        for kind in _CONTAINERS:
            if isinstance(item, kind):
                contents = _contents(kind, item)
                note(partial(_refill, kind, item, contents))
                return list(contents)
        if isinstance(item, tuple | frozenset):
            return list(item)
        if isinstance(item, MethodType):
            return [item.__self__]
        if isinstance(item, partial):
            return [item.func, item.args, item.keywords]
        if isinstance(item, Tensor):
            if not nn.parameter.is_lazy(item):
                self.tensors.append(item)
        elif isinstance(item, torch.Generator):
            note(partial(item.set_state, item.get_state()))
        elif type(item) is random.Random:
            note(partial(item.setstate, item.getstate()))
        elif numpy and isinstance(item, numpy.random.RandomState):
            note(partial(item.set_state, item.get_state()))
        elif numpy and isinstance(item, numpy.random.Generator):
            note(partial(setattr, item.bit_generator, "state", item.bit_generator.state))
        elif numpy and type(item) is numpy.ndarray and item.flags.writeable:
            note(partial(numpy.copyto, item, item.copy()))
        return []

    def _note_attributes(self, item: Any) -> list[Any]:
        held: list[Any] = []
        if isinstance(item, nn.Module):
            buffers = dict(item.named_buffers(recurse=False))
            held += [*item.children(), *item.parameters(recurse=False), *buffers.values()]
            if isinstance(item, torch.jit.ScriptModule):  # its attributes live in C++
                self._repairs += [partial(setattr, item, *pair) for pair in buffers.items()]
            if any(map(nn.parameter.is_lazy, (*item.parameters(recurse=False), *buffers.values()))):
                return held  # its first call changes its class for good
        if isinstance(attributes := getattr(item, "__dict__", None), dict):
            self._repairs.append(partial(_reset_attributes, attributes, dict(attributes)))
            held += attributes.values()
        for slot in _slots_of(type(item)):
            value = _ABSENT
            with suppress(AttributeError):
                value = slot.__get__(item)
            self._repairs.append(partial(_reset_slot, slot, item, value))
            held.append(value)
        return held


def _is_entered(item: Any, packages: frozenset[str]) -> bool:
    """Objects of the user's code, and of the `packages` that define their holders.

    Any other library's object may be a logger's client or an inference engine, with threads and
    memory of its own, and to roll that back would break it.
    """
    if isinstance(item, _RECORDS):
        return True
    if isinstance(item, _NEVER_ENTERED):
        return False
    return _package(type(item)) in packages or _is_users(str(type(item).__module__))


def _package(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def _packages_of(kind: type) -> frozenset[str]:
    return frozenset(map(_package, kind.__mro__)) - _FOUNDATIONS


def _is_users(module: str) -> bool:
    if module.partition(".")[0] in _FOUNDATIONS:
        return False
    path = getattr(sys.modules.get(module), "__file__", None)
    if path is None:
        return module == "__main__"  # a notebook
    return {"site-packages", "dist-packages"}.isdisjoint(Path(path).parts)


def _is_ours(item: Any) -> bool:
    return _package(type(item.__self__ if type(item) is MethodType else item)) == "relight"


def _slots_of(kind: type) -> list[MemberDescriptorType]:
    declared = [vars(base).values() for base in kind.__mro__ if "__slots__" in vars(base)]
    return [x for values in declared for x in values if isinstance(x, MemberDescriptorType)]


# These go through the built-in `kind`, since a subclass may count, convert or refuse writes.
def _contents(kind: Any, container: Any) -> list[Any]:
    if issubclass(kind, dict):
        return [each for pair in kind.items(container) for each in pair]
    return list(kind.__iter__(container))


def _refill(kind: Any, container: Any, contents: list[Any]) -> None:
    now = _contents(kind, container)
    if len(now) == len(contents) and all(map(is_, now, contents)):
        return
    kind.clear(container)
    if issubclass(kind, dict):
        for key, value in zip(contents[::2], contents[1::2], strict=True):
            kind.__setitem__(container, key, value)
    else:
        (kind.update if kind is set else kind.extend)(container, contents)


def _reset_attributes(attributes: dict[str, Any], before: dict[str, Any]) -> None:
    for name in {**before, **attributes}:
        then, now = before.get(name, _ABSENT), attributes.get(name, _ABSENT)
        if then is now or str(name).startswith("_relight"):
            continue
        # A loss that turns checkpointing off and on again retires relight's old wrappers.
        if any(callable(each) and _is_ours(each) for each in (then, now)):
            continue
        if then is _ABSENT:
            del attributes[name]
        else:
            attributes[name] = then


def _reset_slot(slot: MemberDescriptorType, item: Any, value: Any) -> None:
    with suppress(AttributeError):  # it is still empty
        slot.__delete__(item) if value is _ABSENT else slot.__set__(item, value)


def _set_gradients_aside(tensors: list[Tensor], undo: ExitStack) -> None:
    for tensor in tensors:
        if tensor.is_leaf:
            hooks = modules.accumulation_hooks(tensor)
            undo.callback(hooks.update, dict(hooks))
            undo.callback(_reset_gradient, tensor, tensor.requires_grad, tensor.grad)
            tensor.grad = None
            hooks.clear()


def _reset_gradient(tensor: Tensor, trains: bool, gradient: Tensor | None) -> None:
    if not tensor.is_leaf:  # as after `total += loss`
        with suppress(RuntimeError):  # a view cannot leave its graph
            tensor.detach_()
    if tensor.is_leaf:
        tensor.requires_grad, tensor.grad = trains, gradient


def _guard_values(tensors: list[Tensor], undo: ExitStack) -> None:
    dense = [(each, each.detach()) for each in tensors if is_dense(each)]
    # A snapshot costs no memory unless forward takes a pointer to write through. The kernels that
    # read packed weights take one, and never write.
    packed = {each.untyped_storage() for each, _ in dense if _is_packed(each)}
    snapshots = [(data, _guard(data)) for _, data in dense if data.untyped_storage() not in packed]

    def put_back() -> None:
        for tensor, data in dense:
            if _placement(tensor) != _placement(data):
                tensor.data = data
        for data, snapshot in snapshots:
            if snapshot.tensor is not None and not snapshot.covers(data):
                _overwrite(data, snapshot.tensor)
        for data, snapshot in snapshots:
            snapshot.release()
            disarm(data.untyped_storage())

    undo.callback(put_back)


def _guard(tensor: Tensor) -> Snapshot:
    # On any other than the current GPU it would be a copy, which would double the weights.
    with torch.cuda.device_of(tensor):
        return Snapshot(tensor, tensor.untyped_storage(), outside=True)


def _is_packed(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) and not tensor.is_floating_point() and tensor.ndim > 1


def _placement(tensor: Tensor) -> tuple[Any, ...]:
    where = tensor.untyped_storage(), tensor.storage_offset()
    return *where, tensor.shape, tensor.stride(), tensor.dtype


def _overwrite(tensor: Tensor, values: Tensor) -> None:
    once = tuple(slice(None if step else 1) for step in tensor.stride())  # it may be expanded
    with torch.inference_mode(tensor.is_inference()):
        tensor.data[once].copy_(values[once])
