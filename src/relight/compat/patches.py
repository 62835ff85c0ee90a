"""The changes that relight makes to torch itself. None alters what torch computes."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import wraps
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch.utils.checkpoint
import wrapt
from torch import Tensor

from relight.compat.patching import announce, once, replace
from relight.compat.private import (
    function_modes,
    is_copy_on_write,
    is_transparent,
    set_function_modes,
    without_torch_function,
)

_torch: Any = torch
_C: Any = torch._C


def unpatched_apply(cls: type) -> Callable[..., Any]:
    """`cls.apply`, past `intercept_functions`."""
    apply: Callable[..., Any] = _C._FunctionBase.__dict__["apply"].__get__(None, cls)
    return apply


def intercept_functions(apply: Callable[..., Any], begins: Callable[[Any], None]) -> None:
    """Send `autograd.Function.apply` to `apply(cls, *args)`: modes do not see it.

    From torch 2.14 it is C++ throughout, so an alias that was bound earlier escapes. Every call
    makes a context, though, and `begins(ctx)` sees those.
    """
    module = _torch.autograd.function
    is_python = isinstance(vars(module.Function)["apply"], classmethod)
    replace(
        module._SingleLevelFunction if is_python else module.Function, "apply", classmethod(apply)
    )
    replace(module.BackwardCFunction, "__init__", begins)


def saved_tensors_of(ctx: Any) -> tuple[Tensor | None, ...]:
    """`ctx.saved_tensors`, for a class that overrides it."""
    saved: tuple[Tensor | None, ...] = _C._FunctionBase.saved_tensors.__get__(ctx)
    return saved


def intercept_storage_upkeep(
    before_resize: Callable[[torch.UntypedStorage], None],
    before_write: Callable[[torch.UntypedStorage], None],
) -> None:
    """Resizing corrupts a copy-on-write storage, and `record_stream` silently skips one."""

    def before(tensor: Tensor) -> None:
        with without_torch_function():
            is_plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
            is_real = is_plain and not torch.compiler.is_compiling() and _C._has_storage(tensor)
            if is_real and is_copy_on_write(tensor):
                before_write(tensor.untyped_storage())

    announce(torch.UntypedStorage, "resize_", before_resize)
    for name in ("record_stream", "resize_", "resize_as_"):
        announce(Tensor, name, before)


def announce_resizing(after: Callable[[torch.UntypedStorage], None]) -> None:
    """FSDP frees and gathers weights in this way, which no dispatch key sees."""
    announce(torch.UntypedStorage, "resize_", after=after)


def announce_exports(exported: Callable[[torch.UntypedStorage], None]) -> None:
    """Whoever takes a tensor through DLPack may write it at any later time, unseen."""

    def after(tensor: Tensor) -> None:
        with without_torch_function():
            exported(tensor.untyped_storage())

    announce(Tensor, "__dlpack__", after=after)


class _Overlay(wrapt.ObjectProxy):  # type: ignore[type-arg]
    def __init__(self, wrapped: Any, **names: Any) -> None:
        super().__init__(wrapped)
        self._self_names = names

    def __getattr__(self, name: str) -> Any:
        return self._self_names.get(name) or getattr(self.__wrapped__, name)


def hide_copy_on_write_from_kernels() -> None:
    """torch's kernels written in Python, such as RMSNorm's on an H100, decline such a tensor.

    Another kernel would run then, and round differently from plain training.
    """
    blind = _Overlay(torch, _C=_Overlay(_C, _is_cow_tensor=lambda _: False))
    for name, module in list(sys.modules.items()):
        if name.startswith("torch._native.ops.") and vars(module).get("torch") is torch:
            replace(module, "torch", blind)


def intercept_hook_bans(before: Callable[[], None], after: Callable[[], None]) -> None:
    """`torch.func.grad` refuses to start under saved-tensor hooks, so ours must step aside."""
    autograd = _C._autograd
    ban, lift = autograd._saved_tensors_hooks_disable, autograd._saved_tensors_hooks_enable

    def _saved_tensors_hooks_disable(*args: Any, **kwargs: Any) -> None:
        before()
        ban(*args, **kwargs)

    def _saved_tensors_hooks_enable() -> None:
        lift()
        after()

    replace(autograd, "_saved_tensors_hooks_disable", _saved_tensors_hooks_disable)
    replace(autograd, "_saved_tensors_hooks_enable", _saved_tensors_hooks_enable)


@once
def announce_torchscript(before: Callable[[], None]) -> None:
    """A scripted function takes its tensors in C++, past every mode."""
    for owner in (_C.ScriptFunction, _C.ScriptMethod):
        announce(owner, "__call__", lambda _: before())


@once
def announce_module_state(after: Callable[[torch.nn.Module], None]) -> None:
    """A copy of a module is given its state by `__setstate__`."""
    announce(torch.nn.Module, "__setstate__", after=after)


@contextmanager
def watch_stock_checkpoints(bypass: bool) -> Iterator[list[None]]:
    """Gives a list with an item for each call of torch's checkpoint, and can make them plain calls.

    Callers bind `checkpoint` itself at import, so the two names that it looks up are replaced.
    """
    calls: list[None] = []
    stock: Any = torch.utils.checkpoint
    reentrant, other = stock.CheckpointFunction, stock._checkpoint_without_reentrant_generator

    def apply(function: Any, preserve: bool, *args: Any) -> Any:
        calls.append(None)
        return function(*args) if bypass else reentrant.apply(function, preserve, *args)

    def generator(*args: Any, **kwargs: Any) -> Any:
        calls.append(None)
        return (step for step in [None]) if bypass else other(*args, **kwargs)

    with (
        mock.patch.object(stock, "CheckpointFunction", SimpleNamespace(apply=apply)),
        mock.patch.object(stock, "_checkpoint_without_reentrant_generator", generator),
    ):
        yield calls


def announce_backward(before: Callable[[Tensor], None], after: Callable[[Tensor], None]) -> None:
    announce(Tensor, "backward", before, at_last=after)


def hide_transparent_modes_from_fast_paths() -> None:
    """In evaluation, torch's own attention layers run other kernels under any mode."""
    # TorchScript knows the original by its identity, and would try to compile this one.
    _torch.jit._builtins._register_builtin(_has_torch_function, "aten::has_torch_function")
    replace(_torch.overrides, "has_torch_function", _has_torch_function)


def _has_torch_function(arguments: Any) -> bool:
    if torch.compiler.is_compiling() or not any(map(is_transparent, modes := function_modes())):
        return bool(_C._has_torch_function(arguments))
    set_function_modes([each for each in modes if not is_transparent(each)])
    try:
        return bool(_C._has_torch_function(arguments))
    finally:
        set_function_modes(modes)


def intercept_backward(around: Callable[[Any], AbstractContextManager[None]]) -> None:
    """A backward keeps the thread-local state of its start, so no hook inside can change that."""
    run = _torch.autograd._engine_run_backward

    @wraps(run)
    def _engine_run_backward(roots: Any, *args: Any, **kwargs: Any) -> Any:
        with around(roots):
            return run(roots, *args, **kwargs)

    replace(_torch.autograd, "_engine_run_backward", _engine_run_backward)
