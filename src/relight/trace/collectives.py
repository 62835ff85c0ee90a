"""Noticing collectives that no torch function names."""

from typing import Any

from relight.compat import private


class CollectiveWatch(private.DispatchMode):
    """Notices the collectives that a DTensor runs inside an ordinary call."""

    seen = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(
            hasattr(kind, "__tensor_flatten__") and "Fake" not in kind.__name__ for kind in types
        ):
            return NotImplemented  # let the subclass turn it into calls on dense tensors
        self.seen |= "c10d" in func.namespace or func.namespace in ("_dtensor", "symm_mem")
        return func(*args, **(kwargs or {}))
