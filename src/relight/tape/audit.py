"""Checks, inside ordinary training, that replay gives what forward gave.

Arming already finds every write. What is left to check is what a tape takes on trust: the rules
of Functions, and that no call depends on state that nobody recorded.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from relight import _torch
from relight.errors import ReplayError
from relight.tape import ambient
from relight.tape.arguments import tensors_in, writable
from relight.tape.graph import Graph
from relight.tape.layout import RESULT, SAVED, WRITTEN, Wiring
from relight.tape.replay import never_unpacked
from relight.tape.views import copy_of, same_bits

_SAMPLE, _PICKS = 2**15, 29
_ALWAYS, _SOMETIMES = 128, 17


def is_due(count: int) -> bool:
    """Runs 1, 2, 4, 8 and so on: LoRA's zero matrices hide faults at first."""
    return count & (count - 1) == 0


class Schedule:
    """Counts the steps in which one block has run, and audits every run of those that are due."""

    def __init__(self) -> None:
        self._steps, self._last = 0, -1

    def is_due(self, step: int) -> bool:
        if step != self._last:
            self._steps, self._last = self._steps + 1, step
        return is_due(self._steps)


def _tolerance(device: torch.device) -> float:
    """GPU kernels may add in any order, and half precision carries such differences on."""
    return 1e-4 if device.type == "cpu" else 3e-2


def _fingerprint(tensor: Tensor) -> Tensor:
    """A sample's sum, its two norms, and a few of its elements. It stays on the device."""
    sample = tensor.detach()
    for axis in range(sample.ndim):
        step = min(sample.numel() // _SAMPLE, sample.shape[axis])
        if step > 1:
            sample = sample[(slice(None),) * axis + (slice(None, None, step),)]
    sample = sample.abs() if sample.is_complex() else sample
    sample = sample.float()
    norms = [torch.linalg.vector_norm(sample, order) for order in (1, 2)]
    places = torch.arange(_PICKS, device=sample.device) * (sample.numel() - 1) // (_PICKS - 1)
    return torch.cat([torch.stack([sample.sum(), *norms]), sample.take(places)])


def _differ(want: Tensor, got: Tensor) -> Tensor:
    """Row by row. Each gap is held against what rounding of every element could add up to."""
    gap, tolerance = got - want, _tolerance(want.device)
    absolute, norm, picks = want[:, 1], want[:, 2], want[:, 3:]
    typical = norm * norm / absolute  # an element's size, with the large ones weighing most
    return (
        (gap[:, 0].abs() > tolerance * absolute)
        | (gap[:, 2].abs() > tolerance * norm)
        | (gap[:, 3:].abs() > tolerance * (picks.abs() + typical[:, None])).any(1)
        | (got.isnan() & want.isfinite()).any(1)
    )


class Fingerprints:
    """Of one tape's values, as forward made them and as replay makes them again."""

    def __init__(self, like_it: int) -> None:
        """`like_it` long tapes of the same graph have been audited in this step."""
        self._always = 0 if like_it else _ALWAYS
        self.forward: dict[int, Tensor] = {}
        self._replay: dict[int, Tensor] = {}
        self._count = like_it  # so that they look at different values
        self._with_gaps: set[int] = set()

    def note(self, wiring: Wiring, args: Sequence[Any], result: Any) -> None:
        op, reads, makes = wiring
        gaps = self._with_gaps
        # Memory that a kernel leaves uninitialised differs between runs, and is no fault.
        if op.leaves_gaps or (gaps and any(read[1] in gaps for read in reads)):
            gaps.update(make[2] for make in makes)
            return
        # A difference spreads, so on a long tape it is enough to look now and then.
        self._count += 1
        if self._count > self._always and self._count % _SOMETIMES:
            return
        sources = {RESULT: list(tensors_in(result)), WRITTEN: args}
        for origin, place, value, _, _ in makes:
            # What a kernel saves or returns for its own backward is left out: it often has padding.
            if origin != SAVED and not (op.raw and origin == RESULT and place):
                tensor = sources[origin][place]
                if tensor.numel() and (tensor.element_size() > 1 or tensor.dtype is torch.bool):
                    self.forward[value] = _fingerprint(tensor)

    def again(self, value: int, tensor: Tensor) -> None:
        self._replay[value] = _fingerprint(tensor)

    def verify(self, place: str, graph: Graph) -> None:
        replayed, self._replay = self._replay, {}
        if not replayed:
            return
        device = next(iter(replayed.values())).device
        values = [value for value, found in replayed.items() if found.device == device]
        want = torch.stack([self.forward[value] for value in values])
        got = torch.stack([replayed[value] for value in values])
        differs = _differ(want, got).tolist()  # the one sync
        if any(differs):
            name = graph.nodes[graph.producer[values[differs.index(True)]]].name
            raise ReplayError(
                f"relight: in {place}, replaying {name} gave other numbers than forward did, so "
                "the gradients would be wrong. Either the optimizer steps inside autocast, whose "
                "cached casts then go stale, or a sharded weight has changed since forward, "
                "or the call depends on state that a tape does not see: pass its "
                "result to relight.pin() then."
            )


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
    func: Callable[..., Any], tensors: Sequence[Tensor], generators: Sequence[torch.Generator]
) -> Trial:
    copies: dict[int, Tensor] = {}
    for tensor in tensors:
        if id(tensor) not in copies:
            copy = copy_of(tensor)
            copies[id(tensor)] = writable(copy) if tensor.requires_grad else copy
    draws = ambient.states_of(ambient.generators_for([*tensors, *generators], {}))
    _torch.push_saved_hooks(lambda _: None, never_unpacked)
    try:
        with ambient.rewound(draws), _PoisonGaps():
            result = func(*[copies[id(tensor)] for tensor in tensors])
    finally:
        _torch.pop_saved_hooks()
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
    tolerance = 0.0 if real.device.type == "cpu" else _tolerance(real.device)
    return bool((trial - real).norm() <= tolerance * trial.norm())
