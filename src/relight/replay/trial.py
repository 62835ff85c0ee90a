"""The audit of a Function with a rule: a run on copies of its inputs, before the real one."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from relight.compat import allocations, generators, private
from relight.replay.audit import tolerance_on
from relight.replay.executor import never_unpacked
from relight.values.kinds import tensors_in, writable
from relight.values.views import copy_of, same_bits


class Trial(NamedTuple):
    """A run of an opaque call on copies of its inputs, just before the real one."""

    writes: frozenset[int]  # places of the tensors that it changed
    results: list[Tensor]

    def has_gaps(self) -> bool:
        return any(bool(result.isnan().any()) for result in self.results)

    def agrees_with(self, result: Any) -> bool:
        real = list(tensors_in(result))
        return len(real) == len(self.results) and all(
            is_close(trial, each, 0.0 if each.is_cpu else tolerance_on(each.device))
            for trial, each in zip(self.results, real, strict=True)
        )


def run_trial(
    func: Callable[..., Any], tensors: Sequence[Tensor], own: Sequence[torch.Generator]
) -> Trial:
    copies: dict[int, Tensor] = {}
    for tensor in tensors:
        if id(tensor) not in copies:
            copy = copy_of(tensor)
            copies[id(tensor)] = writable(copy) if tensor.requires_grad else copy
    draws = generators.states_of(generators.generators_for([*tensors, *own], {}))
    private.push_saved_hooks(lambda _: None, never_unpacked)
    try:
        with allocations.filled(_poison):
            result = generators.rewound(draws, func, *[copies[id(each)] for each in tensors])
    finally:
        private.pop_saved_hooks()
    writes = [place for place, each in enumerate(tensors) if not same_bits(each, copies[id(each)])]
    return Trial(frozenset(writes), [each.detach() for each in tensors_in(result)])


def _poison(empty: Tensor) -> None:
    """To tell what a kernel left unwritten."""
    empty.fill_(torch.nan if empty.is_floating_point() else 0)


def is_close(trial: Tensor, real: Tensor, tolerance: float) -> bool:
    if (trial.shape, trial.dtype) != (real.shape, real.dtype):
        return False
    if same_bits(trial, real):
        return True
    if not trial.is_floating_point():
        return torch.equal(trial, real)
    dtype = torch.float64 if trial.dtype is torch.float64 else torch.float32
    trial, real = trial.to(dtype), real.detach().to(dtype)
    written = trial.isfinite()
    trial, real = trial.where(written, 0), real.where(written, 0)
    return bool((trial - real).norm() <= tolerance * trial.norm())
