"""The one list of what relight has changed in torch, and how each change is undone.

`patches.py` says why each is made. A name that this torch lacks raises, which fails the probes.
"""

import threading
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec

from torch.compiler import is_dynamo_compiling

from relight.compat.private import hide_from_dynamo

P = ParamSpec("P")

_lock = threading.RLock()
_undos: list[Callable[[], object]] = []
_made: set[object] = set()
_ABSENT = object()


def once(make: Callable[P, None]) -> Callable[P, None]:
    """Makes a function that patches torch run only once, until `undo_all`."""

    @wraps(make)
    def unless_made(*args: P.args, **kwargs: P.kwargs) -> None:
        if make not in _made:
            with _lock:
                if make not in _made:
                    make(*args, **kwargs)
                    _made.add(make)

    return unless_made


def replace(owner: Any, name: str, new: Any) -> None:
    found = getattr(owner, name)
    before = vars(owner).get(name, _ABSENT) if hasattr(owner, "__dict__") else found

    def undo() -> None:
        # Somebody may have wrapped ours since. It then stays in their chain, and only passes on.
        if (vars(owner).get(name) if hasattr(owner, "__dict__") else getattr(owner, name)) is new:
            delattr(owner, name) if before is _ABSENT else setattr(owner, name, before)

    setattr(owner, name, new)
    _undos.append(undo)


def announce(
    owner: Any, name: str, before: Any = None, after: Any = None, at_last: Any = None
) -> None:
    """Calls these around each call of that function, with its first argument.

    `after` needs the call to succeed, and `at_last` does not.
    """
    function = getattr(owner, name)

    @wraps(function)
    def announced(*args: Any, **kwargs: Any) -> Any:
        if before is not None and not is_dynamo_compiling():
            before(*args[:1])
        try:
            result = function(*args, **kwargs)
        finally:
            if at_last is not None and not is_dynamo_compiling():
                at_last(*args[:1])
        if after is not None and not is_dynamo_compiling():
            after(*args[:1])
        return result

    hide_from_dynamo(announced)  # or after a graph break it would be traced, and tell nobody
    replace(owner, name, announced)


def hook(register: Callable[[Any], Any], function: Any) -> None:
    """Registers `function` by one of torch's `register` functions, until `undo_all`."""
    _undos.append(register(function).remove)


def undo_all() -> None:
    with _lock:
        while _undos:
            _undos.pop()()
        _made.clear()
