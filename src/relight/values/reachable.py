"""The Python state that some objects can reach, and how to put it back.

A deep copy would not do: it doubles the memory, and whoever else holds one of the old containers
would go on seeing the changed one. So each object is noted, and mended in place if it changed.
"""

import math
import random
import sys
import threading
from argparse import Namespace
from collections import OrderedDict, UserDict, UserList, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from operator import is_
from pathlib import Path
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any
from weakref import ProxyType, ReferenceType

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from relight.compat import generators, modules
from relight.ir.arguments import CONSTANT_TYPES

_CONTAINERS = (OrderedDict, dict, list, deque, set, bytearray)
_RECORDS = (nn.Module, Tensor, SimpleNamespace, Namespace, UserDict, UserList)
_NEVER_ENTERED = (type, Dataset, DataLoader, torch.optim.Optimizer)  # large, and no loss's to move
_FOUNDATIONS = (sys.stdlib_module_names | {"torch"}) - {"__main__"}
_ABSENT = object()
_BYTES_PER_ITEM = 256  # for an array, which is copied


class State:
    """All that `roots` reach but the tensors' values, and the generators that everybody shares."""

    def __init__(
        self, roots: list[Any], left_out: Iterable[Any] = (), most_items: float = math.inf
    ) -> None:
        self.tensors: list[Tensor] = []
        self._has_hidden_state = False
        self._noted: list[tuple[Any, frozenset[str]]] = []
        self._room = most_items
        self._repairs: list[Callable[[], object]] = [
            partial(generators.restore, generators.states_of(generators.default_generators())),
            partial(random.setstate, random.getstate()),
        ]
        if numpy := sys.modules.get("numpy"):
            self._repairs.append(partial(numpy.random.set_state, numpy.random.get_state()))
        self._walk([(root, _packages_of(type(root))) for root in roots], left_out)

    def _walk(self, waiting: list[tuple[Any, frozenset[str]]], left_out: Iterable[Any]) -> None:
        seen = {id(each): each for each in left_out}
        while waiting and self._room >= 0:
            item, packages = waiting.pop()
            if type(item) in CONSTANT_TYPES or id(item) in seen or _is_ours(item):
                continue
            seen[id(item)] = item
            self._has_hidden_state |= issubclass(type(item), Iterator | threading.local)
            if issubclass(type(item), nn.Module | Tensor):
                packages |= _packages_of(type(item))
            self._noted.append((item, packages))
            held = self._note(item, packages)
            self._room -= len(held)
            waiting += [(each, packages) for each in held] if self._room >= 0 else []

    @property
    def can_mend(self) -> bool:
        """Whether all that it has met can be put back."""
        return self._room >= 0 and not self._has_hidden_state

    def again(self) -> "State":
        """The present state of all that `mend` would touch, reachable still or not."""
        present = type(self)([])
        present._walk(list(self._noted), ())
        return present

    def _note(self, item: Any, packages: frozenset[str]) -> list[Any]:
        """Gives what `item` holds."""
        held = self._note_contents(item)
        return held + self._note_attributes(item) if _is_entered(item, packages) else held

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
            self._room -= item.nbytes // _BYTES_PER_ITEM
            if self._room >= 0:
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


class StateOfCode(State):
    """Also what the user's functions and classes hold: closures, globals and class attributes."""

    def _note(self, item: Any, packages: frozenset[str]) -> list[Any]:
        try:
            return self._note_with_code(item, packages)
        except Exception:  # any object may be met, and training must not stop for its sake
            self._has_hidden_state = True
            return []

    def _note_with_code(self, item: Any, packages: frozenset[str]) -> list[Any]:
        if type(item) is ProxyType:
            self._has_hidden_state = True
            return []
        if type(item) is FunctionType:
            return self._note_function(item) if _is_users(str(item.__module__)) else []
        if isinstance(item, type):
            return self._note_class(item) if _is_users(str(item.__module__)) else []
        held = super()._note(item, packages)
        if isinstance(item, MethodType | staticmethod | classmethod):
            held.append(item.__func__)
        elif isinstance(item, BuiltinMethodType):
            held.append(item.__self__)
        elif isinstance(item, ReferenceType):
            held.append(item())
        elif isinstance(item, property):
            held += [item.fget, item.fset]
        elif isinstance(item, Tensor):
            held.append(modules.gradient_hooks(item))
            if isinstance(item, nn.Parameter):
                self._repairs.append(partial(_reset_training, item, item.requires_grad))
        return held if type(item) in _CONTAINERS else [*held, type(item)]

    def _note_function(self, function: FunctionType) -> list[Any]:
        held = [function.__defaults__, function.__kwdefaults__, vars(function)]
        names = set(_names_in(function.__code__))
        scopes, found = [function.__globals__], [sys.modules.get(name) for name in names]
        seen: set[ModuleType] = set()
        while scopes:
            scope = scopes.pop()
            used = {name: scope[name] for name in names if name in scope}
            self._repairs.append(partial(scope.update, used))
            held += used.values()
            # A module of the user's is a namespace like any other: `shared.losses`.
            new = {x for x in (*found, *used.values()) if type(x) is ModuleType} - seen
            seen |= new
            scopes += [vars(each) for each in new if _is_users(each.__name__)]
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # its variable has no value yet
                held.append(cell.cell_contents)
                self._repairs.append(partial(setattr, cell, "cell_contents", held[-1]))
        return held

    def _note_class(self, kind: type) -> list[Any]:
        before = dict(vars(kind))
        self._repairs.append(partial(_reset_class, kind, before))
        return [*before.values(), *kind.__bases__]


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _names_in(each)


def _reset_training(tensor: Tensor, trains: bool) -> None:
    if tensor.requires_grad != trains:
        tensor.requires_grad = trains


def _reset_class(kind: type, before: dict[str, Any]) -> None:
    for name in vars(kind).keys() - before.keys():
        delattr(kind, name)
    for name, value in before.items():
        if vars(kind).get(name, _ABSENT) is not value:
            setattr(kind, name, value)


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


@cache
def _is_users(module: str) -> bool:
    if module.partition(".")[0] in {*_FOUNDATIONS, "relight"}:
        return False
    path = getattr(sys.modules.get(module), "__file__", None)
    if path is None:
        return module == "__main__" or module not in sys.modules  # a notebook, or `runpy`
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
