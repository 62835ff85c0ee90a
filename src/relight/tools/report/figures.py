"""One step in numbers. The text, the dict, the picture and a trainer's logs all show these."""

from functools import cached_property
from typing import NamedTuple

from relight.budget.log import StepLog
from relight.budget.loss_room import LOSS_BYTES_PER_LOGIT
from relight.compat.devices import Stopwatch, rates_of
from relight.plan import frontier, peers, seconds
from relight.plan.frontier import Point
from relight.plan.profile import profile_of
from relight.values import checks

_NEAR = 1.15  # times what a clock accounts for, up to which it is the one that bounds a step


class Time(NamedTuple):
    seconds: float  # measured, from the first module to the end of backward
    stock: float  # estimated
    fast: float
    bound: str  # "device", "host" or "link"


class Figures:
    def __init__(self, log: StepLog, last_measured: StepLog | None) -> None:
        """Only some steps are measured. One that repeats the last of them has its peak."""
        self.log = log
        self.entries = list(log.entries)  # the profiles need their layouts
        self.links = [entry.link() for entry in self.entries if entry.layout]
        source = last_measured if log.measured is None and log.repeats(last_measured) else log
        self.measured_in = source.number if source and source.measured is not None else 0
        self.plain_flops = frontier.plain_flops(self.links)
        self.replayed_flops = sum(link.profile.repeated_flops for link in self.links) + sum(
            profile_of(entry.layout).flops_of(program)
            for entry in self.entries
            if entry.layout
            for program in entry.programs
        )
        peak = (source and source.measured) or log.peak
        if self.links and not (self.measured_in or log.replays()):
            # With room to spare, the ledger books more than the blocks can take.
            peak = min(peak, peers.plain(self.links, log.head_bytes + log.beside_head).peak_bytes)
        self.point = Point(log.pass_peak or peak, self.replayed_flops / self.plain_flops)

    @property
    def offloaded_bytes(self) -> int:
        return sum(entry.offloaded_bytes for entry in self.entries)

    @cached_property
    def time(self) -> Time | None:
        """Gives the step's times, after waiting for the device. None before its backward."""
        layouts = [(x, x.layout) for x in self.entries if x.layout and x.layout.calls]
        if (watch := self.log.stopwatch) is None or not layouts:
            return None
        rates = rates_of(layouts[0][1].device_type)
        own, *others = seconds.total(
            seconds.of_block(
                layout,
                None if x.untaped else x.programs,
                rates,
                x.scale,
                x.fused,
                offloads=x.offloaded_bytes > 0,
            )
            for x, layout in layouts
        )
        measured, loss = watch.seconds("begins", "ends"), watch.seconds("head", "backward")
        host_loss = watch.seconds("head", "backward", on_the_host=True)
        # The step itself corrects the rates, as far as it shows them.
        if rates.runs_ahead:
            bound, device = self._bound_and_slowness(watch, own)
            host = (watch.seconds("begins", "ends", on_the_host=True) - host_loss) / sum(own[:2])
            if any(layout.is_compiled for _, layout in layouts):
                host = 1.0  # the time around compiled calls says nothing of eager ones
            elif bound != "host" or self.log.measured or checks.is_due(self.log.number):
                host = min(host, 1.0)  # it has waited for the device, or audited
        else:
            bound, host = "device", (device := (measured - loss) / (sum(own) or 1))
        stock, fast = (x.scaled(host, device).step_seconds(rates, loss, host_loss) for x in others)
        return Time(measured, stock, fast, bound)

    def _bound_and_slowness(self, watch: Stopwatch, own: seconds.Clocks) -> tuple[str, float]:
        """Gives what a card has waited for, and its kernels' real time over their estimate."""
        phases = ("begins", "head", own.forward), ("backward", "ends", own.backward)
        bound, busy, estimated, most = "device", 0.0, 0.0, 1.0
        for start, end, kernels in phases:
            real = watch.seconds(start, end)
            most, has_waited = min(most, real / (kernels or 1)), real > _NEAR * kernels
            if has_waited and _NEAR * self.offloaded_bytes > real * self.log.link_rate > 0:
                bound = "link"
            elif watch.lead(end) * len(self.entries) > real:  # the host was over a block ahead
                busy, estimated = busy + real, estimated + kernels
            elif has_waited and bound == "device":
                bound = "host"
        return bound, busy / estimated if estimated else most

    @property
    def _whole_head(self) -> int:
        """What is in use after the blocks without relight's chunked loss."""
        log = self.log
        logits = log.logits_bytes // 4 * LOSS_BYTES_PER_LOGIT if log.loss_chunks else 0
        return max(log.head_bytes, logits, log.own_tiles_bytes) + log.beside_head

    @cached_property
    def stock(self) -> Point | None:
        return peers.stock(self.links, self._whole_head) if self.links else None

    @cached_property
    def plain(self) -> Point | None:
        return peers.plain(self.links, self._whole_head) if self.links else None

    @property
    def _least_head_bytes(self) -> int:
        return (self.log.least_head_bytes or self.log.head_bytes) + self.log.beside_head

    @cached_property
    def floor(self) -> Point:
        if self.log.floor or not self.links:  # the step ran at it
            return self.point
        estimate = frontier.floor(self.links, self._least_head_bytes)
        return Point(
            min(estimate.peak_bytes, self.point.peak_bytes),
            max(estimate.extra_compute, self.point.extra_compute),
        )

    @cached_property
    def curve(self) -> list[Point]:
        """What other budgets would give. Estimates that this very step refutes are left out."""
        own, (least, _) = self.point, self.floor
        heads = [(worth, size + self.log.beside_head) for worth, size in self.log.larger_heads]
        estimates = (
            frontier.frontier(self.links, self._least_head_bytes, heads)[1:] if self.links else []
        )
        below = [p for p in estimates if least < p[0] < own[0] and p[1] >= own[1]]
        above = [p for p in estimates if p[0] > own[0] and p[1] < own[1]]
        points = [self.floor, *sorted(below), own, *sorted(above)]
        curve = points[:1]
        for point in points[1:]:
            if point != curve[-1] and point.extra_compute <= curve[-1].extra_compute:
                curve.append(point)
        return curve
