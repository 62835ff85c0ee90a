"""Reading and rewinding random number generators."""

import ctypes
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar
from weakref import WeakSet

import torch
from torch import Generator, Tensor

from relight.compat import guard
from relight.compat.settings import LOCK

T = TypeVar("T")
Draws = tuple[tuple[Generator, bytes], ...]

_CONTAINERS = list, tuple, dict


_trainers: dict[torch.device, WeakSet[threading.Thread]] = {}


def is_contested(device: torch.device) -> bool:
    """Notes that this thread trains there. Whether another may draw between any two of its calls.

    A thread that is not the main one may have siblings that have yet to reach their first block.
    """
    own = threading.current_thread()
    with LOCK:
        (threads := _trainers.setdefault(device, WeakSet())).add(own)
        if len(threads) > 1 and any(each is not own and each.is_alive() for each in threads):
            return True
    return device.type == "cpu" and own is not threading.main_thread()


def default_generators() -> Sequence[Generator]:
    if torch.cuda.is_initialized():
        return torch.default_generator, *torch.cuda.default_generators
    return (torch.default_generator,)


def generators_for(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Generator]:
    """Lists the generators that a call can draw from: its own, the CPU's and its GPUs'."""
    found, gpus = [torch.default_generator], set[int | None]()
    for leaf in _leaves([*args, *kwargs.values()]):
        if isinstance(leaf, Tensor):
            if leaf.is_cuda:
                gpus.add(leaf.device.index)
        elif isinstance(leaf, Generator):
            found.append(leaf)
    named = kwargs.get("device")
    if named is None and not gpus and torch.cuda.is_initialized():
        named = torch.get_default_device()  # which `set_default_tensor_type` moves too
    if named is not None and torch.device(named).type == "cuda":
        torch.cuda.init()
        gpus.add(torch.device(named).index)
    if not gpus:
        return found
    indices = {torch.cuda.current_device() if each is None else each for each in gpus}
    return found + [torch.cuda.default_generators[index] for index in sorted(indices)]


def _leaves(items: Sequence[Any]) -> Iterator[Any]:
    for item in items:
        if isinstance(item, _CONTAINERS):
            yield from _leaves(list(item.values()) if isinstance(item, dict) else item)
        else:
            yield item


def state_of(generator: Generator) -> bytes:
    """Gives a generator's state as bytes, which compare quickly and are no tensor memory."""
    state = generator.get_state()
    return ctypes.string_at(state.data_ptr(), state.numel())


def states_of(generators: Sequence[Generator]) -> Draws:
    return tuple([(generator, state_of(generator)) for generator in generators])


def moved(before: Draws) -> Draws:
    return tuple([pair for pair in before if state_of(pair[0]) != pair[1]])


def restore(draws: Draws) -> None:
    for generator, state in draws:
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def rewound(draws: Draws, func: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Calls `func` so that it draws from these states, and leaves the generators as they were."""
    with LOCK:
        debt = guard.owe(partial(restore, states_of([generator for generator, _ in draws])))
        try:
            restore(draws)
            return func(*args, **kwargs)
        finally:
            guard.repay(debt)
