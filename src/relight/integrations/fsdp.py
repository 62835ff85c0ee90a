"""FSDP 1 and 2, which free a unit's weights by resizing their storage, and fill it again.

A unit around a block is gathered before the block's backward. One inside it is not, so a tape
notes those, and gathers them as its backward begins, where stock checkpointing does too.
"""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from torch.compiler import is_compiling

from relight.compat import fsdp, modules
from relight.trace import recorder
from relight.values import engines
from relight.values.engines import Engine


def _off_the_tape(move: Callable[..., Any], gather_again: Callable[..., None] | None) -> Any:
    @wraps(move)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or (recording := recorder.current.recorder) is None:
            return move(*args, **kwargs)
        if gather_again is not None:
            units = recording.writer.tracker.tape.inner_units
            units.setdefault(id(args[0]), partial(gather_again, *args))
        with recorder.paused():
            return move(*args, **kwargs)

    return wrapper


def _prepare() -> bool:
    if not fsdp.is_loaded():
        return False
    for owner, name, gather_again in fsdp.movers():
        setattr(owner, name, _off_the_tape(getattr(owner, name), gather_again))
    return True


engines.registered.append(
    Engine("torch.distributed", modules.is_fsdp_unit, modules.is_fsdp_managed, prepare=_prepare)
)
