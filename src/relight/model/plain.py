"""Blocks that run with no tape. They are the last ones, since backward frees those first."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import Size, Tensor

from relight.budget import rescue
from relight.budget.intervals import FORWARD, OUTSIDE_BLOCKS
from relight.budget.log import BlockLog
from relight.budget.plain import PlainBlock
from relight.budget.planner import Plan
from relight.budget.step import Step
from relight.compat import private
from relight.model.forward import first_tensor


@dataclass(slots=True)
class PlainRun:
    """One such block. If there is ample room, it stands for the like ones that follow too."""

    step: Step
    plan: Plan
    log: BlockLog  # as each has it
    shape: Size  # of its input
    compiles: bool
    measured: int = 0  # what the last one really held

    def is_like(self, name: str, kind: int, hidden: Tensor | None) -> bool:
        step, ledger = self.step, self.step.ledger
        return (
            kind == self.log.kind
            and step.books.devices.get(name) == ledger.device
            and hidden is not None
            and hidden.shape == self.shape
            and step.number == ledger.step
            and not ledger.backward_seen
            and step.blocks_to_come() > 0
        )

    def run_next(self, name: str, hidden: Tensor | None, forward: Callable[[], Any]) -> Any:
        """Runs a later block like this one, in the room that was made for them all."""
        self.step.blocks_run += 1
        self.step.log.entries.append(self.log)
        self.step.intervals.pass_by(name, FORWARD)
        return self.run(name, hidden, forward)

    def run(self, name: str, hidden: Tensor | None, forward: Callable[[], Any]) -> Any:
        step, plan, ledger = self.step, self.plan, self.step.ledger
        log = step.log.entries[-1] = replace(self.log, name=name)
        before = hidden.grad_fn if hidden is not None else None
        since = private.number_of(before) if before else private.next_node_number()
        if plan.is_tight and not self.compiles:  # the guards of compiled code would see that mode
            step.stand_by()
        output = first_tensor(result := forward())
        rescue.stand_down()
        if output is not None and output.grad_fn is not None and output.grad_fn is not before:
            block, nbytes = PlainBlock(step, log, output.grad_fn, since, plan.plain_bytes), 0
            if not plan.is_ample:
                block.work = plan.work
                # A card's counters show the next block what an estimate has missed.
                nbytes = self.measured = 0 if step.device.is_card else block.measure(result)
            ledger.plain_bytes += nbytes or plan.plain_bytes
        if plan.is_ample and step.blocks_to_come():
            step.intervals.pass_by(name, OUTSIDE_BLOCKS)
        else:
            step.block_ends(name, log.input_bytes)
        step.stand_by()
        return result
