"""What the last step kept, replayed and spent: as text, as a dict and as a picture."""

from collections import Counter
from dataclasses import asdict
from os import PathLike
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text
from torch import nn

from relight.plan import frontier
from relight.plan.profile import profile_of
from relight.reporting.picture import draw_frontier
from relight.reporting.rows import Item, Row, fold_names, rows_of, tape_of
from relight.reporting.text import Printable, printable, table
from relight.runtime.forward import manager_of
from relight.runtime.model import Manager
from relight.sizes import format_size

_MOST_LINES = 8


def report(model: nn.Module) -> "Report":
    """What the last step of an enabled model did. Print it, or use `.to_dict()` or `.plot()`."""
    manager = manager_of(model) if isinstance(model, nn.Module) else None
    if manager is None:
        raise ValueError("relight is not enabled on this model: call relight.enable(model) first")
    return report_of(manager)


def report_of(manager: Manager) -> "Report":
    if not manager.log.entries:
        raise ValueError(
            "relight has no step to report yet: run a forward with gradients, and its backward. "
            "Blocks that torch.compile has taken whole are not recorded."
        )
    return Report(manager)


class Report(Printable):
    def __init__(self, manager: Manager) -> None:
        log = manager.log
        self._setting = manager.options.budget
        self._budget = log.budget
        self._peak = log.peak
        self._head = log.least_head_bytes or log.head_bytes
        self._measured, self._worst = manager.measured, manager.worst
        self._steps, self._steps_over = manager.steps, manager.steps_over
        self._is_careful = log.is_careful and log.budget > 0
        self._chunks = log.loss_chunks
        self._entries = list(log.entries)  # the profiles need their layouts
        self._links = [
            frontier.Link(profile_of(e.layout), e.input_bytes, e.pinned_bytes, e.chained)
            for e in log.entries
            if e.layout
        ]
        estimate = frontier.floor(self._links, self._head).peak_bytes if self._links else 0
        self._floor = log.floor or min(estimate, log.peak)
        self._rows = rows_of(log.entries)
        replayed = sum(row.replayed_flops * len(row.blocks) for row in self._rows)
        self._extra = replayed / frontier.plain_flops(self._links)
        self._fallbacks = {e.name: e.untaped for e in log.entries if e.is_fallback}

    def to_dict(self) -> dict[str, Any]:
        """Plain data, fit for JSON. Sizes are bytes."""
        return {
            "budget": self._setting,
            "budget_bytes": self._budget or self._floor,
            "floor_bytes": self._floor,
            "estimated_peak_bytes": self._peak,
            "measured_peak_bytes": self._measured.peak or None,
            "measured_step": self._measured.step or None,
            "worst_peak_bytes": self._worst.peak or None,
            "worst_step": self._worst.step or None,
            "steps": self._steps,
            "steps_over_budget": self._steps_over,
            "extra_compute": self._extra,
            "loss_chunks": self._chunks,
            "fallbacks": dict(self._fallbacks),
            "rows": [asdict(row) for row in self._rows],
        }

    def tape(self, block: str) -> str:
        """The calls of the block by this name, one on each line."""
        names = [entry.name for entry in self._entries]
        if block not in names:
            raise ValueError(f"no block named {block!r} ran in this step, only {fold_names(names)}")
        return tape_of(self._entries[names.index(block)])

    def plot(self, path: str | PathLike[str]) -> None:
        """Draw memory against compute, with this step marked. Needs matplotlib."""
        if not self._links:
            raise ValueError("no block of this step was taped, so there is no frontier to draw")
        names = fold_names([name for row in self._rows for name in row.blocks])
        points = frontier.frontier(self._links, self._head)
        draw_frontier(points, frontier.Point(self._peak, self._extra), names[:80], path)

    def _measurements(self) -> str:
        measured, worst = self._measured, self._worst
        if not measured.step:
            return ""
        careful = "This step ran at the floor, to measure a batch unlike those before.\n"
        return (
            f"Measured peak: {format_size(measured.peak)} in step {measured.step}. Worst: "
            f"{format_size(worst.peak)} in step {worst.step}. Over budget: {self._steps_over} of "
            f"{self._steps} steps.\n{careful * self._is_careful}"
        )

    def __rich__(self) -> RenderableType:
        if isinstance(self._setting, int):
            budget = format_size(self._setting)
        elif self._budget:
            budget = f"auto ({format_size(self._budget)})"
        else:
            budget = "min" if self._setting == "min" else "auto (at the floor for now)"
        summary = (
            f"relight: budget {budget}, floor {format_size(self._floor)}, estimated peak "
            f"{format_size(self._peak)}, all beyond weights, gradients and optimizer state.\n"
            f"{self._measurements()}"
            f"Extra compute: {self._extra:.1%} of the blocks' FLOPs."
            + (f" Loss chunks: {self._chunks}." if self._chunks else "")
        )
        rows = table(("Blocks", "Kept", "Replayed", "Pinned"), map(_cells, self._rows), lines=True)
        legend = "Sizes are per block. Kept is what saves most time per byte within the budget."
        return Group(Text(summary), rows, Text(legend))


def _cells(row: Row) -> list[str]:
    kept: Counter[str] = Counter()
    for item in row.kept:
        kept[_module(item)] += item.bytes
    kept_lines = [f"{format_size(size)} {name}" for name, size in kept.most_common()]
    if len(kept) > 1:
        kept_lines.insert(0, f"{format_size(kept.total())} in all")
    replayed: dict[str, list[str]] = {}
    for item in row.replayed:
        replayed.setdefault(_module(item).partition(".")[0], []).append(item.call)
    return [
        "\n".join([printable(fold_names(row.blocks)) or "(the model)", *row.notes]),
        _lines(kept_lines),
        _lines([f"{name}: {_calls(calls)}" for name, calls in replayed.items()]),
        _lines([_pin(item) for item in row.pinned]),
    ]


def _module(item: Item) -> str:
    return printable(item.module) or "(block)"


def _calls(calls: list[str]) -> str:
    counts = Counter(call.replace("scaled_dot_product_", "") for call in calls)
    return ", ".join(call if n == 1 else f"{n} {call}" for call, n in counts.items())


def _pin(item: Item) -> str:
    place = f"{printable(item.module)} " if item.module else ""
    return f"{format_size(item.bytes)} {place}{printable(item.call)}: {item.reason}"


def _lines(lines: list[str]) -> str:
    if len(lines) > _MOST_LINES:
        lines = [*lines[: _MOST_LINES - 1], f"and {len(lines) - _MOST_LINES + 1} more"]
    return "\n".join(lines) or "nothing"
