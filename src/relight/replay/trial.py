"""The audit of a Function with a rule: a run on copies of its inputs, before the real one."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from relight.compat import generators, private
from relight.replay.audit import tolerance_on
from relight.replay.executor import never_unpacked
from relight.values.kinds import tensors_in, writable
from relight.values.views import copy_of, same_bits


class _PoisonGaps(TorchFunctionMode):
    """Fills new empty tensors with NaN, to tell what a kernel left unwritten."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if "empty" in getattr(func, "__name__", "") and isinstance(result, Tensor):
            result.fill_(torch.nan if result.is_floating_point() else 0)
        return result


class Trial(NamedTuple):
    """A run of an opaque call on copies of its inputs, just before the real one."""

    writes: frozenset[int]  # places of the tensors that it changed
    results: list[Tensor]

    def has_gaps(self) -> bool:
        return any(bool(result.isnan().any()) for result in self.results)

    def agrees_with(self, result: Any) -> bool:
        real = list(tensors_in(result))
        return len(real) == len(self.results) and all(map(_close, self.results, real))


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
        with generators.rewound(draws), _PoisonGaps():
            result = func(*[copies[id(tensor)] for tensor in tensors])
    finally:
        private.pop_saved_hooks()
    writes = [place for place, each in enumerate(tensors) if not same_bits(each, copies[id(each)])]
    return Trial(frozenset(writes), [each.detach() for each in tensors_in(result)])


def _close(trial: Tensor, real: Tensor) -> bool:
    if (trial.shape, trial.dtype) != (real.shape, real.dtype):
        return False
    if same_bits(trial, real):
        return True
    if not trial.is_floating_point():
        return torch.equal(trial, real)
    written = trial.isfinite()
    trial, real = trial.float().where(written, 0), real.detach().float().where(written, 0)
    tolerance = 0.0 if real.device.type == "cpu" else tolerance_on(real.device)
    return bool((trial - real).norm() <= tolerance * trial.norm())
