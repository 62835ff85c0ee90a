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
from relight.tape.arguments import tensors_in
from relight.tape.graph import Graph
from relight.tape.layout import RESULT, SAVED, WRITTEN, Wiring
from relight.tape.replay import never_unpacked
from relight.tape.values import copy_of, same_bits

_SAMPLE = 2**15
_ALWAYS, _SOMETIMES = 128, 17


def is_due(count: int) -> bool:
    """Runs 1, 2, 4, 8 and so on: LoRA's zero matrices hide faults at first."""
    return count & (count - 1) == 0


def _tolerance(device: torch.device) -> float:
    """GPU kernels may add in any order, and half precision carries such differences on."""
    return 1e-4 if device.type == "cpu" else 3e-2


def _fingerprint(tensor: Tensor) -> Tensor:
    """The sum and norm of a sample. It stays on the device, and needs no large temporary."""
    sample = tensor.detach()
    for axis in range(sample.ndim):
        step = min(sample.numel() // _SAMPLE, sample.shape[axis])
        if step > 1:
            sample = sample[(slice(None),) * axis + (slice(None, None, step),)]
    sample = sample.abs() if sample.is_complex() else sample
    sample = sample.float()
    return torch.stack([sample.sum(), torch.linalg.vector_norm(sample)])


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
            # What a kernel saves for itself is left out: it often has padding.
            if origin != SAVED:
                tensor = sources[origin][place]
                if tensor.element_size() > 1 or tensor.dtype is torch.bool:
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
        gap = (got - want).abs() > _tolerance(device) * want[:, 1:]
        differs = (gap | (got.isnan() & want.isfinite())).any(1).tolist()  # the one sync
        if any(differs):
            name = graph.nodes[graph.producer[values[differs.index(True)]]].name
            raise ReplayError(
                f"relight: in {place}, replaying {name} gave other numbers than forward did, so "
                "the gradients would be wrong. Either a weight was changed through .data between "
                "forward and backward, or the optimizer steps inside autocast, whose cached casts "
                "then go stale, or the call depends on state that a tape does not see: pass its "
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
            # Not a leaf, so that the call may write it.
            copies[id(tensor)] = _Attach.apply(copy, _anchor()) if tensor.requires_grad else copy
    draws = ambient.states_of([*ambient.default_generators(), *generators])
    _torch.push_saved_hooks(lambda _: None, never_unpacked)
    try:
        with ambient.rewound(draws), _PoisonGaps():
            result = func(*[copies[id(tensor)] for tensor in tensors])
    finally:
        _torch.pop_saved_hooks()
    writes = [place for place, each in enumerate(tensors) if not same_bits(each, copies[id(each)])]
    return Trial(frozenset(writes), [each.detach() for each in tensors_in(result)])


def _anchor() -> Tensor:
    return torch.empty(0, device="cpu", requires_grad=True)


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, anchor: Tensor) -> Tensor:
        return tensor.detach()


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
