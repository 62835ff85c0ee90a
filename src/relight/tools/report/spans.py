"""The figures that a trainer's logs get, over the steps since its last log."""

from relight.model.manager import Manager
from relight.tools.report.figures import Figures

GIB = 2**30
_TIMES = "seconds", "stock_seconds", "fast_seconds"
_MEANS = *_TIMES, "offloaded_gib", "host_bound_share", "link_bound_share"


class Span:
    """Some steps of one rank: their highest peaks, and their compute in all."""

    def __init__(self) -> None:
        self.peak = self.budget = self.stock_peak = self.plain_peak = 0
        self.flops = self.replayed_flops = self.stock_flops = 0.0
        self._sums = dict.fromkeys(_MEANS, 0.0)
        self._timed, self._unread = 0, list[Figures]()

    def _read_times(self) -> None:
        """Adds the last step's times, one step late, so that the host need not wait for them."""
        if self._unread and (time := (step := self._unread.pop()).time):
            own = *time[:3], step.offloaded_bytes / GIB, time.bound == "host", time.bound == "link"
            for key, value in zip(_MEANS, own, strict=True):
                self._sums[key] += value
            self._timed += 1

    def add(self, step: Figures) -> None:
        self._read_times()
        self._unread.append(step)
        self.peak = max(self.peak, step.point.peak_bytes)
        self.budget = max(self.budget, step.log.budget)
        self.flops += step.plain_flops
        self.replayed_flops += step.replayed_flops
        if step.stock and step.plain:
            self.stock_peak = max(self.stock_peak, step.stock.peak_bytes)
            self.plain_peak = max(self.plain_peak, step.plain.peak_bytes)
            self.stock_flops += step.stock.extra_compute * step.plain_flops

    def figures(self, steps_over: int) -> dict[str, float]:
        self._read_times()
        flops = self.flops or 1.0
        return {
            "peak_gib": self.peak / GIB,
            "budget_gib": (self.budget or self.peak) / GIB,  # at the floor, that is the budget
            "extra_compute": self.replayed_flops / flops,
            "steps_over_budget": steps_over,
            "stock_peak_gib": self.stock_peak / GIB,
            "stock_extra_compute": self.stock_flops / flops,
            "plain_peak_gib": self.plain_peak / GIB,
        } | {key: total / max(self._timed, 1) for key, total in self._sums.items()}


def named(figures: dict[str, float]) -> dict[str, float]:
    found = figures | {"steps_over_budget": int(figures["steps_over_budget"])}
    return {f"relight/{key}": value for key, value in found.items()}


def last_step(manager: Manager | None) -> Figures | None:
    logbook = None if manager is None or manager.paused else manager.books.logbook
    return (
        Figures(logbook.last, logbook.last_measured) if logbook and logbook.last.entries else None
    )
