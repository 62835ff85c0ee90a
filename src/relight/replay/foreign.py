"""One more run of a kernel that has no rule: as forward found things, and leaving no trace."""

from collections.abc import Sequence
from contextlib import ExitStack
from contextvars import copy_context
from typing import Any

from torch import Tensor

from relight.compat import groups, private
from relight.replay.executor import never_unpacked
from relight.replay.findings import Findings
from relight.replay.trial import Buffers
from relight.values.digests import Digest, Flag, checksum_of, differ, is_marked, mark, rounding_of
from relight.values.kinds import Positional, tensors_in
from relight.values.reachable import State


def made_by(result: Any, written: Sequence[Tensor], saved: Sequence[Tensor]) -> list[Tensor]:
    return [*tensors_in(result), *written, *tensors_in(list(saved))]


class Replay:
    """Runs a kernel with no rule again, and compares its results with forward's.

    It is called with the kernel's tensors, and then the old values of those that it `reached`.
    """

    def __init__(self, name: str, func: Positional, states: list[State], reached: list[Tensor]):
        self.name, self._func, self._states, self._reached = name, func, states, reached
        self._context = copy_context() if any(each.reads_context for each in states) else None
        self.talks = False
        self.findings = Findings()  # its tape's
        self.buffers = Buffers()
        self.written: list[int] = []  # places among its tensors
        self.blank: list[int] = []  # those of them that come uninitialised
        self.inputs: dict[int, Any] = {}  # checksums, of others that may be uninitialised in part
        self.results: dict[int, Digest] = {}  # by place among all that it makes

    def run(self, *tensors: Tensor) -> tuple[Any, list[Tensor]]:
        """Runs the kernel, and gives its result with all that it has made."""
        saved: list[Tensor] = []
        pack, unpack = private.top_saved_hooks() or (lambda _: None, never_unpacked)

        def note(tensor: Tensor) -> Any:
            saved.append(tensor.detach())
            return pack(tensor)

        with ExitStack() as undo:
            for state in self._states:
                present = state.again() if state.has_changed() else state
                undo.callback(present.mend)
                if present is not state:
                    state.mend()
            for tensor, then in zip(self._reached[::-1], tensors[::-1], strict=False):
                undo.callback(setattr, tensor, "data", tensor.detach())
                tensor.data = then.detach()
            for place in self.blank:
                mark(tensors[place])
            private.push_saved_hooks(note, unpack)
            undo.callback(private.pop_saved_hooks)
            context = self._context.copy() if self._context else copy_context()
            result = context.run(self.buffers.marked, self._func, *tensors)
        for tensor in tensors_in(result) if self.talks else ():
            groups.wait_for(tensor)
        made = made_by(result, [tensors[place] for place in self.written], saved)
        saved.clear()  # its graph holds the hook
        return result, made

    def __call__(self, *tensors: Tensor) -> Any:
        is_excused: Flag = False
        for place, then in self.inputs.items():
            is_excused = is_excused | differ(then, checksum_of(tensors[place]))
        result, made = self.run(*tensors)
        what = f"replaying {self.name} gave other numbers. Pass its results to relight.pin()."
        findings, readable = self.findings, len(list(tensors_in(result))) + len(self.written)
        all_gaps = findings.gaps
        for place, digest in self.results.items():
            if place >= len(made):
                findings.add(True, what)
                continue
            tensor, gaps = made[place], is_marked(made[place])
            differs = digest.differs_from(tensor, rounding_of(tensor.dtype), gaps)
            findings.add(differs if is_excused is False else differs > is_excused, what)
            if gaps is not None and place < readable and tensor.is_floating_point():
                all_gaps = all_gaps | gaps.any()
        findings.gaps = all_gaps
        return result
