"""The figures that a trainer's logs get, over the steps since its last log."""

from relight.model.manager import Manager
from relight.tools.report.figures import Figures

GIB = 2**30
_KEYS = (
    "peak_gib",
    "budget_gib",
    "extra_compute",
    "steps_over_budget",
    "stock_peak_gib",
    "stock_extra_compute",
    "plain_peak_gib",
    "seconds",
    "stock_seconds",
    "fast_seconds",
    "offloaded_gib",
    "host_bound_share",
    "link_bound_share",
)


class Span:
    """Some steps of one rank: their highest peaks, and their compute in all."""

    def __init__(self) -> None:
        self.peak = self.budget = self.stock_peak = self.plain_peak = 0
        self.flops = self.replayed_flops = self.stock_flops = 0.0
        self._times: list[float] = [0.0] * 6  # sums, in the order of the last keys
        self._timed, self._unread = 0, list[Figures]()

    def _read_times(self) -> None:
        """Adds the last step's times, one step late, so that the host need not wait for them."""
        if self._unread and (time := (step := self._unread.pop()).time):
            own = *time[:3], step.offloaded_bytes / GIB, time.bound == "host", time.bound == "link"
            self._times = [sum(each) for each in zip(self._times, own, strict=True)]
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

    def values(self, steps_over: int) -> list[float]:
        """In the order of the keys. At the floor, that is the budget."""
        flops = self.flops or 1.0
        own = self.peak / GIB, (self.budget or self.peak) / GIB, self.replayed_flops / flops
        stock = self.stock_peak / GIB, self.stock_flops / flops
        self._read_times()
        means = [each / max(self._timed, 1) for each in self._times]
        return [*own, steps_over, *stock, self.plain_peak / GIB, *means]


def named(values: list[float]) -> dict[str, float]:
    found = {f"relight/{key}": value for key, value in zip(_KEYS, values, strict=True)}
    return found | {"relight/steps_over_budget": int(found["relight/steps_over_budget"])}


def last_step(manager: Manager | None) -> Figures | None:
    logbook = None if manager is None or manager.paused else manager.books.logbook
    return (
        Figures(logbook.last, logbook.last_measured) if logbook and logbook.last.entries else None
    )
