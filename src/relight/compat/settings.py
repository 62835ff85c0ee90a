"""The state outside its arguments that a call depends on.

Replay sets all of it, "off" included, because backward inherits whatever its caller had.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from threading import RLock
from typing import Any, NamedTuple

import torch

from relight.compat import guard
from relight.compat.private import find


class Flag(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], Any]


def _flag(name: str, setter: str = "") -> Flag:
    return Flag(find(f"_C._get_{name}"), find(f"_C._set_{setter or name}"))


def _precision(backend: str, op: str) -> Flag:
    read, write = find("_C._get_fp32_precision_getter"), find("_C._set_fp32_precision_setter")
    return Flag(partial(read, backend, op), partial(write, backend, op))


def _reduction(dtype: str) -> Flag:
    read, write = _flag(f"cublas_allow_{dtype}_reduced_precision_reduction")
    return Flag(read, lambda pair: write(*pair))


def _priority_order() -> Flag:
    read, write = _flag("sdp_priority_order")
    return Flag(lambda: tuple(read()), lambda order: write(list(order)))


def _set_deterministic(state: tuple[bool, bool]) -> None:
    find("_C._set_deterministic_algorithms")(state[0], warn_only=state[1])


# The switches that choose a kernel. The properties in torch.backends are too slow to read per call.
_PRODUCT_FLAGS: tuple[Flag, ...] = (_precision("mkldnn", "matmul"), _flag("mkldnn_enabled"))
if torch.backends.cuda.is_built():
    _PRODUCT_FLAGS += (
        _precision("cuda", "matmul"),
        _flag("cublas_allow_fp16_accumulation"),
        _reduction("fp16"),
        _reduction("bf16"),
    )
_OTHER_FLAGS: tuple[Flag, ...] = (
    _flag("flash_sdp_enabled", "sdp_use_flash"),
    _flag("mem_efficient_sdp_enabled", "sdp_use_mem_efficient"),
    _flag("math_sdp_enabled", "sdp_use_math"),
    _flag("cudnn_sdp_enabled", "sdp_use_cudnn"),
    _priority_order(),
    _flag("math_sdp_allow_fp16_bf16_reduction"),
    _flag("cudnn_enabled"),
    _flag("cudnn_benchmark"),
    _flag("cudnn_deterministic"),
    _flag("nnpack_enabled"),
    _precision("cuda", "conv"),
    _precision("cuda", "rnn"),
    _precision("mkldnn", "conv"),
    _precision("mkldnn", "rnn"),
    Flag(
        lambda: (
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
        ),
        _set_deterministic,
    ),
)


class Core(NamedTuple):
    """The settings that can affect any call."""

    grad: bool
    cpu_autocast: torch.dtype | None
    gpu_autocast: torch.dtype | None
    default_dtype: torch.dtype
    threads: int
    flushes_denormals: bool


Settings = tuple[Any, ...]  # the fields of `Core`, and then as many switches as matter
Checks = tuple[tuple[Callable[[], Any], Any], ...]  # how to read a setting, and its value

# Generators and backend switches are process-wide, and every device has its own backward thread.
LOCK = RLock()

# torch cannot tell whether it flushes denormals, but that is the thread's state, and Python's too.
DENORMAL = 5e-324

_autocasting, _autocast_dtype = torch.is_autocast_enabled, torch.get_autocast_dtype


def _autocast(device_type: str) -> Flag:
    def write(dtype: torch.dtype | None) -> None:
        torch.set_autocast_enabled(device_type, dtype is not None)
        if dtype is not None:
            torch.set_autocast_dtype(device_type, dtype)

    return Flag(lambda: _autocast_dtype(device_type) if _autocasting(device_type) else None, write)


_CORE_FLAGS: tuple[Flag, ...] = (
    Flag(torch.is_grad_enabled, torch.set_grad_enabled),
    _autocast("cpu"),
    _autocast("cuda"),
    Flag(torch.get_default_dtype, torch.set_default_dtype),
    Flag(torch.get_num_threads, torch.set_num_threads),  # it decides how sums are split
    Flag(lambda: not DENORMAL, torch.set_flush_denormal),
)
_FLAGS = _CORE_FLAGS + _PRODUCT_FLAGS + _OTHER_FLAGS
CORE_COUNT, ALL_COUNT = len(_CORE_FLAGS), len(_FLAGS)
PRODUCT_COUNT = CORE_COUNT + len(_PRODUCT_FLAGS)
_PRODUCT_READERS = [read for read, _ in _PRODUCT_FLAGS]
_BACKEND_READERS = [read for read, _ in _FLAGS[CORE_COUNT:]]


# Settings are a prefix of `_FLAGS`: a call records only as many as can affect it.
def core_settings() -> Settings:
    return (
        torch.is_grad_enabled(),
        _autocast_dtype("cpu") if _autocasting("cpu") else None,
        _autocast_dtype("cuda") if _autocasting("cuda") else None,
        torch.get_default_dtype(),
        torch.get_num_threads(),
        not DENORMAL,
    )


def product_switches() -> Settings:
    return tuple([read() for read in _PRODUCT_READERS])


def all_settings() -> Settings:
    return (*core_settings(), *[read() for read in _BACKEND_READERS])


def product_checks(settings: Settings) -> Checks:
    """The switches that a matrix product must find unchanged."""
    return tuple(zip(_PRODUCT_READERS, settings[CORE_COUNT:], strict=False))


@contextmanager
def autocast_scope() -> Iterator[None]:
    """Casts that are cached in here go when the outermost autocast ends, or else with this."""
    torch.autocast_increment_nesting()
    try:
        yield
    finally:
        if not torch.autocast_decrement_nesting():
            torch.clear_autocast_cache()


class Switcher:
    """Moves between settings, writing only what differs, and puts the caller's back at the end."""

    def __enter__(self) -> "Switcher":
        self._original = self._current = all_settings()
        self._dtypes = {device: _autocast_dtype(device) for device in ("cpu", "cuda")}
        # The cache would hold every cast of a replay's input until somebody's autocast ends.
        self._caching = torch.is_autocast_cache_enabled()
        self._debt = guard.owe(self._put_back)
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
        guard.repay(self._debt)

    def _put_back(self) -> None:
        self._current = all_settings()  # an interrupt may have come between two switches
        self.set(self._original)
        torch.set_autocast_cache_enabled(self._caching)
        for device, dtype in self._dtypes.items():
            torch.set_autocast_dtype(device, dtype)
