"""What planning works out once for a trace, from one layout, for all batches of that order."""

from functools import cached_property

from relight.cache import Cache
from relight.compat.devices import rates_of
from relight.ir.graph import Graph, Stages
from relight.ir.layout import Layout
from relight.plan.costs import Cost, Duration, duration_of, flops_in, price
from relight.plan.ladder import Ladder, build_ladder, few_of
from relight.plan.peaks import Lifetimes
from relight.plan.scratch import casts_of_weights, replayed_casts
from relight.plan.timeline import Timeline

_MOST_TIMELINES = 96
_CACHED_VALUES = 40_000
_pricings: Cache["Pricing"] = Cache(_CACHED_VALUES)
_plans: Cache["_Plans"] = Cache(_CACHED_VALUES)


class _Plans:
    """A graph's ladder and stages. Traces that differ only in a stretch's price share them."""

    def __init__(self) -> None:
        self.ladder: Ladder | None = None
        self.stages: dict[int, Stages] = {}  # by the octave of a batch: they decide the floor


class Pricing:
    def __init__(self, layout: Layout, saved_bytes: int, plans: _Plans) -> None:
        self.layout, self.saved_bytes = layout, max(saved_bytes, 1)
        self.graph: Graph = layout.graph
        self.wanted = self.graph.worth_keeping
        self.stages, self._plans = plans.stages, plans
        self._timelines: Cache[Timeline] = Cache(_MOST_TIMELINES)
        self._durations: Cache[Duration] = Cache(_MOST_TIMELINES)

    @cached_property
    def costs(self) -> list[Cost]:
        return [price(self.layout, call) for call in self.layout.calls]

    @property
    def ladder(self) -> Ladder:
        if self._plans.ladder is None:
            ladder = build_ladder(self.graph, self.layout.sizes, self.costs)
            is_compiled = self.layout.is_compiled
            self._plans.ladder = few_of(ladder, self.layout, self.costs) if is_compiled else ladder
        return self._plans.ladder

    @cached_property
    def steps(self) -> list[tuple[frozenset[int], frozenset[int], Duration]]:
        """For each rung: what it keeps, what of that the rung below does not, and its replay."""
        pairs = zip(self.ladder, [frozenset[int](), *self.ladder], strict=False)
        return [(keeps, keeps - below, self.replay(self.wanted, keeps)) for keeps, below in pairs]

    @cached_property
    def rungs_of(self) -> dict[int, int]:
        return {value: rung for rung, (_, added, _) in enumerate(self.steps) for value in added}

    @cached_property
    def forward(self) -> Duration:
        return self.replay(frozenset(self.graph.producer), frozenset())

    @cached_property
    def backward_kernels(self) -> float:
        """Gives the seconds of backward's kernels. A frozen weight halves a product's."""
        pairs = [flops_in(self.layout, call) for call in self.layout.calls]
        forward, backward = (sum(each[at] for each in pairs) for at in (0, 1))
        return self.forward.kernels * max(1.0, backward / forward if forward else 1.5)

    @cached_property
    def held_casts(self) -> int:
        """The bytes of autocast's copies of weights, where those are no values of the tape."""
        layout = self.layout
        casts = dict(each for call in layout.calls for each in casts_of_weights(layout, call))
        every = sum(layout.sizes[value] * factor for value, factor in casts.items())
        return max(0, int(every) - sum(layout.sizes[value] for value in replayed_casts(layout)))

    @cached_property
    def of_weights(self) -> set[int]:
        """The weights, and the values that are made of those alone."""
        found = set(self.layout.weights) | replayed_casts(self.layout)
        for node in self.graph.nodes:
            found.update(node.makes if node.reads and found.issuperset(node.reads) else ())
        return found

    @cached_property
    def lifetimes(self) -> Lifetimes:
        return Lifetimes(self.layout)

    def replay(self, wanted: frozenset[int], kept: frozenset[int]) -> Duration:
        if (found := self._durations.get(key := (wanted, kept))) is None:
            program = self.graph.slice(wanted, kept)
            found = self._durations.put(key, duration_of(self.layout, program, self.costs))
        return found

    def forward_timeline(self, kept: frozenset[int]) -> Timeline:
        return self._timelines.get(kept) or self._timelines.put(kept, self.lifetimes.forward(kept))

    def backward_timeline(self, kept: frozenset[int], stages: Stages) -> Timeline:
        found = self._timelines.get(key := (kept, stages))
        return found or self._timelines.put(key, self.lifetimes.backward(kept, stages))


def pricing_of(layout: Layout, saved_bytes: int) -> Pricing:
    """Gives the pricing that layouts share, if weights are alike and batches within 16 times."""
    sizes, dtypes = layout.sizes, tuple([each.dtype for each in layout.geometries])
    widths = tuple([sizes[value] for value in sorted(layout.weights)])
    scale = rates_of(layout.device_type), saved_bytes.bit_length() // 4, widths, dtypes
    if (found := _pricings.get((layout.trace, scale))) is not None:
        return found
    key = layout.graph, scale
    plans = _plans.get(key) or _plans.put(key, _Plans(), len(sizes))
    return _pricings.put((layout.trace, scale), Pricing(layout, saved_bytes, plans), len(sizes))
