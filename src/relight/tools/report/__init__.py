"""What the last step gained, kept and replayed: as text, as a dict and as a picture."""

import html
from dataclasses import asdict
from os import PathLike
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text
from torch import nn

from relight.budget.log import Measured
from relight.model.forward import manager_of
from relight.model.manager import Manager
from relight.tools.report import lightning_logs
from relight.tools.report.figures import Figures
from relight.tools.report.picture import draw_frontier
from relight.tools.report.rows import fold_names, kinds_of, rows_of, tape_of
from relight.tools.report.summary import summary_of
from relight.tools.report.tables import HEADERS, folded_cells, whole_cells
from relight.tools.report.text import Table


def report(model: nn.Module) -> "Report":
    """What the last step of an enabled model did. Print it, or use `.to_dict()` or `.plot()`."""
    manager = manager_of(model) if isinstance(model, nn.Module) else None
    if manager is None:
        raise ValueError("relight is not enabled on this model: call relight.enable(model) first")
    return Report(manager)


def log_to(trainer: Any) -> None:
    """Add the peak, the budget, the time and the extra compute to the logs of a trainer.

    That is one of transformers, TRL or Lightning. Call it on every rank.
    `relight run` and `relight.install` do it by themselves.
    """
    if lightning_logs.package_of(trainer):
        lightning_logs.attach(trainer, lambda: None)
        return
    if not hasattr(trainer, "callback_handler"):
        raise TypeError(
            "relight.log_to takes a trainer of transformers, TRL or Lightning, not "
            f"{type(trainer).__name__}. In a loop of your own, log relight.report(model).to_dict()."
        )
    from relight.tools.report.trainer_logs import attach  # it imports transformers

    attach(trainer, lambda: None)


class Report:
    def __init__(self, manager: Manager) -> None:
        logbook = manager.books.logbook
        log, measured = logbook.last, logbook.measured
        if not log.entries:
            raise ValueError(
                "relight has no step to report yet: run a forward with gradients, and its backward."
                " Under torch.compile with fullgraph=True, blocks are not recorded."
            )
        figures = self._figures = Figures(log, logbook.last_measured)
        worst = logbook.worst
        if worst.step and figures.point.peak_bytes > worst.peak:  # an estimate, of the last step
            worst = Measured(log.number, figures.point.peak_bytes)
        self._lines = summary_of(figures, manager, worst)
        self._rows, self._kinds = rows_of(figures.entries), kinds_of(figures.entries)
        floor, stock, plain = figures.floor.peak_bytes, figures.stock, figures.plain
        time = figures.time
        self._facts = {
            "budget": manager.options.budget,
            "budget_bytes": log.budget or floor,
            "floor_bytes": floor,
            "peak_bytes": figures.point.peak_bytes,
            "estimated_peak_bytes": log.peak,
            "measured_peak_bytes": measured.peak or None,
            "measured_step": measured.step or None,
            "worst_peak_bytes": worst.peak or None,
            "worst_step": worst.step or None,
            "steps": logbook.steps,
            "steps_over_budget": logbook.steps_over,
            "extra_compute": figures.point.extra_compute,
            "stock_peak_bytes": stock and stock.peak_bytes,
            "stock_extra_compute": stock and stock.extra_compute,
            "plain_peak_bytes": plain and plain.peak_bytes,
            "seconds": time and time.seconds,
            "stock_seconds": time and time.stock,
            "fast_seconds": time and time.fast,
            "bound_by": time and time.bound,
            "offloaded_bytes": figures.offloaded_bytes,
            "loss_chunks": log.loss_chunks,
            "not_compiled": dict(manager.compiler.failures),
            "compiled_in_parts": {},
        }

    def to_dict(self) -> dict[str, Any]:
        """Plain data, fit for JSON. Sizes are bytes."""
        return self._facts | {
            "fallbacks": {e.name: e.untaped for e in self._figures.entries if e.is_fallback},
            "tiled": {
                e.name: [{"modules": modules, "tiles": count} for modules, count in e.tiled()]
                for e in self._figures.entries
                if e.tiled()
            },
            "rows": [asdict(row) for row in self._rows],
        }

    def summary(self) -> str:
        """The opening lines alone."""
        return "\n".join(self._lines)

    def table(self) -> Table:
        """The whole table: a row for each group of blocks with the same plan, and every module."""
        return Table(HEADERS, map(whole_cells, self._rows), "Sizes are for one block of a row.")

    def tape(self, block: str) -> str:
        """The calls of the block by this name, one on each line."""
        names = [entry.name for entry in self._figures.entries]
        if block not in names:
            raise ValueError(f"no block named {block!r} ran in this step, only {fold_names(names)}")
        return tape_of(self._figures.entries[names.index(block)])

    def plot(self, path: str | PathLike[str]) -> None:
        """Draw memory against compute, with this step marked. Needs matplotlib."""
        figures = self._figures
        if not figures.links:
            raise ValueError("no block of this step was taped, so there is no frontier to draw")
        marks = {
            "floor": figures.floor,
            f"current plan ({'measured' if figures.measured_in else 'estimate'})": figures.point,
            "stock checkpointing (estimate)": figures.stock,
            "no checkpointing (estimate)": figures.plain,
        }
        names = fold_names([entry.name for entry in figures.entries])
        draw_frontier(figures.curve, marks, figures.log.budget, names[:80], path)

    def _folded(self) -> Table:
        legend = "Sizes are sums over a row's blocks. report.table() has each block and module."
        return Table(HEADERS, map(folded_cells, self._kinds), legend)

    def __rich__(self) -> RenderableType:
        return Group(Text(self.summary()), self._folded())

    def __repr__(self) -> str:
        # A terminal folds long lines by itself, and a log file should have them whole.
        return f"{self.summary()}\n{self._folded()!r}"

    def _repr_html_(self) -> str:
        first, *rest = map(html.escape, self._lines)
        return (
            f"<div><p>{'<br>'.join([f'<b>{first}</b>', *rest])}</p>{self._folded()._repr_html_()}"
            f"<details><summary>Each block</summary>{self.table()._repr_html_()}</details></div>"
        )
