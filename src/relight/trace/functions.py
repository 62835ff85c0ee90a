"""How each custom `autograd.Function` goes on a tape.

By default the torch calls *inside* its forward are recorded like any others, so its Python never
runs again. It becomes one opaque call if a rule says so, or, checked, once it has run raw code.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any
from weakref import WeakKeyDictionary, ref

from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.nn import Parameter

from relight.compat import groups, patches, private
from relight.errors import warn
from relight.ir import ops, rules
from relight.ir.arguments import CONSTANT_TYPES
from relight.ir.op import Argument, Kind, Op
from relight.replay.saved import unpack
from relight.trace.kernels import Kernel
from relight.trace.tracker import Tracker
from relight.values import checks
from relight.values.kinds import is_dense
from relight.values.weights import is_weight

_TRIFLE = 8  # times smaller than its largest argument


class Usage:
    """What the audit has learnt about one Function, called in one way."""

    def __init__(self, name: str, rule: rules.Rule, is_flat: bool) -> None:
        self.calls = 0
        self.is_flat = is_flat  # its arguments are constants, and tensors with nothing on them
        self.op = ops.of_rule(name, rule, map(Argument, rule.writes))

    def audit_is_due(self) -> bool:
        self.calls += 1
        return checks.is_due(self.calls)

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
        # Nothing inside it can be recorded, since Inductor reuses buffers at will.
        self.compiled = function.__module__.startswith(("torch._functorch", "torch._inductor"))
        self.rule = rules.for_function(function)
        self.rows = ops.rows_by(self.rule) if self.rule else None
        if self.compiled:
            self.name = "a compiled region"
        self.pinned = Op(self.name, Kind.PINNED)
        own = ref(function)
        # Any operator may be a part of a compiled region.
        code = private.custom_operator_kernels if self.compiled else lambda: [own()]
        self.kernel = Kernel(self.name, code, function.__module__)
        self.is_raw = self.compiled  # the calls inside it do not explain its results
        self._usages: dict[tuple[Any, ...], Usage] = {}

    def usage(self, args: tuple[Any, ...]) -> Usage | None:
        """Gives what is known of this way of calling it, or None if replay could not do so."""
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
        self.rule, self.kernel.failure = None, "it failed the audit"
        warn(
            f"{self.name} has a rule that calls it replayable, but a trial on the same "
            "arguments gave other results. What it makes is pinned from now on."
        )


class RawWatch:
    """Watches one call of a Function for raw code: work that its torch calls do not explain."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self._before = tracker.unseen_bytes, tracker.unreplayed_collectives, tracker.pins_asked_for
        self._count = groups.count()

    def has_found_raw_code(self, given: list[Tensor]) -> bool:
        """Whether the Function has run so much raw code that it should be replayed whole."""
        tracker, (nbytes, collectives, pins) = self._tracker, self._before
        unseen = tracker.unseen_bytes - nbytes
        if tracker.unreplayed_collectives != collectives and groups.count() == self._count:
            return (
                False  # no number shows its collective, so no rank could tell that it replays one
            )
        if groups.count() != self._count:  # then ranks must agree, whatever their batches
            is_raw = unseen > 0 or tracker.unreplayed_collectives != collectives
        else:
            is_raw = _TRIFLE * unseen > max(
                [x.nbytes for x in given if not is_weight(x)], default=0
            )
        if not is_raw or tracker.pins_asked_for != pins:
            return False
        # A Function around this one need not be whole too.
        tracker.unseen_bytes, tracker.unreplayed_collectives = nbytes, collectives
        tracker.tape.has_new_kernel = True
        return True


def takes_subclass(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether an argument is a tensor subclass with calls of its own, which replay lacks."""
    kinds = {type(each) for each in (*args, *kwargs.values()) if isinstance(each, Tensor)}
    silent: Any = Parameter.__torch_function__
    return any(kind is not Tensor and kind.__torch_function__ is not silent for kind in kinds)


def _way(argument: Any) -> Any:
    """Describes an argument by the few facts that tend to choose a Function's code path.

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
    """Gives the function by which a tape calls `function.apply`."""
    return partial(apply, function, rule) if rule.tidy else patches.unpatched_apply(function)


def keep_identities(context_class: Any) -> None:
    """Makes a Function's saved tensors keep their attributes under saved-tensor hooks.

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
