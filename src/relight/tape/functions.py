"""How each custom `autograd.Function` goes on a tape.

By default the torch calls *inside* its forward are recorded like any others, so its Python never
runs again, and whatever a raw kernel touches is pinned. It becomes one opaque, replayable call
if a rule says so, or if it runs raw kernels, is self-contained and passes the audit.
"""

import inspect
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor

from relight import _torch
from relight.errors import warn
from relight.tape import audit, rules
from relight.tape.arguments import CONSTANT_TYPES
from relight.tape.ops import Kind, Op
from relight.tape.purity import is_self_contained


class Usage:
    """What the audit has learnt about one Function, called in one way."""

    def __init__(self, name: str, rule: rules.Rule, declared: bool) -> None:
        self.calls = 0
        writes = tuple((place, "") for place in rule.writes)
        # Without a promise, every input that its kernels touch counts as written.
        self.op = Op(name, Kind[rule.cost], writes=writes, pure=declared, raw=True)

    def audit_is_due(self) -> bool:
        self.calls += 1
        return audit.is_due(self.calls)

    def learn(self, places: set[int], leaves_gaps: bool) -> None:
        writes = tuple(sorted({*self.op.writes, *((place, "") for place in places)}))
        if writes != self.op.writes or leaves_gaps > self.op.leaves_gaps:
            self.op = replace(
                self.op, writes=writes, leaves_gaps=leaves_gaps or self.op.leaves_gaps
            )


class Record:
    """What is known of one Function."""

    def __init__(self, function: Any) -> None:
        self.name = function.__name__
        # Inductor reuses buffers at will, and a compiled graph may hold collectives.
        self.compiled = function.__module__.startswith(("torch._functorch", "torch._inductor"))
        self.rule = rules.for_function(function)
        code = getattr(inspect.unwrap(function.backward), "__code__", None)
        self._backward_names = (
            {*code.co_names, *filter(_is_text, code.co_consts)} if code else set()
        )
        self.declared = self.rule is not None
        self._examined = self.declared or self.compiled
        self._usages: dict[tuple[Any, ...], Usage] = {}

    def usage(self, args: tuple[Any, ...]) -> Usage | None:
        """None unless this call may be replayed whole."""
        rule = self.rule
        if rule is None or (rule.applies and not rule.applies(args)):
            return None
        way = tuple([_way(argument) for argument in args])
        return self._usages.get(way) or self._usages.setdefault(
            way, Usage(self.name, rule, self.declared)
        )

    def reads_attributes(self, args: tuple[Any, ...]) -> bool:
        """Whether backward looks at an attribute, such as `main_grad`, of a tensor in `args`.

        Under saved-tensor hooks it would get back another object, without that attribute.
        """
        return any(
            isinstance(each, Tensor)
            and not self._backward_names.isdisjoint(vars(each))
            and rules.gatherer(each) is None
            for each in args
        )

    def ran_raw_kernel(self, function: type) -> None:
        if not self._examined:
            self._examined = True
            if is_self_contained(function):
                self.rule = rules.Rule(applies=_all_plain)

    def failed_audit(self) -> None:
        self.rule = None
        if self.declared:
            warn(
                f"{self.name} has a rule that calls it replayable, but a second run on the same "
                "arguments gave other results. What it makes is pinned from now on."
            )


def _is_text(constant: Any) -> bool:
    return isinstance(constant, str)


def _way(argument: Any) -> Any:
    """As much of an argument as tends to choose a code path, and has few values."""
    if isinstance(argument, Tensor):
        return argument.dtype, argument.requires_grad, argument.is_contiguous()
    return argument if isinstance(argument, bool) else type(argument)


def _all_plain(args: Any) -> bool:
    return all(
        _all_plain(x) if type(x) is tuple else type(x) in CONSTANT_TYPES or isinstance(x, Tensor)
        for x in args
    )


_records: WeakKeyDictionary[type, Record] = WeakKeyDictionary()


def record_of(function: type) -> Record:
    return _records.get(function) or _records.setdefault(function, Record(function))


def declare(function: type, rule: rules.Rule) -> None:
    rules.register(function, rule)
    _records.pop(function, None)


def apply(function: type, rule: rules.Rule | None, *args: Any, **kwargs: Any) -> Any:
    result = _torch.apply_function(function, *args, **kwargs)
    if rule is not None and rule.tidy and isinstance(result, Tensor) and result.grad_fn:
        rule.tidy(result.grad_fn)
    return result
