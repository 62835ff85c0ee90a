"""Wraps a module's forward in place: no name changes, and copying and pickling still work."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from types import MethodType
from typing import Any, ClassVar
from weakref import WeakSet, ref

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from relight.compat import dynamo, modules, patches
from relight.model.compiling import around
from relight.model.manager import Manager
from relight.saved import FORMAT, restore

_ATTRIBUTE = "_relight"
_all: WeakSet["Forward"] = WeakSet()


class Wrapper:
    """What relight does around one module's forward. Its manager, name and flags are copied."""

    kind: ClassVar[str]  # by which a saved model names it
    needs_tapes: ClassVar[bool] = True  # so it does nothing on a torch that has failed the probes

    def __init__(self, manager: Manager, name: str) -> None:
        self.manager = manager
        self.name = name
        self.off = False  # by the switch of its part of the model
        self.is_head = False  # it gives logits

    def run(self, module: Any, forward: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def compiled(self, module: Any, forward: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Stands in for `run` while torch.compile traces, and allows no graph break."""
        return forward(*args, **kwargs)

    def passes(self) -> None:
        """The module is about to run with no tape."""

    def without_gradients(self, module: Any, forward: Any, args: Any, kwargs: Any) -> Any:
        return forward(*args, **kwargs)


class Forward:
    def __init__(self, module: nn.Module, wrapper: Wrapper | None, inner: Any) -> None:
        self.module = ref(module)  # weakly, so that deleting a model needs no garbage collection
        self.inner = inner  # a forward that was already set on the instance, if any
        self.wrapper: Wrapper | None = None
        self.assign(wrapper)
        _all.add(self)

    def assign(self, wrapper: Wrapper | None) -> None:
        self.wrapper = wrapper
        if wrapper is not None and (module := self.module()) is not None:
            patches.announce_module_state(_after_copying)
            wrapper.manager.books.inventory.add([module])

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The forward underneath. Trainer reads its signature to choose the dataset's columns."""
        module = self.module()
        if module is None:
            raise ReferenceError("relight: this forward's module is gone; keep a reference to it")
        return self.inner or partial(type(module).forward, module)

    @property
    def __self__(self) -> nn.Module | None:
        return self.module()

    @property
    def __func__(self) -> "Unbound":
        """Libraries take a forward for a method: they wrap its function, and bind that again."""
        return Unbound(self)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        wrapper = self.wrapper
        if wrapper is None or (wrapper.manager.failure and wrapper.needs_tapes):
            return self.__wrapped__(*args, **kwargs)
        if wrapper.off or wrapper.manager.paused or not torch.is_grad_enabled():
            if not torch.compiler.is_compiling():
                wrapper.passes()
                # Trainers switch checkpointing off around such a pass, and the loss is still ours.
                if not torch.is_grad_enabled() and dynamo.watcher() is None:
                    return wrapper.without_gradients(self.module(), self.__wrapped__, args, kwargs)
            return self.__wrapped__(*args, **kwargs)
        if torch.compiler.is_compiling():
            backend = dynamo.tracing_for() if is_dynamo_compiling() else dynamo.WHOLE
            if backend == dynamo.OWN_BACKEND:
                return self.__wrapped__(*args, **kwargs)
            if backend == dynamo.WHOLE or wrapper.manager.failure:
                return wrapper.compiled(self.module(), self.__wrapped__, args, kwargs)
            return _run_outside_compiler(self, wrapper, backend, args, kwargs)
        # It may have given up on this frame, but not on the next.
        if not wrapper.manager.failure and dynamo.watcher() is not None:
            return _run_outside_compiler(
                self, wrapper, wrapper.manager.compiler.user_backend, args, kwargs
            )
        return wrapper.run(self.module(), self.__wrapped__, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        state = None
        if (own := self.wrapper) is not None:
            settings = own.manager.saved_state()
            state = {"kind": own.kind, "name": own.name, "off": own.off, "settings": settings}
            state["is_head"] = own.is_head
        return restore, (FORMAT, "forward", self.module(), self.inner, state)


@dynamo.outside
def _run_outside_compiler(
    forward: Forward, wrapper: Wrapper, backend: str, args: Any, kwargs: dict[str, Any]
) -> Any:
    """Runs a wrapper outside the user's graph, which could not hold a changing plan."""
    wrapper.manager.compiler.user_backend = backend
    before, around.is_inductor = around.is_inductor, backend == dynamo.INDUCTOR
    try:
        return wrapper.run(forward.module(), forward.__wrapped__, args, kwargs)
    finally:
        around.is_inductor = before


class Unbound:
    """A `Forward` as a function of its module, so that a copy of the module runs itself.

    It has no `__wrapped__`, which accelerate would follow past relight when it unwraps a model.
    """

    __slots__ = ("forward",)
    __name__ = "forward"

    def __init__(self, forward: Forward) -> None:
        self.forward = forward

    @property
    def __signature__(self) -> inspect.Signature:
        bound = inspect.signature(self.forward)
        first = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
        return bound.replace(parameters=[first, *bound.parameters.values()])

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        forward = vars(module).get(_ATTRIBUTE) or partial(type(module).forward, module)
        return forward(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        """Equals its own forward, so that accelerate puts that back when it unwraps a model."""
        return self.forward is (other.forward if isinstance(other, Unbound) else other)

    def __hash__(self) -> int:
        return hash(self.forward)


class Replicator:
    """Makes DataParallel's copy of a module, with a forward of its own."""

    def __init__(self, forward: Forward) -> None:
        self.forward = forward

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, (FORMAT, "replicator", self.forward)

    def __call__(self) -> nn.Module:
        module = self.forward.module()
        replica: nn.Module = getattr(type(module), modules.REPLICATE)(module)
        _attach_like(self.forward, replica)
        return replica


def _attach_like(original: Forward, copy: nn.Module) -> None:
    own = Forward(copy, None, original.inner)
    own.wrapper = original.wrapper
    _attach(copy, own)


def _after_copying(module: nn.Module) -> None:
    """Gives a `copy.copy` its own forward. The original's would run the original's layers."""
    forward = vars(module).get("forward")
    if isinstance(forward, Forward) and forward.module() is not module:
        _attach_like(forward, module)


def _attach(module: nn.Module, forward: Forward) -> None:
    vars(module).update({"forward": forward, _ATTRIBUTE: forward})
    vars(module)[modules.REPLICATE] = Replicator(forward)


def mend(module: nn.Module) -> None:
    """Puts our forward back where a library has bound it again, or the class's in its place."""
    state = vars(module)
    if _ATTRIBUTE in state and isinstance(present := state.get("forward"), MethodType):
        if isinstance(present.__func__, Unbound):
            state["forward"] = state[_ATTRIBUTE]
        elif present.__func__ in (type(module).forward, inspect.unwrap(type(module).forward)):
            state["forward"], state[_ATTRIBUTE].inner = state[_ATTRIBUTE], present


def wrap(module: nn.Module, wrapper: Wrapper) -> None:
    if (forward := vars(module).get(_ATTRIBUTE)) is not None:
        forward.assign(wrapper)
    else:
        _attach(module, Forward(module, wrapper, vars(module).get("forward")))


def unwrap(module: nn.Module) -> None:
    state = vars(module)
    if _ATTRIBUTE not in state:
        return
    mend(module)
    forward: Forward = state[_ATTRIBUTE]
    forward.wrapper = None
    # If another library has wrapped ours since, ours stays in its chain and does nothing.
    if state.setdefault("forward", forward) is forward:
        del state["forward"], state[_ATTRIBUTE], state[modules.REPLICATE]
        if forward.inner is not None:
            state["forward"] = forward.inner


@contextmanager
def swapped_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    before = vars(module).get("forward")
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]
        if before is not None:
            vars(module)["forward"] = before


def any_is_wrapped() -> bool:
    return any(each.wrapper for each in list(_all))


def wrapper_of(module: nn.Module) -> Wrapper | None:
    forward = vars(module).get(_ATTRIBUTE)
    return forward.wrapper if forward else None


def wrappers_in(model: nn.Module) -> Iterator[tuple[nn.Module, Wrapper]]:
    for module in model.modules():
        if (wrapper := wrapper_of(module)) is not None:
            yield module, wrapper


def blocks_in(model: nn.Module) -> Iterator[tuple[nn.Module, Wrapper]]:
    return (each for each in wrappers_in(model) if each[1].kind == "block")


def manager_of(model: nn.Module) -> Manager | None:
    """Finds the manager by the model's blocks, since an embedding may be shared."""
    return next(
        (wrapper.manager for _, wrapper in chain(blocks_in(model), wrappers_in(model))), None
    )


def first_tensor(item: Any) -> Tensor | None:
    """The hidden state, among a block's arguments or results."""
    if isinstance(item, Tensor):
        return item
    if isinstance(item, list | tuple | dict):
        for each in item.values() if isinstance(item, dict) else item:
            if (found := first_tensor(each)) is not None:
                return found
    return None
