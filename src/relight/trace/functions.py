"""How each custom `autograd.Function` goes on a tape.

By default the torch calls *inside* its forward are recorded like any others, so its Python never
runs again, and whatever a raw kernel touches is pinned. It becomes one opaque, replayable call
only if a rule says so.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.nn import Parameter

from relight.compat import patches, private
from relight.errors import warn
from relight.ir import ops, rules
from relight.ir.arguments import CONSTANT_TYPES
from relight.ir.op import Argument
from relight.replay import audit
from relight.replay.saved import unpack
from relight.values.kinds import is_dense


class Usage:
    """What the audit has learnt about one Function, called in one way."""

    def __init__(self, name: str, rule: rules.Rule, is_flat: bool) -> None:
        self.calls = 0
        self.is_flat = is_flat  # its arguments are constants, and tensors with nothing on them
        self.op = ops.of_rule(name, rule, map(Argument, rule.writes))

    def audit_is_due(self) -> bool:
        self.calls += 1
        return audit.is_due(self.calls)

    def learn(self, places: set[int], leaves_gaps: bool) -> None:
        writes = tuple(sorted({*self.op.writes, *map(Argument, places)}))
        if writes != self.op.writes or leaves_gaps > self.op.leaves_gaps:
            self.op = replace(
                self.op, writes=writes, leaves_gaps=leaves_gaps or self.op.leaves_gaps
            )


class Facts:
    """What is known of one Function."""

    def __init__(self, function: Any) -> None:
        self.name = function.__name__
        # Inductor reuses buffers at will, and a compiled graph may hold collectives.
        self.compiled = function.__module__.startswith(("torch._functorch", "torch._inductor"))
        self.rule = rules.for_function(function)
        self._usages: dict[tuple[Any, ...], Usage] = {}

    def usage(self, args: tuple[Any, ...]) -> Usage | None:
        """None unless this call may be replayed whole."""
        rule = self.rule
        if rule is None or (rule.applies and not rule.applies(args)):
            return None
        way = tuple(map(_way, args))
        if None in way:
            return None
        if (found := self._usages.get(way)) is None:
            is_flat = all(
                not vars(x) if isinstance(x, Tensor) else type(x) in CONSTANT_TYPES for x in args
            )
            found = self._usages[way] = Usage(self.name, rule, is_flat)
        return found

    def failed_audit(self) -> None:
        self.rule = None
        warn(
            f"{self.name} has a rule that calls it replayable, but a second run on the same "
            "arguments gave other results. What it makes is pinned from now on."
        )


def _way(argument: Any) -> Any:
    """As much of an argument as tends to choose a code path, and has few values.

    None for a tensor that replay could not give it again: that has only plain, dense ones.
    """
    if isinstance(argument, Tensor):
        if not (
            is_dense(argument) and (type(argument) is Tensor or isinstance(argument, Parameter))
        ):
            return None
        return argument.dtype, argument.requires_grad, argument.is_contiguous(), not vars(argument)
    return argument if isinstance(argument, bool) else type(argument)


_facts: WeakKeyDictionary[type, Facts] = WeakKeyDictionary()


def facts_of(function: type) -> Facts:
    return _facts.get(function) or _facts.setdefault(function, Facts(function))


def declare(function: type, rule: rules.Rule) -> None:
    rules.register(function, rule)
    _facts.pop(function, None)


def apply(function: type, rule: rules.Rule | None, *args: Any, **kwargs: Any) -> Any:
    result = patches.unpatched_apply(function)(*args, **kwargs)
    if rule is not None and rule.tidy and isinstance(result, Tensor) and result.grad_fn:
        rule.tidy(result.grad_fn)
    return result


@lru_cache(maxsize=256)  # a line knows its function by identity
def caller(function: type, rule: rules.Rule) -> Callable[..., Any]:
    """`function.apply`, as a tape makes it."""
    return partial(apply, function, rule) if rule.tidy else patches.unpatched_apply(function)


def keep_identities(context_class: Any) -> None:
    """Under saved-tensor hooks, backward gets other objects than forward saved.

    It may look at what hangs on them, such as `main_grad` or a scale, so that is put back.
    """
    if "saved_tensors" not in vars(context_class):
        context_class.save_for_backward = _save_for_backward
        context_class.saved_tensors = property(_saved_tensors)


def _save_for_backward(ctx: Any, *tensors: Any) -> None:
    FunctionCtx.save_for_backward(ctx, *tensors)
    if (hooks := private.top_saved_hooks()) is None or hooks[1] is not unpack:
        return
    ctx._relight_originals = [
        vars(each) if type(each) is Tensor else _original(each) for each in tensors
    ]


def _original(tensor: Any) -> Any:
    return tensor if isinstance(tensor, Parameter) else getattr(tensor, "__dict__", None)


def _saved_tensors(ctx: Any) -> tuple[Tensor | None, ...]:
    tensors = list(patches.saved_tensors_of(ctx))
    for place, original in enumerate(vars(ctx).get("_relight_originals", ())[: len(tensors)]):
        if isinstance(original, Tensor):
            tensors[place] = original
        elif original and type(tensors[place]) is Tensor:
            vars(tensors[place]).update(original)
    return tuple(tensors)
