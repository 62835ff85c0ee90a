"""Checks, inside ordinary training, that replay gives what forward gave.

Arming already finds every write. What is left to check is what a tape takes on trust: the rules
of Functions, and that no call depends on state that nobody recorded.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from relight.compat import allocations
from relight.errors import ReplayError
from relight.ir.graph import Graph
from relight.ir.records import RESULT, WRITTEN, Call
from relight.values.kinds import tensors_in

Fingerprint = Tensor | list[float]  # on a CPU as numbers, which take nothing of the budget

_SAMPLE, _PICKS = 2**15, 29
_ALWAYS, _SOMETIMES = 128, 17
_GROUPS = 8


def is_due(count: int) -> bool:
    """Runs 1, 2, 4, 8 and so on: LoRA's zero matrices hide faults at first."""
    return count & (count - 1) == 0


class Schedule:
    """Counts the steps in which one block has run, and audits every run of those that are due."""

    def __init__(self) -> None:
        self.looks_closely = False  # an audit has found raw writes that only it would notice
        self.listens_below = False  # an audit has found calls that only the dispatcher sees
        self._steps, self._last = 0, -1

    def is_due(self, step: int, place: int = 0, alike: int = 1) -> bool:
        """After two steps, `alike` blocks take turns. `place` tells this one from the others."""
        if step != self._last:
            self._steps, self._last = self._steps + 1, step
        groups = min(alike, _GROUPS) if self._steps > 2 else 1
        return is_due(self._steps) and (place - self._steps.bit_length()) % groups == 0


def tolerance_on(device: torch.device) -> float:
    """GPU kernels may add in any order, and half precision carries such differences on."""
    return 1e-4 if device.type == "cpu" else 3e-2


def _fingerprint(tensor: Tensor) -> Fingerprint:
    with allocations.hidden(True):  # from the gauge, which would take longer than it does
        return _summary(tensor)


def _summary(tensor: Tensor) -> Fingerprint:
    """A sample's sum, its two norms, and a few of its elements. It stays on the device."""
    sample = tensor.detach()
    for axis in sorted(range(sample.ndim), key=sample.size, reverse=True):  # so all rows are in it
        step = min(sample.numel() // _SAMPLE, sample.shape[axis])
        if step > 1:
            sample = sample[(slice(None),) * axis + (slice(None, None, step),)]
    sample = sample.abs() if sample.is_complex() else sample
    sample = sample.float()
    norms = [torch.linalg.vector_norm(sample, order) for order in (1, 2)]
    places = torch.linspace(0, sample.numel() - 1, _PICKS, dtype=torch.int64, device=sample.device)
    totals, picks = [sample.sum(), *norms], sample.take(places)
    if sample.is_cpu:
        return [*map(float, totals), *picks.tolist()]
    return torch.cat([torch.stack(totals), picks])


def _differ(first: list[Fingerprint], second: list[Fingerprint]) -> Tensor:
    """Row by row. Each gap is held against what rounding of every element could add up to."""
    want, got = (torch.stack(list(map(torch.as_tensor, each))) for each in (first, second))
    gap, tolerance = got - want, tolerance_on(want.device)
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
        """`like_it` tapes of the same graph have been audited in this step."""
        self._always = 0 if like_it else _ALWAYS
        self.forward: dict[int, Fingerprint] = {}
        self._replay: dict[int, Fingerprint] = {}
        self._count = like_it  # so that they look at different values
        self._with_gaps: set[int] = set()

    def note(self, call: Call, args: Sequence[Any], result: Any) -> None:
        op, reads, makes = call
        gaps = self._with_gaps
        # Memory that a kernel leaves uninitialised differs between runs, and is no fault.
        if op.leaves_gaps or (gaps and any(read.value in gaps for read in reads)):
            gaps.update(make.value for make in makes)
            return
        # A difference spreads, so among many calls it is enough to look now and then.
        self._count += 1
        if self._count > self._always and self._count % _SOMETIMES and not op.raw:
            return
        sources = {RESULT: list(tensors_in(result)), WRITTEN: args}
        for origin, place, value, _ in makes:
            # What a kernel saves or returns for its own backward is left out: it often has padding.
            if origin in sources and not (op.raw and origin is RESULT and place):
                tensor = sources[origin][place]
                if tensor.numel() and (tensor.element_size() > 1 or tensor.dtype is torch.bool):
                    self.forward[value] = _fingerprint(tensor)

    def again(self, value: int, tensor: Tensor) -> None:
        self._replay[value] = _fingerprint(tensor)

    def verify(self, place: str, graph: Graph) -> None:
        replayed, self._replay = self._replay, {}
        by_device: dict[object, list[int]] = {}
        for value, found in replayed.items():
            if isinstance(found, Tensor) or found != self.forward[value]:
                by_device.setdefault(getattr(found, "device", None), []).append(value)
        for values in by_device.values():
            want, got = ([each[value] for value in values] for each in (self.forward, replayed))
            if not any(differs := _differ(want, got).tolist()):  # the one sync
                continue
            name = graph.nodes[graph.producer[values[differs.index(True)]]].name
            raise ReplayError(
                f"relight: in {place}, replaying {name} gave other numbers than forward did, so "
                "the gradients would be wrong. Either the optimizer steps inside autocast, whose "
                "cached casts then go stale, or a sharded weight has changed since forward, "
                "or the call depends on state that a tape does not see: pass its "
                "result to relight.pin() then."
            )
