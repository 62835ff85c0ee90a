"""Checks, inside ordinary training, that replay gives what forward gave.

Arming already finds every write. What is left to check is what a tape takes on trust: the rules
of Functions, and that no call depends on state that nobody recorded.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from relight.ir.records import RESULT, WRITTEN, Call
from relight.replay.findings import Findings
from relight.values.checks import is_due
from relight.values.digests import Digest, rounding_of
from relight.values.kinds import tensors_in

_ALWAYS, _SOMETIMES = 128, 17
_GROUPS = 8
_ROW = 1024  # elements at least, so that the digests of a tape take little of the budget
_ON_A_CPU = 1e-4
_OTHER_NUMBERS = (
    "replaying {} gave other numbers than forward did. Either the optimizer steps inside autocast, "
    "whose cached casts then go stale, or a sharded weight has changed since forward, or the call "
    "depends on state that a tape does not see: pass its result to relight.pin() then."
)


class Schedule:
    """Counts the steps in which one block has run, and audits every run of those that are due."""

    def __init__(self) -> None:
        self.looks_closely = False  # an audit has found raw writes that only it would notice
        self.listens_below = False  # an audit has found calls that only the dispatcher sees
        self._steps, self._last = 0, -1

    def is_due(self, step: int, place: int = 0, alike: int = 1) -> bool:
        """Whether to audit this run. After two steps, `alike` blocks take turns by `place`."""
        if step != self._last:
            self._steps, self._last = self._steps + 1, step
        groups = min(alike, _GROUPS) if self._steps > 2 else 1
        return is_due(self._steps) and (place - self._steps.bit_length()) % groups == 0


class Audit:
    """Compares one tape's values as replay makes them with digests from forward."""

    def __init__(self, like_it: int, findings: Findings) -> None:
        """`like_it` tapes of the same graph have been audited in this step."""
        self._always = 0 if like_it else _ALWAYS
        self._findings = findings
        self.forward: dict[int, Digest] = {}
        self._count = like_it  # so that they look at different values

    def note(self, call: Call, args: Sequence[Any], result: Any) -> None:
        """Takes digests of what a call in forward has made."""
        op, _, makes = call
        # A difference spreads, so among many calls it is enough to look now and then.
        self._count += 1
        if self._count > self._always and self._count % _SOMETIMES and not op.raw:
            return
        sources = {RESULT: list(tensors_in(result)), WRITTEN: args}
        for origin, place, value, _ in makes:
            # What a kernel saves or returns for its own backward is left out: it often has padding.
            if origin in sources and not (op.raw and origin is RESULT and place):
                self.note_value(value, sources[origin][place])

    def note_value(self, value: int, tensor: Tensor) -> None:
        if tensor.numel() and (tensor.element_size() > 1 or tensor.dtype is torch.bool):
            self.forward[value] = Digest(tensor, row=_ROW)

    def again(self, name: str, value: int, tensor: Tensor, is_same_code: bool = True) -> None:
        # A card's kernels may add in any order, and half precision carries such differences on.
        tolerance = _ON_A_CPU if tensor.is_cpu and is_same_code else rounding_of(torch.bfloat16)
        differs = self.forward[value].differs_from(tensor, tolerance)
        self._findings.add(differs, _OTHER_NUMBERS.format(name))
