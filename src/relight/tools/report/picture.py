"""The frontier of memory against compute, as a picture."""

from collections.abc import Mapping, Sequence
from os import PathLike

from relight.plan.frontier import Point
from relight.sizes import format_size
from relight.tools.report.text import printable

_OURS = "#c2410c"
_STYLES = ("s", _OURS, 10), ("o", "black", 7), ("D", "#1d4ed8", 7), ("^", "#6b7280", 8)
Marks = Mapping[str, Point | None]  # the floor, the plan, stock checkpointing, and none


def draw_frontier(
    points: Sequence[Point], marks: Marks, budget: int, title: str, path: str | PathLike[str]
) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("drawing needs matplotlib: pip install matplotlib") from error

    widest = max(each.peak_bytes for each in (*points, *marks.values()) if each)
    unit, scale = ("GiB", 2**30) if widest >= 2**31 else ("MiB", 2**20)

    def place(point: Point) -> tuple[float, float]:
        return point.peak_bytes / scale, 100 * point.extra_compute

    figure = Figure(figsize=(7.5, 5.2), dpi=130, layout="constrained")
    axes = figure.subplots()
    line = zip(*map(place, points), strict=True)
    axes.plot(*line, color=_OURS, label="relight at other budgets (estimate)")
    for (name, point), (marker, color, size) in zip(marks.items(), _STYLES, strict=True):
        if point is not None:
            label = f"{name}: {format_size(point.peak_bytes)}, {point.extra_compute:.1%}"
            axes.plot(*place(point), marker, color=color, markersize=size, label=label)
    if 0 < budget < 1.5 * widest:  # an ample one would squeeze all else into a corner
        label = f"budget: {format_size(budget)}"
        axes.axvline(budget / scale, color="black", linestyle=":", linewidth=1, label=label)
    axes.set_xlabel(f"peak beyond weights, gradients and optimizer state ({unit})")
    axes.set_ylabel("extra compute in the blocks (%)")
    axes.set_title(printable(title), parse_math=False, fontsize=10)
    axes.set_xlim(left=0)
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside lower center", ncols=2, fontsize=8.5)
    figure.savefig(path)
