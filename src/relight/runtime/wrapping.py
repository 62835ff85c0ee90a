"""Wraps a module's forward in place: no name changes, and copying and pickling still work."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import ref

import torch
from torch import Tensor, nn

from relight import _torch
from relight.runtime.manager import Manager

_ATTRIBUTE = "_relight"


class Role:
    """What relight does around one module's forward. Only its manager and name are copied."""

    def __init__(self, manager: Manager, name: str) -> None:
        self.manager = manager
        self.name = name

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.manager, self.name)

    def run(self, module: Any, forward: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def compiled(self, module: Any, forward: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Stands in for `run` while torch.compile traces."""
        return forward(*args, **kwargs)

    def untaped(self, module: Any, forward: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Stands in for `run` on a torch that has failed the probes."""
        return forward(*args, **kwargs)


class Forward:
    def __init__(self, module: nn.Module, role: Role | None, inner: Any) -> None:
        self.module = ref(module)  # weakly, so that deleting a model needs no garbage collection
        self.inner = inner  # a forward that was already set on the instance, if any
        self.role: Role | None = None
        self.assign(role)

    def assign(self, role: Role | None) -> None:
        self.role = role
        if role is not None and (module := self.module()) is not None:
            role.manager.modules.add(module)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The forward underneath. Trainer reads its signature to choose the dataset's columns."""
        module = self.module()
        if module is None:
            raise ReferenceError("relight: this forward's module is gone; keep a reference to it")
        return self.inner or partial(type(module).forward, module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        role, forward = self.role, self.__wrapped__
        if role is None or role.manager.paused or not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        if role.manager.failure:
            return role.untaped(self.module(), forward, args, kwargs)
        if torch.compiler.is_compiling():
            return role.compiled(self.module(), forward, args, kwargs)
        return role.run(self.module(), forward, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return Forward, (self.module(), self.role, self.inner)

    def replicate(self) -> nn.Module:
        """DataParallel's copy of the module, with a forward of its own."""
        module = self.module()
        replica: nn.Module = getattr(type(module), _torch.REPLICATE)(module)
        own = Forward(replica, None, self.inner)
        own.role = self.role
        _attach(replica, own)
        return replica


def _attach(module: nn.Module, forward: Forward) -> None:
    vars(module).update({"forward": forward, _ATTRIBUTE: forward})
    vars(module)[_torch.REPLICATE] = forward.replicate


def wrap(module: nn.Module, role: Role) -> None:
    if (forward := vars(module).get(_ATTRIBUTE)) is not None:
        forward.assign(role)
    else:
        _attach(module, Forward(module, role, vars(module).get("forward")))


def unwrap(module: nn.Module) -> None:
    state = vars(module)
    if _ATTRIBUTE not in state:
        return
    forward: Forward = state[_ATTRIBUTE]
    forward.role = None
    # If another library has wrapped ours since, ours stays in its chain and does nothing.
    if state.setdefault("forward", forward) is forward:
        del state["forward"], state[_ATTRIBUTE], state[_torch.REPLICATE]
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


def role_of(module: nn.Module) -> Role | None:
    forward = vars(module).get(_ATTRIBUTE)
    return forward.role if forward else None


def roles_in(model: nn.Module) -> Iterator[tuple[nn.Module, Role]]:
    for module in model.modules():
        if (role := role_of(module)) is not None:
            yield module, role


def manager_of(model: nn.Module) -> Manager | None:
    return next((role.manager for _, role in roles_in(model)), None)


def first_tensor(item: Any) -> Tensor | None:
    """The hidden state, among a block's arguments or results."""
    if isinstance(item, Tensor):
        return item
    if isinstance(item, list | tuple | dict):
        for each in item.values() if isinstance(item, dict) else item:
            if (found := first_tensor(each)) is not None:
                return found
    return None


def bytes_of(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()
