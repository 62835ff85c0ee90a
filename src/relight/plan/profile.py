"""All that planning says about one layout. Each part is worked out when first asked for."""

from functools import cached_property
from typing import NamedTuple
from weakref import WeakKeyDictionary, ref

from relight.ir.graph import Graph, Program, Stages
from relight.ir.layout import Layout
from relight.plan import peaks
from relight.plan.costs import Cost, price
from relight.plan.ladder import Ladder, build_ladder, seconds_of
from relight.plan.stages import split_into_stages

_NOTHING: frozenset[int] = frozenset()


class Rung(NamedTuple):
    keeps: frozenset[int]
    nbytes: int
    seconds: float  # of what is still replayed
    price: float  # seconds that stepping down from here costs, per byte that it frees


class _Shared:
    """What the layouts of one graph and width share, while their lengths are of the same order."""

    def __init__(self) -> None:
        self.ladder: Ladder | None = None
        self.stages: dict[int, Stages] = {}  # by octave: they decide the floor


_shared: WeakKeyDictionary[Graph, dict[object, _Shared]] = WeakKeyDictionary()
_profiles: WeakKeyDictionary[Layout, "Profile"] = WeakKeyDictionary()


def profile_of(layout: Layout) -> "Profile":
    """Valid for as long as the caller holds `layout`."""
    return _profiles.get(layout) or _profiles.setdefault(layout, Profile(layout))


class Profile:
    def __init__(self, layout: Layout) -> None:
        self._layout = ref(layout)
        self.graph = graph = layout.graph
        self.saved_bytes = sum(layout.sizes[value] for value in graph.saved)
        # What plain autograd holds for the block, and its outputs.
        held = {*(value for _, value in graph.saves), *graph.outputs} - layout.weights
        self.plain_bytes = sum(layout.sizes[value] for value in held)
        # Each tile's backward repeats its forward, whatever the rung.
        self.tile_flops = sum(each.repeated_flops for each in layout.tiled.values())
        widths = tuple([layout.sizes[value] for value in sorted(layout.weights)])
        scale = layout.device_type, self.saved_bytes.bit_length() // 4, widths
        self._shared = _shared.setdefault(graph, {}).setdefault(scale, _Shared())
        self._backward_peaks: dict[tuple[frozenset[int], bool], int] = {}

    @property
    def layout(self) -> Layout:
        layout = self._layout()
        assert layout is not None
        return layout

    @cached_property
    def costs(self) -> list[Cost]:
        return [price(self.layout, call) for call in self.layout.calls]

    @cached_property
    def forward_seconds(self) -> float:
        return sum(cost.seconds for cost in self.costs)

    @cached_property
    def plain_flops(self) -> float:
        return sum(cost.flops + cost.backward_flops for cost in self.costs)

    def flops_of(self, program: Program) -> float:
        return sum(self.costs[i.call].flops for i in program.instructions if not i.stops_early)

    def seconds_of(self, program: Program) -> float:
        return seconds_of(program, self.costs)

    @property
    def wanted(self) -> frozenset[int]:
        return self.graph.saved - self.graph.unkeepable

    @cached_property
    def rungs(self) -> tuple[Rung, ...]:
        if self._shared.ladder is None:
            self._shared.ladder = build_ladder(self.graph, self.layout.sizes, self.costs)
        rungs: list[Rung] = []
        for keeps in self._shared.ladder:
            nbytes = sum(self.layout.sizes[value] for value in keeps)
            seconds = self.seconds_of(self.graph.program(self.wanted, keeps))
            below = rungs[-1] if rungs else Rung(keeps, 0, seconds, 0.0)
            price = (below.seconds - seconds) / max(nbytes - below.nbytes, 1)
            rungs.append(Rung(keeps, nbytes, seconds, price))
        return tuple(rungs)

    @property
    def stages(self) -> Stages:
        known, octave = self._shared.stages, self.saved_bytes.bit_length()
        if octave not in known:
            known[octave] = split_into_stages(self.layout, self.costs)
        return known[octave]

    @cached_property
    def least_forward_peak(self) -> int:
        return peaks.forward_peak(self.layout, _NOTHING)

    @cached_property
    def forward_peaks(self) -> tuple[int, ...]:
        """Of each rung."""
        most = peaks.forward_peak(self.layout, self.rungs[-1].keeps)
        return tuple(min(most, peak) for peak in self.most_forward_peaks)

    @cached_property
    def most_forward_peaks(self) -> tuple[int, ...]:
        """If Python holds values past their last use, so that the kept ones come on top."""
        return tuple(self.least_forward_peak + rung.nbytes for rung in self.rungs)

    def staging_seconds(self, kept: frozenset[int]) -> float:
        (groups, carried), program = self.stages, self.graph.program
        staged = [program(carried, kept), *(program(each, kept | carried) for each in groups)]
        return sum(map(self.seconds_of, staged)) - self.seconds_of(program(self.graph.saved, kept))

    def backward_peak(self, kept: frozenset[int] = _NOTHING, staged: bool = False) -> int:
        if (kept, staged) not in self._backward_peaks:
            if len(self._backward_peaks) > 64:
                self._backward_peaks.clear()
            stages = self.stages if staged else Stages()
            self._backward_peaks[kept, staged] = peaks.backward_peak(self.layout, kept, stages)
        return self._backward_peaks[kept, staged]
