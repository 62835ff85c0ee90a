"""The state outside its arguments that a call depends on.

Replay sets all of it, "off" included, because backward inherits whatever its caller had.
"""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from threading import RLock
from typing import Any

import torch
from torch import Generator

from relight._torch import OTHER_FLAGS, PRODUCT_FLAGS, Flag

Settings = tuple[Any, ...]
Draws = tuple[tuple[Generator, bytes], ...]

# Generators and backend switches are process-wide, and every device has its own backward thread.
LOCK = RLock()

_autocasting, _autocast_dtype = torch.is_autocast_enabled, torch.get_autocast_dtype


def _autocast(device_type: str) -> Flag:
    def write(dtype: torch.dtype | None) -> None:
        torch.set_autocast_enabled(device_type, dtype is not None)
        if dtype is not None:
            torch.set_autocast_dtype(device_type, dtype)

    return lambda: _autocast_dtype(device_type) if _autocasting(device_type) else None, write


_CORE_FLAGS: tuple[Flag, ...] = (
    (torch.is_grad_enabled, torch.set_grad_enabled),
    _autocast("cpu"),
    _autocast("cuda"),
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.get_num_threads, torch.set_num_threads),  # it decides how sums are split
)
_FLAGS = _CORE_FLAGS + PRODUCT_FLAGS + OTHER_FLAGS
_PRODUCT_READERS = [read for read, _ in PRODUCT_FLAGS]
_BACKEND_READERS = [read for read, _ in PRODUCT_FLAGS + OTHER_FLAGS]


# Settings are a prefix of `_FLAGS`: a call records only as many as can affect it.
def core_settings() -> Settings:
    return (
        torch.is_grad_enabled(),
        _autocast_dtype("cpu") if _autocasting("cpu") else None,
        _autocast_dtype("cuda") if _autocasting("cuda") else None,
        torch.get_default_dtype(),
        torch.get_num_threads(),
    )


def product_switches() -> Settings:
    return tuple([read() for read in _PRODUCT_READERS])


def all_settings() -> Settings:
    return (*core_settings(), *[read() for read in _BACKEND_READERS])


class Switchboard:
    """Moves between settings, writing only what differs, and puts the caller's back at the end."""

    def __enter__(self) -> "Switchboard":
        self._original = self._current = all_settings()
        self._dtypes = {device: _autocast_dtype(device) for device in ("cpu", "cuda")}
        # The cache would hold every cast of a replay's input until somebody's autocast ends.
        self._caching = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        return self

    def set(self, settings: Settings) -> None:
        current = self._current
        if settings != current[: len(settings)]:
            for (_, write), wanted, present in zip(_FLAGS, settings, current, strict=False):
                if wanted != present:
                    write(wanted)
            self._current = settings + current[len(settings) :]

    def __exit__(self, *_: object) -> None:
        self.set(self._original)
        torch.set_autocast_cache_enabled(self._caching)
        for device, dtype in self._dtypes.items():
            torch.set_autocast_dtype(device, dtype)


def default_generators() -> Sequence[Generator]:
    if torch.cuda.is_initialized():
        return torch.default_generator, *torch.cuda.default_generators
    return (torch.default_generator,)


def state_of(generator: Generator) -> bytes:
    """Bytes compare quickly and are no tensor memory. On CUDA this is a seed and an offset."""
    state = generator.get_state()
    return ctypes.string_at(state.data_ptr(), state.numel())


def states_of(generators: Sequence[Generator]) -> Draws:
    return tuple([(generator, state_of(generator)) for generator in generators])


def moved(before: Draws) -> Draws:
    return tuple([pair for pair in before if state_of(pair[0]) != pair[1]])


def restore(draws: Draws) -> None:
    for generator, state in draws:
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


@contextmanager
def rewound(draws: Draws) -> Iterator[None]:
    """Draw again from these states, and leave the generators as they were."""
    with LOCK:
        present = states_of([generator for generator, _ in draws])
        restore(draws)
        try:
            yield
        finally:
            restore(present)
