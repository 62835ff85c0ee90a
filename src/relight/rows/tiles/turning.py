"""A block's lazy tensors. Once one is computed, that very object turns into a real tensor."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from relight.compat import private, swapping
from relight.errors import ReplayError
from relight.rows.lazy import STATE, LazyState, computed, state_of, unseen_write
from relight.rows.operation import outline_of
from relight.rows.pending import Given, Result


class Watched(Given):
    """Each write that torch shows comes after the pending calls are computed. Others raise."""

    def __init__(self, tensor: Tensor, alias: Tensor | None, is_armed: bool) -> None:
        self.tensor, self.alias, self.outline = tensor, alias, outline_of(tensor)
        self._version, self.is_armed = tensor._version, is_armed

    def checked(self) -> Tensor:
        is_disarmed = self.is_armed and not private.is_copy_on_write(self.tensor)
        if is_disarmed or self.tensor._version != self._version:
            raise unseen_write()
        return self.tensor


class TileState(LazyState):
    """It has a `real` only if it cannot turn: C++ knows it, or its block has raised."""

    def __init__(self, value: Result, on_bypass: Callable[[Tensor], None]) -> None:
        self.value, self._on_bypass = value, on_bypass
        self.is_bypassed = self._has_cpp_view = False
        self.version = 0  # of `real`, as it was made

    def made_real(self, lazy: Tensor, cause: str) -> Tensor:
        if self.real is None:
            with private.without_torch_function(), torch.inference_mode(False):
                self.real = computed(self.value, {})
        return self.real

    def read_by_cpp(self, lazy: Tensor, func: Any) -> Tensor:
        self.is_bypassed, self._has_cpp_view = True, self._has_cpp_view or func.is_view
        self._on_bypass(lazy)
        return computed(self.value, {}) if self.real is None else self.real

    def check_unshared(self) -> None:
        """Raises if C++ has worked on a copy, and the real tensor was then written or hooked."""
        with private.without_torch_function():
            if (real := self.real) is None:
                return
            if (self._has_cpp_view and real._version != self.version) or swapping.is_watched(real):
                raise ReplayError(
                    "relight: with tile=True, code that Python does not see, such as a C++ "
                    "extension or vmap, has read a tensor that was then written or given a hook. "
                    "Pass that tensor to relight.pin() before such code gets it."
                )


def turn_real(lazy: Tensor, real: Tensor) -> None:
    """Turns the object `lazy` into `real`, which must not be used afterwards."""
    state = state_of(lazy)
    if state.is_bypassed or private.is_held_by_cpp(lazy):
        state.real, state.version = real, real._version
    else:
        del vars(lazy)[STATE]
        swapping.swap(lazy, real)
