"""What sharding engines forbid a block."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from relight import _torch
from relight.tape import recorder

# By the attribute with which an engine marks its modules: what to do before taping anything.
preparers: dict[str, Callable[[], None]] = {}


def prepare() -> None:
    for each in preparers.values():
        each()


def gathers_by_hand(module: nn.Module) -> bool:
    """Whether replay must gather this module's weights itself, on every rank alike."""
    return not preparers.keys().isdisjoint(vars(module))


def is_sharded(module: nn.Module) -> bool:
    """Whether its weights may be away while another block's backward runs."""
    return bool(_torch.shard_kind(module)) or gathers_by_hand(module)


def inner_units(block: nn.Module) -> list[nn.Module]:
    """FSDP units inside a block. Their weights are not back when the block is replayed."""
    return [m for m in block.modules() if m is not block and _torch.shard_kind(m) == "own"]


@contextmanager
def off_the_tape(modules: list[nn.Module]) -> Iterator[None]:
    pauses: list[Any] = []

    def pause(*_: Any) -> None:
        pauses.append(recorder.paused())
        pauses[-1].__enter__()

    def resume(*_: Any) -> None:
        pauses.pop().__exit__(None, None, None)

    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(module.register_forward_pre_hook(pause, prepend=True))
            stack.enter_context(module.register_forward_hook(resume, always_call=True))
        yield
