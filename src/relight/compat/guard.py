"""Leaves torch as it was found, wherever Ctrl-C lands.

A `finally` is not enough, since the interrupt may come inside it, or just before its `try`. But it
comes once. So the repair is made one level further out, where it runs only after an exception.
"""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

from relight.compat import private

T = TypeVar("T")


class _Owed(threading.local):
    def __init__(self) -> None:
        self.undos: list[Callable[[], object]] = []


_owed = _Owed()


def owe(undo: Callable[[], object]) -> int:
    """Notes how to undo a coming change. `undo` must be harmless if that was not made whole."""
    _owed.undos.append(undo)
    return len(_owed.undos) - 1


def repay(debt: int) -> None:
    """Undoes the change for which `owe` gave this, and all later ones."""
    while len(_owed.undos) > debt:
        _owed.undos[-1]()
        _owed.undos.pop()


def guarded(work: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    depth, modes, hooks = len(_owed.undos), private.function_modes(), private.top_saved_hooks()
    try:
        return work(*args, **kwargs)
    except BaseException:
        while len(_owed.undos) > depth:
            _owed.undos.pop()()
        private.set_function_modes(modes)
        while (top := private.top_saved_hooks()) != hooks and top and _is_ours(top[1]):
            private.pop_saved_hooks()
        raise


def _is_ours(hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("relight.")


private.hide_from_dynamo(guarded)
