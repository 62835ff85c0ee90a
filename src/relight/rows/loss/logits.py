"""Logits that note what is done to them, until a loss takes them chunk by chunk."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import ref

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from relight.compat import private, swapping
from relight.rows.lazy import (
    STATE,
    Lazy,
    asks_only_for_shape,
    is_unmade,
    lazy_for,
    name_of,
    real_if_made,
    state_of,
    with_real_tensors,
)
from relight.rows.loop import unobserved
from relight.rows.loss.family import LogitsState, check_unwritten, is_ours
from relight.rows.loss.head import HeadCall, Held, graft
from relight.rows.loss.noting import out_of_place, proved
from relight.rows.loss.reductions import reduced
from relight.rows.operation import as_tuple, without_example
from relight.rows.pending import Pending, Result
from relight.trace import recorder
from relight.values import engines

_ABOUT_GRAPH = "grad_fn", "is_leaf", "_base", "output_nr"
_DDP_NODE = "_DDPSinkBackward"  # on every output, with find_unused_parameters or static_graph


class LazyLogits(Lazy):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        if asks_only_for_shape(func):
            return super().__torch_function__(func, types, args, kwargs)
        is_engines = name == "register_hook" and _is_engine_hook(args[1])
        if (is_engines or name in _ABOUT_GRAPH) and is_unmade(args[0]) and is_ours(args[0]):
            state_of(args[0]).heads[0].has_engine_nodes |= is_engines
            with private.without_subclasses():
                return func(*args, **kwargs)
        func, args = without_example(name, func, args)
        listed = args[0] if args and type(args[0]) in (list, tuple) else ()
        lazies = [each for each in (*listed, *args, *kwargs.values()) if type(each) is cls]
        if name in ("register_hook", "retain_grad") and not is_engines:
            _refuse_if_bypassed(f"{name} on", args[0])
        elif name in ("grad", "backward"):
            _refuse_if_bypassed("a gradient with respect to", (args[1:], kwargs.get("inputs")))
        elif any(map(is_unmade, lazies)) and all(map(_can_note, filter(is_unmade, lazies))):
            args = [real_if_made(each) for each in args]
            kwargs = {key: real_if_made(each) for key, each in kwargs.items()}
            result = reduced(func, args, kwargs)
            if result is not None or (result := _note(name, func, args, kwargs)) is not None:
                return result
        args, kwargs = with_real_tensors((args, kwargs), name)
        return func(*args, **kwargs)


class _Deferring(TorchFunctionMode):
    def __init__(self, head: HeadCall, width: int) -> None:
        self.head, self.width, self.trains = head, width, torch.is_grad_enabled()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, head, tensors = kwargs or {}, self.head, list[Tensor]()
        is_own = func is private.native_linear and torch.is_grad_enabled() is self.trains
        if is_own and args[1:] and set(types) <= {Tensor} and len(args[1]) == self.width:
            with unobserved():
                if args[0].ndim > 1 and (operation := proved(func, args, kwargs, tensors)):
                    # Such logits are often kept across steps, or nobody has asked for lazy ones.
                    keeps = not (self.trains and head.room.books.options.chunk_loss)
                    reads = [Held(x, keeps, head.is_sharded and x is not args[0]) for x in tensors]
                    value, made = Result(Pending(operation, (*reads,)), 0), operation.results[0]
                    head.logits, head.itemsize = made.size.numel(), made.dtype.itemsize
                    head.room.hold(args[0])
                    return _lazy(LogitsState(value, (head,)), args[0].device, [])
        return func(*args, **kwargs)


@contextmanager
def deferring(head: HeadCall, width: int) -> Iterator[None]:
    """Inside, a linear layer with `width` outputs gives lazy logits."""
    recorder.stand_ins[LazyLogits] = _apply_function
    private.insert_innermost_mode(mode := _Deferring(head, width))
    try:
        yield
    finally:
        private.remove_mode(mode)


def _lazy(state: LogitsState, device: torch.device, parents: list[Tensor]) -> Tensor:
    lazy = lazy_for(LazyLogits, state, device, partial(check_unwritten, state.heads), parents)
    for head in state.heads:
        head.lazies.append(ref(lazy))
    return lazy


def _can_note(lazy: Tensor) -> bool:
    state = state_of(lazy)
    # A checkpoint's second run may find the logits real, and would then save other tensors.
    is_checkpointed = private.top_saved_hooks() not in (None, state.heads[0].saved_hooks)
    return state.real is None and is_ours(lazy) and not (state.is_stale or is_checkpointed)


def _note(name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The call's lazy results, or None if it takes the real logits."""
    pure, tensors, trains = out_of_place(name), list[Tensor](), torch.is_grad_enabled()
    with unobserved(), torch.inference_mode(False), torch.set_grad_enabled(trains):
        if (operation := proved(pure or func, args, kwargs, tensors)) is None:
            return None
        first, lazies = tensors[0], list(filter(is_unmade, tensors))
        if operation.is_identity:
            return first
        if pure:
            given, result = operation.inputs[0], operation.results[0]
            is_free = is_unmade(first) and swapping.works() and not private.is_held_by_cpp(first)
            if not is_free or result._replace(stride=given.stride) != given:
                return None
            operation = replace(operation, results=(given,))
        reads = [state_of(x).value if is_unmade(x) else Held(x, True) for x in tensors]
        call = Pending(operation, (*reads,))
        heads = (*{head: None for each in lazies for head in state_of(each).heads},)
        writes = state_of(first).writes if pure or operation.is_view or name == "detach" else {}
        states = [LogitsState(each, heads, writes) for each in call.results]
        made = [_lazy(each, lazies[0].device, lazies) for each in states]
        if pure:
            return _overwritten(first, made[0], func)
        return (*made,) if operation.gives_tuple else made[0]


def _overwritten(lazy: Tensor, made: Tensor, in_place: Any) -> Tensor:
    """Applies an in-place call to lazy logits. Other views get it if they become real."""
    state = vars(lazy)[STATE] = state_of(made)
    state.writes[state.value.call] = in_place
    swapping.swap(lazy, made)
    for view in state.heads[0].unmade():
        if (own := state_of(view)).writes is state.writes:
            own.heads = state.heads  # it now follows from all that the write has read
            for head in state.heads[1:]:
                head.lazies.append(ref(view))
    return lazy


def _apply_function(proceed: Any, function: type, args: Any, kwargs: dict[str, Any]) -> Any:
    """Autograd takes a Function's inputs past `__torch_function__`, so it gets the real ones.

    An engine's passes all on, and needs only that backward comes by. It gets a token instead.
    """
    if function.__module__.startswith(f"{__package__}."):
        return proceed(function, args, kwargs)
    node = f"{function.__name__}Backward"
    passes_on = node == _DDP_NODE or any(node in x.transparent_nodes for x in engines.registered)

    def given(item: Any) -> Any:
        if type(item) is LazyLogits and passes_on and _can_note(item):
            return graft(torch.zeros((), device=item.device), None, item)
        return with_real_tensors(item, function.__name__) if type(item) is LazyLogits else item

    own = tuple(map(given, args))
    result = proceed(function, own, {key: given(each) for key, each in kwargs.items()})
    if not passes_on:
        return result
    results = list(as_tuple(result))
    for at in range(-len(results), 0):
        if is_unmade(args[at]):
            state, is_copy = state_of(args[at]), not results[at].is_set_to(own[at])
            state.heads[0].has_engine_nodes = True
            with unobserved():
                lazy = _lazy(replace(state), args[at].device, [results[at]])
            results[at] = lazy.clone() if is_copy else lazy
    return results[0] if isinstance(result, Tensor) else (*results,)


def _refuse_if_bypassed(what: str, items: Any) -> None:
    for each in private.tree_leaves(items):
        is_trained = type(each) is LazyLogits and state_of(each).value.outline.requires_grad
        if is_trained and any(head.went_into_loss for head in state_of(each).heads):
            raise RuntimeError(
                f"relight: {what} the logits would never see the loss's gradient, which "
                "chunk_loss=True computes without them. Turn chunk_loss off."
            )


def _is_engine_hook(hook: Any) -> bool:
    """Engines hook every output only to learn that backward has begun."""
    owner = getattr(getattr(hook, "func", hook), "__module__", "")
    return str(owner).startswith(tuple(engine.package for engine in engines.registered))


private.hide_from_dynamo(LazyLogits.__torch_function__, _apply_function)
