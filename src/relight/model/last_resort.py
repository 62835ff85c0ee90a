"""When a block's pins are given up for a second run: only if the budget leaves no other way."""

import math
from collections.abc import Callable
from typing import Any

from torch import nn

from relight.budget import policy
from relight.budget.booking import Booking
from relight.compat import groups
from relight.model.block_run import BlockRun
from relight.plan.profile import profile_of
from relight.trace.second_run import OTHER_RESULTS, SecondRun

_FAILED_TRIAL = (
    "{name} keeps its pins, and takes more memory for it: in a trial of a second run, {why}. If "
    "that is for state which relight cannot reach, such as a C extension's generator, the trial "
    "has moved it on, and from here on this run differs from one without relight. relight.pin() on "
    "one of the block's tensors prevents the trial."
)


def run_block(
    run: BlockRun,
    record: Callable[[], Any],
    module: nn.Module,
    forward: Any,
    args: Any,
    kwargs: Any,
) -> Any:
    """`record` makes the first run."""
    history, log = run.history, run.log
    if history.failed_trial or not (_may_need_it(run) and _may_decide(run)):
        result = record()
        history.pins_much = run.pins_much()
        log.runs_once = history.failed_trial
        return result
    second = SecondRun(module, forward, args, kwargs)
    run.on_save = second.note
    try:
        result = record()
    finally:
        run.on_save = None
    tape = run.tape()
    freed = second.droppable_bytes(tape) if tape else 0
    history.pins_much = run.is_much(freed) and not (tape and tape.has_new_kernel)
    work = profile_of(tape.layout).backward_peak() if tape else 0
    if tape is None or not history.pins_much or _fits(run, work, freed):
        return result
    if why := second.obstacle(tape, result):
        run.log.runs_once = why
        return result
    second.prepare(result)
    if run.audits or history.tried is not tape.layout.graph:
        history.tried = tape.layout.graph
        if why := second.trial():
            log.runs_once = history.failed_trial = f"in a trial {why}"
            if why == OTHER_RESULTS:
                run.manager.books.warner.once("trial", _FAILED_TRIAL.format(name=run.name, why=why))
            return result
    second.take_over(tape)
    assert isinstance(tape.owner, Booking)
    tape.owner.runs_again(freed)
    return result


def _may_need_it(run: BlockRun) -> bool:
    """Preparing for it takes a walk through all that the block can reach."""
    if (like := run.like) is None:
        return True
    if not (run.history.pins_much or like.pins_much):
        return False
    scale = max(1.0, run.input_bytes / max(like.input_bytes, 1)) ** 2
    pins, work = like.pinned_bytes, profile_of(like.layout).backward_peak()
    return not _fits(run, int(scale * work), int(scale * pins), makes_room=False)


def _may_decide(run: BlockRun) -> bool:
    """Unseen kernels may talk to other ranks, so no rank's own batch must decide how often."""
    is_alone = groups.world_size() == 1
    is_real = run.step.ledger.device.type != "meta"
    return is_real and not run.offloads and (is_alone or run.manager.options.budget == "min")


def _fits(run: BlockRun, work: int, pins: int, makes_room: bool = True) -> bool:
    """Whether these pins, and as much for each block to come, can stay."""
    step = run.step
    to_come = step.blocks_to_come() + step.later_blocks() + (not makes_room)
    on_top = step.late_bytes(run.log.name, run.input_bytes)
    need = policy.need_with_pins(
        to_come * (pins + run.input_bytes),
        max(on_top, work + pins),
        is_measured=not step.log.is_careful,
    )
    ledger, limit = step.ledger, policy.limit_of(step.budget, step.ledger.ceiling)
    if makes_room:
        return ledger.clear_out(need, limit)
    return ledger.used - ledger.evictable(math.inf) + need <= limit
