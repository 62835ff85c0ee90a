"""Which custom Functions and operators may be replayed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from relight.ir.op import Kind


@dataclass(frozen=True)
class Rule:
    """A promise that a second call with the same arguments gives the same results."""

    writes: tuple[int, ...] = ()  # places of the arguments that it overwrites
    rows: tuple[int, ...] = ()  # places of those whose rows it keeps apart, forward and backward
    has_fixed_objects: bool = False  # among its arguments, so that tiles may read them later
    kind: Kind = Kind.OTHER  # which prices it
    flops: Callable[..., float] | None = None  # if not the usual formula of its kind
    leaves_gaps: bool = False  # an operator's first result may be uninitialised in part
    applies: Callable[[tuple[Any, ...]], bool] | None = None  # given the arguments
    tidy: Callable[[Any], None] | None = None  # given `ctx`, lets go of what backward never reads


_by_class: WeakKeyDictionary[type, Rule] = WeakKeyDictionary()
_by_name: dict[str, list[tuple[str, Rule]]] = {}
_operators: dict[str, Rule] = {}


def register(function: type, rule: Rule) -> None:
    _by_class[function] = rule


def register_named(package: str, name: str, rule: Rule) -> None:
    """A rule for a Function in a library that may never be imported."""
    _by_name.setdefault(name, []).append((package, rule))


def register_operator(qualified_name: str, rule: Rule) -> None:
    _operators[qualified_name] = rule


def for_function(function: type) -> Rule | None:
    if function in _by_class:
        return _by_class[function]
    for package, rule in _by_name.get(function.__name__, ()):
        if package in function.__module__:
            return rule
    return None


def for_operator(qualified_name: str) -> Rule | None:
    return _operators.get(qualified_name)
