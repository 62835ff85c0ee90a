"""When a block cannot be taped, and torch's own checkpoint for those cases where that is safe."""

from typing import Any

import torch
import torch.utils.checkpoint

from relight.compat import private
from relight.errors import warn

_DEVICE_TYPES = ("cpu", "cuda", "meta")


def obstacle() -> str:
    """Why nothing can be taped here and now, if so. torch's checkpoint would not be safe either."""
    if private.transforms_active() or not private.saved_hooks_allowed():
        return "a torch.func transform is active"
    if torch.jit.is_tracing():  # type: ignore[attr-defined]
        return "torch.jit is tracing"
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return "a CUDA graph is being captured"
    if private.forward_mode_active():
        return "forward-mode differentiation is active"
    if private.dispatch_modes():
        return "a TorchDispatchMode is active, and may change what calls do"
    return ""


def why_untaped(device: torch.device) -> str:
    """Says why a block on `device` cannot be taped and what `run_untaped` does, or nothing."""
    if why := obstacle():
        return f"{why}, so it runs plainly and saves no memory"
    if device.type not in _DEVICE_TYPES:
        return f"it is on {device.type}, so torch's checkpoint runs it twice"
    return ""


def run_untaped(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs) if obstacle() else stock_checkpoint(function, args, kwargs)


def is_fallback(function: Any) -> bool:
    """Whether it is one that relight itself has handed to torch's checkpoint."""
    return getattr(function, "__module__", None) == __name__


def stock_checkpoint(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    def inside(args: Any, kwargs: dict[str, Any]) -> Any:
        return function(*args, **kwargs)

    # torch restores the generators of the devices that it finds among these arguments.
    return torch.utils.checkpoint.checkpoint(inside, args, kwargs, use_reentrant=False)


compiler_has_run = False  # through some block, whose calls leave no trace from then on


@private.run_while_compiling
def note_compiler() -> None:
    global compiler_has_run
    compiler_has_run = True


@private.run_while_compiling
def warn_of_compiler() -> None:
    warn(
        "under torch.compile with fullgraph=True, each block gets torch's own checkpointing, so "
        "neither the budget nor chunk_loss applies. Leave fullgraph out to have them."
    )


def compiled_checkpoint(forward: Any, taped: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Hands a block to torch's checkpoint, which the compiler understands.

    If the compiler gives up on it, that checkpoint runs eagerly, and would run the block's Python
    twice. So the block is taped inside it then, which leaves it nothing to recompute.
    """

    def inside(*args: Any) -> Any:
        return forward(*args, **kwargs) if torch.compiler.is_compiling() else taped(args, kwargs)

    return torch.utils.checkpoint.checkpoint(inside, *args, use_reentrant=False)
