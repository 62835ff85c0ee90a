"""Blocks that run with no tape. They are the last ones, since backward frees those first."""

from dataclasses import dataclass
from typing import Any
from weakref import ReferenceType

import torch
from torch import Tensor

from relight.budget import policy
from relight.budget.step import Step
from relight.compat import private
from relight.model.expectations import Course, Expected, Run, Shapes
from relight.model.modes import Prospect
from relight.plan.profile import Profile, profile_of


@dataclass(slots=True)
class PlainRun:
    """The rest of one forward, which has been booked to run plainly."""

    step: Step
    like: Run  # a taped one, of this batch or another
    block_bytes: int  # that each block holds at most
    input_bytes: int
    blocks_left: int
    kind: int = -1
    shape: torch.Size | None = None
    line: ReferenceType[Any] | None = None  # on the ledger

    def covers(self, name: str, kind: int, hidden: Tensor | None) -> bool:
        ledger = self.step.ledger
        return (
            self.blocks_left > 0
            and kind == self.kind
            and self.step.books.devices.get(name) == ledger.device
            and hidden is not None
            and hidden.shape == self.shape
            and self.step.number == ledger.step
            and not ledger.backward_seen
            and private.top_saved_hooks() is None
        )

    def end(self) -> None:
        """A block of another kind has come, and books for itself."""
        if self.line is not None:
            self.step.ledger.refund(self.line, self.blocks_left * self.block_bytes)


def least_need(step: Step, name: str, input_bytes: int, work: float) -> float:
    """Roughly, the floor of a forward and its backward. `work` is that of one block."""
    inputs = policy.inputs_at_the_floor(step.block_count, drops_inputs=True)
    return inputs * input_bytes + max(work, step.late_bytes(name, input_bytes))


def _beside_plain_blocks(step: Step, name: str, input_bytes: int, work: float) -> float:
    """Another forward at its floor, and this one's inputs."""
    return least_need(step, name, input_bytes, work) + least_need(step, "", input_bytes, 0)


def _least_for_chunks(step: Step, input_bytes: int) -> int:
    """A chunked loss books for itself, so the gauge has found nothing of it."""
    last = step.books.logbook.last_measured
    then = last.entries[-1].input_bytes if last.entries else 0
    return last.least_head_bytes * max(input_bytes, then) // max(then, 1)


def expected_count(step: Step, name: str, profile: Profile, scale: float, input_bytes: int) -> int:
    """How many blocks like this one may run plainly at the end of the forward."""
    work = scale * profile.backward_peak(profile.graph.saved)
    most = policy.most_plain_bytes(_beside_plain_blocks(step, name, input_bytes, work), step.limit)
    count = int(most // max(scale * profile.made_bytes, 1))
    return 0 if step.later_blocks() else max(0, min(count, step.blocks_to_come()))


def offer(
    step: Step, name: str, expected: Expected, shapes: Shapes, input_bytes: int, course: Course
) -> tuple[Prospect, PlainRun] | None:
    like, growth = expected.latest, expected.latest.growth(shapes)
    if growth > 1 and (other := expected.largest.growth(shapes)) < growth:
        like, growth = expected.largest, other
    profile, memory, ledger = profile_of(like.layout), step.memory, step.ledger
    own, to_come = growth * like.plain_bytes, step.blocks_to_come()
    held = own * ((course.rest or 1 + to_come) + step.later_blocks())
    if held > policy.most_plain_bytes(0, memory.limit):
        return None
    if (beside := step.beside_a_backward(input_bytes)) is None:
        return None
    work = growth * profile.backward_peak(profile.graph.saved)
    late = step.late_bytes(name, input_bytes) + step.most_unseen(input_bytes)
    late += _least_for_chunks(step, input_bytes)
    # Gradients come as backward frees the blocks, so either end of the run may be the highest.
    ends = held + step.gradients_after(course.last), own + step.gradients_after(name)
    need = input_bytes + max(ends) + max(late, beside + work - growth * profile.saved_bytes)
    least = _beside_plain_blocks(step, name, input_bytes, work)
    cheap = 0 if memory.fits(need) else ledger.evictable(profile.plain_price)
    prospect = Prospect(held + ledger.plain_bytes(), need, least, memory, cheap)
    return prospect, PlainRun(step, like, int(own), input_bytes, to_come)
