"""The Python state that some objects can reach, and how to put it back.

A deep copy would not do: it doubles the memory, and whoever else holds one of the old containers
would go on seeing the changed one. So each object is noted, and mended in place if it changed.
"""

import copy
import gc
import math
import random
import sys
import threading
from argparse import Namespace
from collections import OrderedDict, UserDict, UserList, deque
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from functools import cache, partial
from operator import is_
from pathlib import Path
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple
from weakref import ProxyType, ReferenceType

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from relight.compat import generators, groups, modules
from relight.ir.arguments import CONSTANT_TYPES

_CONTAINERS = (OrderedDict, dict, list, deque, set, bytearray)
_RECORDS = (nn.Module, Tensor, SimpleNamespace, Namespace, UserDict, UserList)
_NEVER_ENTERED = (type, Dataset, DataLoader, torch.optim.Optimizer)  # large, and no loss's to move
_FOUNDATIONS = (sys.stdlib_module_names | {"torch"}) - {"__main__"}
_ABSENT = object()
_CACHED: Any = type(cache(id))
_BYTES_PER_ITEM = 256  # for an array, which is copied


class _Place(NamedTuple):
    """Where some state lives. What `read` gives, `write` takes."""

    read: Callable[[], list[Any]]
    write: Callable[[list[Any]], object]
    same: Callable[[Any, Any], bool] = is_


def _by_value(read: Callable[[], Any], write: Callable[[Any], object]) -> _Place:
    return _of_value(read, write)._replace(same=_are_equal)


def _are_equal(one: Any, other: Any) -> bool:
    """Compares two states of a generator. numpy's hold arrays, which `==` would not do for."""
    if type(one) is dict:
        return one.keys() == other.keys() and all(_are_equal(one[x], other[x]) for x in one)
    if hasattr(one, "tobytes"):
        return bool(one.tobytes() == other.tobytes())
    is_numpys = type(one) is tuple and type(one[0]) is str
    return all(map(_are_equal, one, other)) if is_numpys else bool(one == other)


def _of_generator(generator: torch.Generator) -> _Place:
    read = partial(generators.state_of, generator)
    return _by_value(read, lambda state: generators.restore(((generator, state),)))


class State:
    """Notes the Python state that `roots` reach, but for tensors' values, to put it back."""

    def __init__(
        self,
        roots: list[Any],
        left_out: Iterable[Any] = (),
        most_items: float = math.inf,
        home: str = "",
    ) -> None:
        """The code in the module `home`, and the objects of its library, count as the user's."""
        self.tensors: list[Tensor] = []
        self.reaches_ranks = False  # by way of a process group
        self.reads_context = False  # by way of a context variable
        self._has_hidden_state, self._room = False, most_items
        self._places: list[_Place] = []
        self._values: list[list[Any]] = []
        self._own = frozenset([home.partition(".")[0]]) - _FOUNDATIONS
        self._home = home if self._own else None
        self._walk([(root, self._own | _packages_of(type(root))) for root in roots], left_out)

    def with_generators(self, of_torch: bool = True) -> "State":
        """Adds the global random generators."""
        for generator in generators.default_generators() if of_torch else ():
            self._add(_of_generator(generator))
        self._add(_by_value(random.getstate, random.setstate))
        if numpy := sys.modules.get("numpy"):
            self._add(_by_value(numpy.random.get_state, numpy.random.set_state))
        return self

    def _walk(self, waiting: list[tuple[Any, frozenset[str]]], left_out: Iterable[Any]) -> None:
        seen = {id(each): each for each in left_out}
        while waiting and self._room >= 0:
            item, packages = waiting.pop()
            if type(item) in CONSTANT_TYPES or id(item) in seen or _is_ours(item):
                continue
            seen[id(item)] = item
            self._has_hidden_state |= issubclass(type(item), Iterator | threading.local)
            self.reads_context |= type(item) is ContextVar
            self.reaches_ranks |= groups.has_other_ranks(item)
            if issubclass(type(item), nn.Module | Tensor):
                packages |= _packages_of(type(item))
            held = self._note(item, packages)
            self._room -= len(held)
            waiting += [(each, packages) for each in held] if self._room >= 0 else []

    @property
    def can_mend(self) -> bool:
        """Whether all that it has met can be put back."""
        return self._room >= 0 and not self._has_hidden_state

    def again(self) -> "State":
        """The present state of all that `mend` would touch, reachable still or not."""
        present = copy.copy(self)
        present._values = [place.read() for place in self._places]
        return present

    def has_changed(self) -> bool:
        for (read, _, same), then in zip(self._places, self._values, strict=True):
            if len(now := read()) != len(then) or not all(map(same, now, then)):
                return True
        return False

    def mend(self) -> None:
        for (read, write, same), then in zip(self._places, self._values, strict=True):
            if len(now := read()) != len(then) or not all(map(same, now, then)):
                write(then)

    def _add(self, place: _Place) -> list[Any]:
        held = place.read()
        self._places.append(place)
        self._values.append(held)
        return list(held)

    def _note(self, item: Any, packages: frozenset[str]) -> list[Any]:
        """Notes the state of `item`, and gives the objects that it holds."""
        held = self._note_contents(item)
        return held + self._note_attributes(item) if _is_entered(item, packages) else held

    def _note_contents(self, item: Any) -> list[Any]:
        numpy: Any = sys.modules.get("numpy")
        for kind in _CONTAINERS:
            if isinstance(item, kind):
                read, write = partial(_contents, kind, item), partial(_refill, kind, item)
                return self._add(_Place(read, write))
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
            self._add(_of_generator(item))
        elif type(item) is random.Random:
            self._add(_by_value(item.getstate, item.setstate))
        elif numpy and isinstance(item, numpy.random.RandomState):
            self._add(_by_value(item.get_state, item.set_state))
        elif numpy and isinstance(item, numpy.random.Generator):
            self._add(_by_value(*_accessors(item.bit_generator, "state")))
        elif numpy and type(item) is numpy.ndarray and item.flags.writeable:
            self._room -= item.nbytes // _BYTES_PER_ITEM
            if self._room >= 0:
                place = _of_value(item.copy, partial(numpy.copyto, item))
                self._add(place._replace(same=lambda a, b: a.tobytes() == b.tobytes()))
        return []

    def _note_attributes(self, item: Any) -> list[Any]:
        held: list[Any] = []
        if isinstance(item, nn.Module):
            buffers = dict(item.named_buffers(recurse=False))
            held += [*item.children(), *item.parameters(recurse=False), *buffers.values()]
            if isinstance(item, torch.jit.ScriptModule):  # its attributes live in C++
                for name in buffers:
                    self._add(_of_value(*_accessors(item, name)))
            if any(map(nn.parameter.is_lazy, (*item.parameters(recurse=False), *buffers.values()))):
                return held  # its first call changes its class for good
        if isinstance(attributes := getattr(item, "__dict__", None), dict):
            read = partial(_contents, dict, attributes)
            held += self._add(_Place(read, partial(_reset_attributes, attributes)))[1::2]
        for slot in _slots_of(type(item)):
            held += self._add(_of_slot(slot, item))
        return held


class StateOfCode(State):
    """Also what the user's functions and classes hold: closures, globals and class attributes."""

    def _note(self, item: Any, packages: frozenset[str]) -> list[Any]:
        try:
            return self._note_with_code(item, packages)
        except Exception:  # any object may be met, and training must not stop for its sake
            self._has_hidden_state = True
            return []

    def _is_own(self, module: object) -> bool:
        return _is_users(str(module)) or f"{module}.".startswith(f"{self._home}.")

    def _note_with_code(self, item: Any, packages: frozenset[str]) -> list[Any]:
        if type(item) is ProxyType:
            self._has_hidden_state = True
            return []
        if type(item) is FunctionType:
            return self._note_function(item)
        if type(item) is _CACHED and self._is_own(getattr(item, "__module__", "")):
            # What it has given out, such as a singleton. The cache itself may fill as it likes.
            held = [each for each in gc.get_referents(item) if each is not vars(item)]
            return [x for each in held for x in (each.values() if type(each) is dict else [each])]
        if isinstance(item, type):
            is_own = _is_users(str(item.__module__)) or _package(item) in self._own
            return self._note_class(item) if is_own else []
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
                self._add(_of_value(*_accessors(item, "requires_grad")))
        return held if type(item) in _CONTAINERS else [*held, type(item)]

    def _note_function(self, function: FunctionType) -> list[Any]:
        if not self._is_own(function.__module__):
            return []
        held = [function.__defaults__, function.__kwdefaults__, vars(function)]
        names = set(_names_in(function.__code__))
        scopes, found = [function.__globals__], [sys.modules.get(name) for name in names]
        seen: set[ModuleType] = set()
        while scopes:
            scope = scopes.pop()
            used = self._add(_of_names(scope, list(names & scope.keys())))
            held += used
            # A module of the user's is a namespace like any other: `shared.losses`.
            new = {x for x in (*found, *used) if type(x) is ModuleType} - seen
            seen |= new
            scopes += [vars(each) for each in new if self._is_own(each.__name__)]
        for cell in function.__closure__ or ():
            held += self._add(_of_slot(vars(CellType)["cell_contents"], cell))
        return held

    def _note_class(self, kind: type) -> list[Any]:
        place = _Place(lambda: _contents(dict, dict(vars(kind))), partial(_reset_class, kind))
        return [*self._add(place)[1::2], *kind.__bases__]


def _accessors(owner: Any, name: str) -> tuple[Callable[[], Any], Callable[[Any], object]]:
    return partial(getattr, owner, name), partial(setattr, owner, name)


def _of_value(read: Callable[[], Any], write: Callable[[Any], object]) -> _Place:
    return _Place(lambda: [read()], lambda held: write(*held))


def _of_slot(slot: Any, item: Any) -> _Place:
    def read() -> Any:
        try:
            return slot.__get__(item)
        except (AttributeError, ValueError):  # it is empty
            return _ABSENT

    return _of_value(
        read, lambda x: slot.__delete__(item) if x is _ABSENT else slot.__set__(item, x)
    )


def _of_names(scope: dict[str, Any], names: list[str]) -> _Place:
    def write(values: list[Any]) -> None:
        scope.update(pair for pair in zip(names, values, strict=True) if pair[1] is not _ABSENT)

    return _Place(lambda: [scope.get(name, _ABSENT) for name in names], write)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _names_in(each)


def _reset_class(kind: type, contents: list[Any]) -> None:
    before = _as_dict(contents)
    for name in vars(kind).keys() - before.keys():
        delattr(kind, name)
    for name, value in before.items():
        if vars(kind).get(name, _ABSENT) is not value:
            setattr(kind, name, value)


def _is_entered(item: Any, packages: frozenset[str]) -> bool:
    """Whether the walk enters `item`: it does for the user's classes, and those of `packages`.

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


def _as_dict(contents: list[Any]) -> dict[Any, Any]:
    return dict(zip(contents[::2], contents[1::2], strict=True))


def _refill(kind: Any, container: Any, contents: list[Any]) -> None:
    kind.clear(container)
    if issubclass(kind, dict):
        for key, value in _as_dict(contents).items():
            kind.__setitem__(container, key, value)
    else:
        (kind.update if kind is set else kind.extend)(container, contents)


def _reset_attributes(attributes: dict[str, Any], contents: list[Any]) -> None:
    before = _as_dict(contents)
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
