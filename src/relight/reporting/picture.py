"""The frontier of memory against compute, as a picture."""

from collections.abc import Sequence
from os import PathLike

from relight.plan.frontier import Point
from relight.reporting.text import printable


def draw_frontier(
    points: Sequence[Point], current: Point | None, title: str, path: str | PathLike[str]
) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("drawing needs matplotlib: pip install matplotlib") from error

    unit, scale = ("GiB", 2**30) if points[-1].peak_bytes >= 2**31 else ("MiB", 2**20)

    def place(point: Point) -> tuple[float, float]:
        return point.peak_bytes / scale, 100 * point.extra_compute

    figure = Figure(figsize=(7, 4.2), dpi=130, layout="constrained")
    axes = figure.subplots()
    axes.plot(*zip(*map(place, points), strict=True), color="#c2410c", label="relight's plans")
    axes.plot(*place(points[0]), "s", color="#c2410c", label="floor")
    if current is not None:
        axes.plot(*place(current), "o", color="black", markersize=9, label="current plan")
    axes.set_xlabel(f"estimated peak beyond weights, gradients and optimizer state ({unit})")
    axes.set_ylabel("extra compute in the blocks (%)")
    axes.set_title(printable(title), parse_math=False, fontsize=10)
    axes.set_xlim(left=0)
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path)
