"""Stepping in for a function of another library, for the rest of the process."""

from collections.abc import Callable
from functools import wraps
from typing import Any


def intercept(owner: Any, name: str, instead: Callable[..., Any]) -> None:
    """Sends the calls of `owner`'s function to `instead`, with the original as first argument."""
    original = getattr(owner, name)

    @wraps(original)
    def intercepted(*args: Any, **kwargs: Any) -> Any:
        return instead(original, *args, **kwargs)

    setattr(owner, name, intercepted)
