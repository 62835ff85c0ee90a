"""relight's figures in the logs of a transformers Trainer, and so in TensorBoard and the like."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from transformers import DefaultFlowCallback, TrainerCallback

from relight.model.forward import manager_of
from relight.model.manager import Manager
from relight.sizes import format_size
from relight.tools.report.spans import GIB, Span, last_step, named
from relight.tools.report.summary import format_seconds


class RelightLogs(TrainerCallback):
    """Ranks exchange their figures at the ends of steps and epochs, which all of them reach.

    They never do in `on_log`, since a script may call `log` on one rank alone.
    """

    def __init__(self, other_manager: Callable[[], Manager | None]) -> None:
        self._other_manager = other_manager  # for blocks that are no modules of the model
        self.on_train_begin()

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._recent, self._run, self._steps_over, self._ranks = Span(), Span(), 0, 1
        other = self._other_manager()  # whose last step belongs to an earlier run
        self._last_counted: object = other and other.books.logbook.last
        self._agreed: list[dict[str, float]] | None = None  # of all ranks, until the next step

    def on_substep_end(self, *_: Any, model: Any = None, **__: Any) -> None:
        manager = (model is not None and manager_of(model)) or self._other_manager()
        if manager and (step := last_step(manager)) and step.log is not self._last_counted:
            self._last_counted, self._agreed = step.log, None
            self._steps_over = manager.books.logbook.steps_over
            self._recent.add(step)
            self._run.add(step)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.on_substep_end(**kwargs)
        if control.should_log:
            self._exchange(args)

    def on_epoch_end(self, args: Any, *_: Any, **__: Any) -> None:
        self._exchange(args)

    def _own(self) -> list[dict[str, float]]:
        return [span.figures(self._steps_over) for span in (self._recent, self._run)]

    def _exchange(self, args: Any) -> None:
        if args.world_size > 1 and dist.is_available() and dist.is_initialized():
            own, self._ranks = self._own(), dist.get_world_size()
            rows = [list(each.values()) for each in own]
            worst = torch.tensor(rows, dtype=torch.float64, device=args.device)
            dist.all_reduce(worst, dist.ReduceOp.MAX)
            self._agreed = [dict(zip(own[0], row, strict=True)) for row in worst.tolist()]

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        is_final = "train_loss" in (logs or ())
        if not (is_final or "loss" in (logs or ())):
            return
        figures = (self._agreed or self._own())[is_final]
        self._recent = Span()
        if figures["peak_gib"]:
            ours = named(figures)
            logs.update(ours)
            for copy in state.log_history[-1:]:  # made before any callback is called
                copy.update(ours)

    def whole_run(self) -> str:
        run = (self._agreed or self._own())[1]
        memory = (
            f", worst of {self._ranks} ranks: peak {format_size(run['peak_gib'] * GIB)}, "
            f"{run['steps_over_budget']:.0f} steps over budget,"
        )
        return bool(run["peak_gib"]) * (
            f"Whole run{memory if self._ranks > 1 else ':'} {run['extra_compute']:.1%} extra "
            f"compute, against an estimated {run['stock_extra_compute']:.1%} for stock "
            f"checkpointing. A step took {format_seconds(run['seconds'])}, against an estimated "
            f"{format_seconds(run['stock_seconds'])}."
        )


def attach(trainer: Any, other_manager: Callable[[], Manager | None]) -> RelightLogs:
    """Adds our callback after the one that decides when to log, and before those that write."""
    callbacks = trainer.callback_handler.callbacks
    ours = next((each for each in callbacks if isinstance(each, RelightLogs)), None)
    if ours is None:
        flows = [n for n, each in enumerate(callbacks) if isinstance(each, DefaultFlowCallback)]
        callbacks.insert(max(flows, default=-1) + 1, ours := RelightLogs(other_manager))
    return ours
