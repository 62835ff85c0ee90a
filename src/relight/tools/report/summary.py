"""The few lines that a report opens with, and that `relight run` ends with."""

from relight.budget.log import BlockLog
from relight.model.manager import Manager
from relight.plan.frontier import Point
from relight.sizes import Budget, format_size
from relight.tools.report.advice import about_compiling, best_change
from relight.tools.report.figures import Figures
from relight.tools.report.rows import fold_names
from relight.tools.report.text import printable


def summary_of(figures: Figures, manager: Manager) -> list[str]:
    logbook = manager.books.logbook
    log, worst = figures.log, logbook.worst
    how = "measured" if figures.measured_in else "estimated"
    chunks = f" Loss chunks: {log.loss_chunks}." if log.loss_chunks else ""
    among = ", of those that were measured" * (figures.point.peak_bytes > worst.peak)
    lines = [
        f"relight report: peak {format_size(figures.point.peak_bytes)} ({how}), "
        f"budget {_budget(manager.options.budget, log.budget)}, "
        f"floor {format_size(figures.floor.peak_bytes)}, "
        "all beyond weights, gradients and optimizer state.",
        f"Worst step: {format_size(worst.peak)} in step {worst.step}{among}. Over budget: "
        f"{logbook.steps_over} of {logbook.steps} steps." * bool(worst.step),
        f"Extra compute: {figures.point.extra_compute:.1%} of the blocks' FLOPs.{chunks}",
        _peers("Estimates for this batch", figures),
        _largest(figures, manager),
        *_by_reason("Not compiled", manager.compiler.failures),
        *_tiled(figures.entries),
        best_change(figures, manager),
        about_compiling(figures, manager),
    ]
    return [printable(line) for line in lines if line]


def cost(point: Point) -> str:
    return f"{format_size(point.peak_bytes)} and {point.extra_compute:.1%}"


def _budget(setting: Budget, in_force: int) -> str:
    if isinstance(setting, int):
        return format_size(setting)
    if in_force:
        return f"{setting} ({format_size(in_force)})"
    return "min" if setting == "min" else f"{setting} (at the floor for now)"


def _peers(opening: str, figures: Figures) -> str:
    if figures.stock is None or figures.plain is None:
        return ""
    return (
        f"{opening}: stock checkpointing {cost(figures.stock)} extra, "
        f"no checkpointing {format_size(figures.plain.peak_bytes)}."
    )


def _by_reason(what: str, failures: dict[str, str]) -> list[str]:
    blocks: dict[str, list[str]] = {}
    for name, why in failures.items():
        blocks.setdefault(why, []).append(name)
    return [f"{what}: {fold_names(names)}: {why}." for why, names in blocks.items()]


def _tiled(entries: list[BlockLog]) -> list[str]:
    blocks: dict[tuple[str, str], list[str]] = {}
    for entry in entries:
        parts = [f"{modules or '(block)'} in {count} tiles" for modules, count in entry.tiled()]
        if parts or entry.not_tiled:
            key = ("Tiled", "; ".join(parts)) if parts else ("Not tiled", entry.not_tiled)
            blocks.setdefault(key, []).append(entry.name)
    return [f"{what}: {fold_names(names)}: {how}." for (what, how), names in blocks.items()]


def _largest(last: Figures, manager: Manager) -> str:
    """A run is sized by its largest batch, and the last one may be any."""
    if (log := manager.books.logbook.last_largest).input_bytes() <= last.log.input_bytes():
        return ""
    figures = Figures(log, manager.books.logbook.last_measured)
    return _peers(f"Largest batch, step {log.number}: {cost(figures.point)}. Estimates", figures)
