"""All that planning says about one layout: its trace's pricing, read with this batch's sizes."""

from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import NamedTuple
from weakref import WeakKeyDictionary, ref

from relight.compat.devices import rates_of
from relight.ir.graph import Program, Stages
from relight.ir.layout import Layout
from relight.plan.costs import Duration, backward_seconds, calls_of, flops_in, forward_seconds
from relight.plan.pricing import pricing_of
from relight.plan.stages import split_into_stages

_NOTHING: frozenset[int] = frozenset()


class Rung(NamedTuple):
    keeps: frozenset[int]
    nbytes: int
    seconds: float  # that the block takes longer than a plain one
    price: float  # seconds that stepping down from here costs, per byte that it frees


_profiles: WeakKeyDictionary[Layout, "Profile"] = WeakKeyDictionary()


def profile_of(layout: Layout) -> "Profile":
    """Gives the profile of `layout`, valid for as long as the caller holds that."""
    return _profiles.get(layout) or _profiles.setdefault(layout, Profile(layout))


class Profile:
    def __init__(self, layout: Layout, scale: float = 1.0) -> None:
        self._layout, self._sizes, self._scale = ref(layout), layout.sizes, scale
        self.graph = layout.graph
        self.saved_bytes = self.bytes_of(self.graph.saved)
        self._pricing = pricing_of(layout, self.saved_bytes)
        self._octave = self.saved_bytes.bit_length()
        self._last_scaled: Profile | None = None
        if scale != 1:
            fixed = self._pricing.of_weights
            self._sizes = [n if v in fixed else round(scale * n) for v, n in enumerate(self._sizes)]
            self.saved_bytes = self.bytes_of(self.graph.saved)
        self._growth = self.saved_bytes / self._pricing.saved_bytes
        self._rates = rates_of(layout.device_type)
        self.wanted, self.held_casts = self._pricing.wanted, self._pricing.held_casts
        self.of_weights = self._pricing.of_weights
        # Whatever the rung.
        self.repeated_flops = sum(each.repeated_flops for each in layout.summaries.values())
        self._backward_peaks: dict[tuple[frozenset[int], bool], int] = {}

    @property
    def layout(self) -> Layout:
        layout = self._layout()
        assert layout is not None
        return layout

    def scaled(self, scale: float) -> "Profile":
        """Estimates the profile of a batch `scale` times as large, which has no layout yet."""
        if scale == 1:
            return self
        if self._last_scaled is None or self._last_scaled._scale != scale:
            self._last_scaled = Profile(self.layout, scale)
        return self._last_scaled

    def bytes_of(self, values: Iterable[int]) -> int:
        return sum(map(self._sizes.__getitem__, values))

    @cached_property
    def plain_bytes(self) -> int:
        """What plain autograd holds for the block, and its outputs."""
        held = {*(value for _, value in self.graph.saves), *self.graph.outputs}
        return self.bytes_of(held - self.layout.weights) + self.held_casts

    @cached_property
    def made_bytes(self) -> int:
        """Gives `plain_bytes` without what the block reads from outside, or pins."""
        return self.bytes_of(self.graph.saved.union(self.graph.outputs)) + self.held_casts

    @cached_property
    def largest_bytes(self) -> int:
        """Gives the size of the largest value that the block makes."""
        return max(map(self._sizes.__getitem__, self.graph.producer), default=0)

    # Arithmetic, which is only for reports.

    @cached_property
    def flops(self) -> list[tuple[float, float]]:
        """Gives the FLOPs of each call's forward and backward."""
        layout, scale = self.layout, self._scale
        pairs = [flops_in(layout, call) for call in layout.calls]
        return pairs if scale == 1 else [(scale * one, scale * other) for one, other in pairs]

    @cached_property
    def plain_flops(self) -> float:
        return sum(map(sum, self.flops))

    def flops_of(self, program: Program) -> float:
        flops = self.flops
        return sum([flops[each.call][0] for each in program.instructions if not each.stops_early])

    # Time.

    def _seconds(self, duration: Duration) -> float:
        return duration.host + self._growth * duration.kernels

    @cached_property
    def forward_seconds(self) -> float:
        return self._seconds(self._pricing.forward)

    def _grown(self, duration: Duration) -> Duration:
        return Duration(duration.host, self._growth * duration.kernels)

    @cached_property
    def _clocks(self) -> tuple[tuple[float, float], Callable[[Duration | None], float]]:
        """Its forward's seconds with no tape and with one, and its backward's with some replay."""
        calls = calls_of(self.layout, len(self.graph.nodes))
        given = self._rates, calls, self._grown(self._pricing.forward)
        forward = forward_seconds(*given, is_taped=False), forward_seconds(*given, is_taped=True)
        own = self._growth * self._pricing.backward_kernels
        return forward, partial(backward_seconds, self._rates, calls, own)

    @cached_property
    def link_seconds(self) -> tuple[float, float]:
        """The time that it leaves to the link, each way: with no tape, and with one."""
        (plain, taped), backward = self._clocks
        return min(plain, backward(None)), min(taped, backward(None))

    @cached_property
    def rungs(self) -> tuple[Rung, ...]:
        rungs: list[Rung] = []
        nbytes, before, ((plain, taped), backward) = 0, None, self._clocks
        plain += backward(None)
        for keeps, added, replay in self._pricing.steps:
            more = self.bytes_of(added)
            seconds = taped + backward(self._grown(replay)) - plain
            price = 0.0 if before is None else (before - seconds) / max(more, 1)
            nbytes, before = nbytes + more, seconds
            rungs.append(Rung(keeps, nbytes, seconds, price))
        return tuple(rungs)

    def rung_of(self, value: int) -> int:
        """Gives the lowest rung that keeps `value`."""
        return self._pricing.rungs_of.get(value, 0)

    @cached_property
    def rung_bytes(self) -> list[int]:
        return [each.nbytes for each in self.rungs]

    @cached_property
    def rung_beside_plain(self) -> int:
        """Gives the rung to mix with plain blocks. Higher ones save less per byte than those."""
        own = self.made_bytes - self.held_casts - self.bytes_of(self.graph.outputs)
        prices = [each.seconds / max(own - each.nbytes, 1) for each in self.rungs]
        return prices.index(min(prices))

    def replay_seconds(self, kept: frozenset[int]) -> float:
        return self._seconds(self._pricing.replay(self.graph.saved, kept))

    def staging_seconds(self, kept: frozenset[int]) -> float:
        (groups, carried), replay = self.stages, self._pricing.replay
        staged = [replay(carried, kept), *(replay(each, kept | carried) for each in groups)]
        return sum(map(self._seconds, staged)) - self.replay_seconds(kept)

    # Working memory.

    @property
    def stages(self) -> Stages:
        pricing, octave = self._pricing, self._octave
        if self.graph.collectives or self.layout.is_compiled:  # each must run just once
            return Stages()
        if octave not in pricing.stages:
            pricing.stages[octave] = split_into_stages(self.layout, pricing)
        return pricing.stages[octave]

    @cached_property
    def least_forward_peak(self) -> int:
        return self._pricing.forward_timeline(_NOTHING).peak(self._sizes)

    @cached_property
    def forward_peaks(self) -> tuple[int, ...]:
        """Gives the peak of forward on each rung."""
        most = self._pricing.forward_timeline(self.rungs[-1].keeps).peak(self._sizes)
        return tuple([min(most, peak) for peak in self.most_forward_peaks])

    @cached_property
    def most_forward_peaks(self) -> tuple[int, ...]:
        """Gives forward's peak on each rung, if Python holds values past their last use."""
        return tuple([self.least_forward_peak + rung.nbytes for rung in self.rungs])

    @cached_property
    def backward_work(self) -> int:
        """What its backward takes on top of all that it has saved."""
        return self.backward_peak(self.graph.saved) - self.saved_bytes

    def backward_peak(self, kept: frozenset[int] = _NOTHING, staged: bool = False) -> int:
        """Estimates the peak of replay and backward, never below that with nothing kept.

        Where replay sets the peak, the gauge cannot see that backward's own was underestimated.
        All it shows is that backward takes no more than replay did.
        """
        if (peak := self._backward_peaks.get((kept, staged))) is None:
            line = self._pricing.backward_timeline(kept, self.stages if staged else Stages())
            peak = max(line.peak(self._sizes), self.backward_peak(_NOTHING, staged) if kept else 0)
            self._backward_peaks[kept, staged] = peak
        return peak
