"""The state outside its arguments that a call depends on.

Replay sets all of it, "off" included, because backward inherits whatever its caller had.
"""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from threading import RLock
from typing import Any

import torch
from torch import Generator, Tensor

from relight._torch import CPU_PRODUCT_FLAGS, GPU_PRODUCT_FLAGS, OTHER_FLAGS, Flag

Settings = tuple[Any, ...]
Checks = tuple[tuple[Callable[[], Any], Any], ...]  # how to read a setting, and its value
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
_PRODUCT_FLAGS = CPU_PRODUCT_FLAGS + GPU_PRODUCT_FLAGS
_FLAGS = _CORE_FLAGS + _PRODUCT_FLAGS + OTHER_FLAGS
_PRODUCT_READERS = [read for read, _ in _PRODUCT_FLAGS]
_BACKEND_READERS = [read for read, _ in _PRODUCT_FLAGS + OTHER_FLAGS]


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


def outline(settings: Settings) -> tuple[bool, bool, int]:
    """Grad mode, whether any autocast is on, and threads: what every call has to check."""
    grad, cpu_autocast, gpu_autocast, _, threads = settings[: len(_CORE_FLAGS)]
    return grad, cpu_autocast is not None or gpu_autocast is not None, threads


def checks(settings: Settings, on_cpu: bool, promotes: bool) -> Checks:
    """What else a call must find unchanged. Only one that `promotes` uses the default dtype."""
    grad, autocasts, _ = outline(settings)
    found = [(_CORE_FLAGS[place][0], settings[place]) for place in (1, 2) * autocasts]
    if promotes:
        found.append((torch.get_default_dtype, settings[3]))
    if not grad:
        found.append((torch.is_inference_mode_enabled, False))
    elsewhere = GPU_PRODUCT_FLAGS if on_cpu else CPU_PRODUCT_FLAGS
    switches = list(zip(_FLAGS, settings, strict=False))[len(_CORE_FLAGS) :]
    return (*found, *[(flag[0], value) for flag, value in switches if flag not in elsewhere])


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


def generators_for(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Generator]:
    """Those that a call can draw from: its own, the CPU's, and those of the GPUs that it names."""
    found, gpus = [torch.default_generator], set[int | None]()
    for leaf in _leaves([*args, *kwargs.values()]):
        if isinstance(leaf, Generator):
            found.append(leaf)
        elif isinstance(leaf, Tensor) and leaf.is_cuda:
            gpus.add(leaf.device.index)
    if (named := kwargs.get("device")) is not None and torch.device(named).type == "cuda":
        torch.cuda.init()
        gpus.add(torch.device(named).index)
    indices = {torch.cuda.current_device() if each is None else each for each in gpus}
    return found + [torch.cuda.default_generators[index] for index in sorted(indices)]


def _leaves(items: Sequence[Any]) -> Iterator[Any]:
    for item in items:
        if isinstance(item, list | tuple | dict):
            yield from _leaves(list(item.values()) if isinstance(item, dict) else item)
        else:
            yield item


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
