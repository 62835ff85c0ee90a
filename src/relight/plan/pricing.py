"""What planning works out once for a trace, from one layout, for all batches of that order."""

from functools import cached_property

from relight.cache import Cache
from relight.compat.devices import rates_of
from relight.ir.graph import Stages
from relight.ir.layout import Layout
from relight.plan.costs import Cost, Duration, duration_of, flops_in, price
from relight.plan.ladder import Ladder, build_ladder, few_of
from relight.plan.peaks import Lifetimes
from relight.plan.scratch import casts_of_weights, replayed_casts
from relight.plan.timeline import Timeline

# The host's time for one call of a block, in that of a bare call of torch's.
_FORWARD, _BACKWARD, _TAPING, _REPLAY_ON_A_CARD = 3.0, 2.5, 4.0, 2.0
_COMPILED_CALL = 0.4  # of the host's time for an eager one
_PER_TAPE = 120  # on a card, for a tape itself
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
        self.graph, self.rates = layout.graph, rates_of(layout.device_type)
        self._calls = len(self.graph.nodes) * (_COMPILED_CALL if layout.is_compiled else 1)
        self.wanted = self.graph.worth_keeping
        self.stages, self._plans = plans.stages, plans
        self._timelines: Cache[Timeline] = Cache(_MOST_TIMELINES)
        self._durations: Cache[Duration] = Cache(_MOST_TIMELINES)

    @cached_property
    def costs(self) -> list[Cost]:
        return [price(self.layout, call) for call in self.layout.calls]

    @cached_property
    def steps(self) -> list[tuple[frozenset[int], frozenset[int], Duration]]:
        """For each rung: what it keeps, what of that the rung below does not, and its backward."""
        if (ladder := self._plans.ladder) is None:
            ladder = build_ladder(self.graph, self.layout.sizes, self.costs)
            ladder = few_of(ladder, self.layout, self.costs) if self.layout.is_compiled else ladder
            self._plans.ladder = ladder
        pairs = zip(ladder, [frozenset[int](), *ladder], strict=False)
        return [(keeps, keeps - below, self._taped_backward(keeps)) for keeps, below in pairs]

    @cached_property
    def rungs_of(self) -> dict[int, int]:
        return {value: rung for rung, (_, added, _) in enumerate(self.steps) for value in added}

    @cached_property
    def whole_replay(self) -> Duration:
        return self.replay(frozenset(self.graph.producer), frozenset())

    def forward(self, is_taped: bool) -> Duration:
        (replaying, kernels), per_call = self.whole_replay, self.rates.per_call
        host = (_FORWARD + _TAPING * is_taped) * self._calls * per_call
        if is_taped and self.rates.runs_ahead:
            host += _PER_TAPE * per_call + 2 * (replaying - self._calls * per_call)
        return Duration(host, kernels)

    @cached_property
    def plain_backward(self) -> Duration:
        """Gives backward's time with no tape: forward's, scaled by the ratio of their FLOPs."""
        pairs = [flops_in(self.layout, call) for call in self.layout.calls]
        forward, backward = (sum(each[at] for each in pairs) for at in (0, 1))
        kernels = self.whole_replay.kernels * max(1.0, backward / forward if forward else 1.5)
        return Duration(_BACKWARD * self._calls * self.rates.per_call, kernels)

    def _taped_backward(self, kept: frozenset[int]) -> Duration:
        (host, kernels), plain = self.replay(self.wanted, kept), self.plain_backward
        if self.rates.runs_ahead:
            host = _REPLAY_ON_A_CARD * host + (_PER_TAPE + self._calls) * self.rates.per_call
        return Duration(plain.host + host, plain.kernels + kernels)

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
