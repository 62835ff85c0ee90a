"""The few lines that a report opens with, and that `relight run` ends with."""

from textwrap import wrap

from relight.budget.log import BlockLog, Measured
from relight.model.manager import Manager
from relight.plan.frontier import Point
from relight.sizes import Budget, format_size
from relight.tools.report.advice import best_change
from relight.tools.report.figures import Figures
from relight.tools.report.rows import fold_names
from relight.tools.report.text import printable

_WORTH_SAYING = 0.95  # of a step's time
_LONGEST_LINE = 160


def summary_of(figures: Figures, manager: Manager, worst: Measured) -> list[str]:
    logbook = manager.books.logbook
    log = figures.log
    how = "measured" if figures.measured_in else "estimated"
    chunks = f" Loss chunks: {log.loss_chunks}." if log.loss_chunks else ""
    lines = [
        f"relight report: peak {format_size(figures.point.peak_bytes)} ({how}), "
        f"budget {_budget(manager.options.budget, log.budget)}, "
        f"floor {format_size(figures.floor.peak_bytes)}, "
        "all beyond weights, gradients and optimizer state.",
        f"Worst step: {format_size(worst.peak)} in step {worst.step}. Over budget: "
        f"{logbook.steps_over} of {logbook.steps} steps." * bool(worst.step),
        f"Extra compute: {figures.point.extra_compute:.1%} of the blocks' FLOPs.{chunks}",
        *_time(figures, manager),
        _peers("Estimates for this batch", figures),
        _largest(figures, manager),
        *_by_reason("Not compiled", manager.compiler.failures),
        *_tiled(figures.entries),
        best_change(figures, manager),
    ]
    return [
        part
        for line in lines
        for part in wrap(printable(line), _LONGEST_LINE, break_on_hyphens=False)
    ]


def cost(point: Point) -> str:
    return f"{format_size(point.peak_bytes)} and {point.extra_compute:.1%}"


def format_seconds(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 0.1 else f"{1e3 * seconds:.1f} ms"


def _time(figures: Figures, manager: Manager) -> list[str]:
    if (time := figures.time) is None:
        return []
    sent = f" {format_size(figures.offloaded_bytes)} went to the host." * bool(
        figures.offloaded_bytes
    )
    may_gain = not (manager.options.compile or manager.compiler.user_backend)
    fast = f", fast=True {format_seconds(time.fast)}" * (
        may_gain and time.fast < _WORTH_SAYING * time.seconds
    )
    return [
        f"Time: {format_seconds(time.seconds)} for forward and backward, bound by the {time.bound}."
        f"{sent}",
        f"Estimated time: stock checkpointing {format_seconds(time.stock)}{fast}.",
    ]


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
    """One line for all blocks that were tiled in the same modules."""
    blocks: dict[str, dict[str, int]] = {}
    for entry in [each for each in entries if each.tiled()]:
        parts = {part: None for modules, _ in entry.tiled() for part in modules.split(", ") if part}
        most = max(count for _, count in entry.tiled())
        blocks.setdefault(", ".join(parts) or "(block)", {})[entry.name] = most
    return [
        f"Tiled: {fold_names([*counts])}: {modules} in {max(counts.values())} tiles at most."
        for modules, counts in blocks.items()
    ] + _by_reason("Not tiled", {each.name: each.not_tiled for each in entries if each.not_tiled})


def _largest(last: Figures, manager: Manager) -> str:
    """Describes the largest batch, which sizes a run, if that was not the last one."""
    if (log := manager.books.logbook.last_largest).input_bytes() <= last.log.input_bytes():
        return ""
    figures = Figures(log, manager.books.logbook.last_measured)
    return _peers(f"Largest batch, step {log.number}: {cost(figures.point)}. Estimates", figures)
