"""The answers of one tape's checks."""

from collections.abc import Callable

from torch import Tensor

from relight.values import checks
from relight.values.checks import Answers, Doubt
from relight.values.digests import Flag


class Findings:
    """What replay has compared with forward, and what forward's kernels may have overwritten."""

    def __init__(self) -> None:
        self.doubts: list[Doubt] = []  # to be settled in backward
        self.gaps: Flag = False  # this replay has met memory that a kernel left uninitialised
        self.suspects: frozenset[int] = frozenset()  # made by calls that may have written
        self._writes: list[Tensor] = []  # for each argument of theirs, whether it was written
        self._lessons: list[Callable[[], object]] = []  # for each, what to do if so
        self._answers: Answers | None = None
        self._has_writes = False

    def add(self, differs: Flag, what: str) -> None:
        """Notes a comparison, which counts unless replay has met uninitialised memory before."""
        self.doubts.append(Doubt(differs if self.gaps is False else differs > self.gaps, what))

    def settle(self, block: str) -> None:
        self.gaps = False
        if self.doubts:
            checks.settle(self.doubts, block)

    def suspect(self, is_written: Tensor, learn: Callable[[], object]) -> None:
        self._writes.append(is_written)
        self._lessons.append(learn)

    def recording_ends(self) -> None:
        if self._writes:
            self._answers, self._writes = Answers(self._writes), []

    def has_unknown_writes(self) -> bool:
        """Whether a kernel has overwritten a value that the tape takes to be unchanged."""
        if self._answers is not None:
            answers, self._answers = self._answers.read(), None
            self._has_writes = any(answers)
            for learn in (x for x, is_so in zip(self._lessons, answers, strict=True) if is_so):
                learn()
        return self._has_writes
