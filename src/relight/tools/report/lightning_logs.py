"""relight's figures in the loggers of a Lightning Trainer."""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from relight.model.forward import manager_of
from relight.model.manager import Manager
from relight.tools.report.spans import Span, last_step, named

_PACKAGES = "lightning.pytorch", "pytorch_lightning"  # each has classes of its own


class _Logs:
    def __init__(self, other_manager: Callable[[], Manager | None]) -> None:
        self._other_manager, self._recent = other_manager, Span()
        self._global_step = 0  # it stays the same while gradients accumulate

    def on_train_batch_end(self, trainer: Any, module: Any, *_: Any) -> None:
        manager = manager_of(module) or self._other_manager()
        if (step := last_step(manager)) is not None:
            self._recent.add(step)
        before, self._global_step = self._global_step, trainer.global_step
        every = trainer.log_every_n_steps
        if not every or trainer.global_step % every or trainer.global_step == before:
            return
        own = self._recent.figures(manager.books.logbook.steps_over if manager else 0)
        row, self._recent = torch.tensor([list(own.values())], device=module.device), Span()
        worst = trainer.strategy.all_gather(row).reshape(-1, len(own)).amax(0).tolist()
        figures = dict(zip(own, worst, strict=True))
        for logger in trainer.loggers if figures["peak_gib"] else ():
            logger.log_metrics(named(figures), step=trainer.global_step - 1)


@cache
def _callback_class(package: str) -> type:
    return type("RelightLogs", (_Logs, sys.modules[package].Callback), {})


def package_of(trainer: Any) -> str | None:
    loaded = [name for name in _PACKAGES if name in sys.modules]
    return next((name for name in loaded if isinstance(trainer, sys.modules[name].Trainer)), None)


def attach(trainer: Any, other_manager: Callable[[], Manager | None]) -> None:
    if not any(isinstance(each, _Logs) for each in trainer.callbacks):
        trainer.callbacks.append(_callback_class(package_of(trainer))(other_manager))
