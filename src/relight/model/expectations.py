"""Which trace a block will follow, and how large it will be. A wrong guess costs no numbers."""

from collections import Counter
from collections.abc import Hashable, Sequence
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from relight.budget.books import Books
from relight.budget.log import BlockLog, StepLog
from relight.budget.planner import Course
from relight.cache import Cache
from relight.ir.layout import Layout
from relight.ir.trace import Trace
from relight.model.compiling import BlockCall
from relight.plan.profile import profile_of
from relight.trace.guide import Example
from relight.trace.request import Casts

Shapes = list[torch.Size]

_MOST_KNOWN = 256


class Form(NamedTuple):
    """What tends to decide a run's trace."""

    kind: int
    arguments: Hashable
    casts: Casts | None  # None without autocast
    is_compiled: bool
    is_tiled: bool


def form_and_shapes(call: BlockCall, compiles: bool) -> tuple[Any, Shapes]:
    """A call's arguments without their shapes, and those shapes."""
    form: list[Any] = [call.module.training]
    shapes = []
    for name, each in (*enumerate(call.args), *call.kwargs.items()):
        if isinstance(each, Tensor):
            shapes.append(torch.Size([each.numel()]) if each.is_nested else each.shape)
            form += name, each.dtype, compiles or each.requires_grad, len(shapes[-1])
    return tuple(form), shapes


class Run(NamedTuple):
    """One that was taped."""

    example: Example
    shapes: Shapes
    input_bytes: int
    pinned_bytes: int  # besides its input, and what an earlier block pinned too

    @property
    def layout(self) -> Layout:
        return self.example.layout

    @property
    def plain_bytes(self) -> int:
        """What one more block like it holds with no tape."""
        return profile_of(self.layout).made_bytes + self.pinned_bytes

    def growth(self, shapes: Shapes) -> float:
        """The most that a run on `shapes` can take, in what this one took."""
        if shapes == self.shapes:
            return 1.0
        pairs = list(zip(shapes, self.shapes, strict=True))
        size = max(prod(now) / max(prod(then), 1) for now, then in pairs)
        axis = max(n / max(m, 1) for pair in pairs for n, m in [(1, 1), *zip(*pair, strict=True)])
        return max(1.0, size * axis)  # attention may be quadratic, and casts do not shrink


class Expected(NamedTuple):
    latest: Run
    largest: Run  # of the same trace

    def most_plain_bytes(self, shapes: Shapes) -> float:
        return min(each.growth(shapes) * each.plain_bytes for each in self)


class Expectations:
    def __init__(self) -> None:
        self.call_modules: Cache[Sequence[str]] = Cache(_MOST_KNOWN)  # by kind of block and graph
        self._kinds: dict[Hashable, int] = {}
        self._known: Cache[Expected] = Cache(_MOST_KNOWN)
        self._courses: tuple[StepLog | None, dict[str, Course]] = None, {}

    def kind_of(self, module: nn.Module) -> int:
        """Blocks of one kind have the same submodules and weights."""
        names = [name for name, _ in module.named_modules()]
        lazy = nn.parameter.is_lazy
        weights = [() if lazy(each) else each.shape for each in module.parameters()]
        kind: Any = type(module), *names, *weights
        return self._kinds.setdefault(kind, len(self._kinds))

    def look_up(self, form: Form, last: Trace | None, shapes: Shapes) -> Expected | None:
        """Gives the run to expect of a block that followed `last`, or else of one like it."""
        own = self._known.get((form, last)) if last else None
        if own and own.latest.layout.trace is not last and own.latest.shapes != shapes:
            own = self._known.get((form, last, "as ever")) or own
        return own or self._known.get((form, None))

    def note(self, form: Form, last: Trace | None, run: Run) -> None:
        trace = run.layout.trace
        known = self._known.get((form, trace, "as ever"))
        if known is None or known.latest.example is not run.example or known.latest[1:] != run[1:]:
            is_larger = known is None or run.input_bytes >= known.largest.input_bytes
            known = Expected(run, run if known is None or is_larger else known.largest)
        for key in (form, trace, "as ever"), (form, trace), (form, last), (form, None):
            if self._known.get(key) is not known:
                self._known.put(key, known)

    def course_of(self, name: str, books: Books) -> Course:
        before = books.logbook.before
        if self._courses[0] is not before and before.had_backward:  # or it may have broken off
            courses: dict[str, Course] = {}
            for device in set(books.devices.values()):
                own = [each for each in before.entries if books.devices.get(each.name) == device]
                courses |= _courses_in(own, books.blocks_on(device))
            self._courses = before, courses
        return self._courses[1].get(name) or Course()


def _courses_in(run: list[BlockLog], blocks: int) -> dict[str, Course]:
    entries = [each for each in run[:blocks] if each.layout]
    kinds = [(each.kind, each.input_bytes) for each in entries]
    held = [max(each.plain_bytes, 1) for each in entries]
    skipped = max(0, blocks - len(run)) * max(held, default=0)  # they may run this time
    rests = [rest + skipped for rest in accumulate(held[::-1])][::-1]
    works = list(accumulate([each.work for each in entries[::-1]], max))[::-1]
    alike, seen, courses = Counter(kinds), Counter[Hashable](), dict[str, Course]()
    for entry, kind, own, rest, work in zip(entries, kinds, held, rests, works, strict=True):
        last = entries[-1].name
        course = Course(alike[kind], seen[kind], rest / own, work / own, last, skipped / own)
        courses.setdefault(entry.name, course)
        seen[kind] += 1
    return courses
