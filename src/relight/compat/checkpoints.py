"""Stepping in for `torch.utils.checkpoint.checkpoint`, however a caller has imported it.

This may run while relight's own modules are half imported, so it needs none of them.
"""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from typing import Any

# Takes the function, its arguments and keywords, and a way to leave the call to torch.
Instead = Callable[[Any, tuple[Any, ...], dict[str, Any], Callable[[], Any]], Any]

_ALWAYS_TORCHS = ("debug", "respect_saved_tensors_hooks")


def intercept_checkpoint(instead: Instead, replace: Callable[..., None] = setattr) -> bool:
    """Send it the calls that only ask to save memory. Whether that is possible.

    Callers bind the public function at import. That is a decorator's closure, so the function in
    the closure is replaced. torch.compile knows the public one by identity, and never gets here.
    """
    import torch.utils.checkpoint

    stock: Any = torch.utils.checkpoint
    if (cell := _cell_of(stock.checkpoint)) is None:
        return False
    inner = cell.cell_contents
    parameters = inspect.signature(inner).parameters.values()
    options = {"preserve_rng_state", *(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)}

    @wraps(inner, updated=())
    def checkpoint(*args: Any, **kwargs: Any) -> Any:
        is_usual = args and callable(args[0]) and not any(map(kwargs.get, _ALWAYS_TORCHS))
        if not (is_usual and torch.is_grad_enabled()):
            return inner(*args, **kwargs)
        if (context_fn := kwargs.get("context_fn")) not in (None, stock.noop_context_fn):
            contexts = context_fn()
            kwargs["context_fn"] = lambda: contexts
            # A selective policy chooses what to keep. Any other context may change the numbers.
            if type(contexts[0]).__name__ != "_CachingTorchDispatchMode":
                return inner(*args, **kwargs)
        own = {name: value for name, value in kwargs.items() if name not in options}
        return instead(args[0], args[1:], own, partial(inner, *args, **kwargs))

    replace(cell, "cell_contents", checkpoint)
    return True


def _cell_of(public: Any) -> Any:
    real = inspect.unwrap(public)
    for cell in getattr(public, "__closure__", None) or ():
        with suppress(ValueError):  # it is empty
            if inspect.isfunction(held := cell.cell_contents) and inspect.unwrap(held) is real:
                return cell
    return None
