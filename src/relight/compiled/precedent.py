"""One recorded run of a compiled graph, which stands for all later ones."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor

from relight.compat import settings
from relight.ir.records import OUTSIDE, RESULT, Call, Geometry
from relight.ir.trace import Trace
from relight.replay.executor import Invocation
from relight.replay.straight import Drawing, tensors_of
from relight.trace.tracker import PINNED, Tracker
from relight.values.kinds import Positional, Splitter
from relight.values.views import geometry_of

# Runs the graph on its arguments, and hands each call's place and arguments to the first one.
Graph = Callable[..., Sequence[Any]]


class Input(NamedTuple):
    place: int  # among the arguments
    value: int
    is_raw: bool  # a kernel takes a pointer to it


class Output(NamedTuple):
    value: int  # -1 for what is no tensor
    view: Any  # None for the value as it is. Or else that constant
    place: int = -1  # among the arguments, if it is one of them


class Deviates(Exception):
    """On these shapes, a call reads a value in another way than it did."""


@dataclass(slots=True)
class Precedent:
    """It holds no tensor."""

    arguments: list[Any]  # numbers, and the geometries of tensors
    settings: settings.Settings
    calls: tuple[Call, ...]
    sizes: list[int]
    geometries: list[Geometry]
    views: list[Geometry]
    invocations: list[Invocation]
    weights: list[Input]
    pins: list[Input]
    outputs: list[Output]
    results: int  # how many of those are the block's own. The others are saved for backward
    wanted: frozenset[int]  # whatever is kept
    trace: Trace | None = None  # of its tape, once a later run has been given that

    def for_shapes(self, described: list[Any]) -> "Precedent | None":
        """A copy that `capture` must complete. None unless only the batch differs."""
        if any(described[each.place] != self.arguments[each.place] for each in self.weights):
            return None
        geometries = self.geometries.copy()
        for place, value, _ in self.pins:
            geometries[value] = described[place]
        lists = {name: getattr(self, name).copy() for name in ("sizes", "views", "invocations")}
        return replace(self, arguments=described, geometries=geometries, **lists)

    def capture(
        self, graph: Graph, arguments: list[Any], wanted: frozenset[int], drawing: Drawing
    ) -> dict[int, Tensor]:
        """Runs the graph, notes its shapes and constants, and gives the values that are wanted."""
        geometries, values = self.geometries, {}

        def call(place: int, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
            (op, reads, makes), known = self.calls[place], self.invocations[place]
            func = known.func
            if isinstance(func, Positional):
                splitter = Splitter()
                func = Positional(func.func, splitter.split(args), splitter.split(kwargs))
                args, kwargs = splitter.tensors, {}
            template = list(args)
            for at, value, view, _, _ in reads:
                template[at] = None
                if view is not None:
                    self.views[view] = geometry_of(args[at])
                elif geometry_of(args[at]) != geometries[value]:
                    raise Deviates
            self.invocations[place] = Invocation(
                known.op, func, template, kwargs, known.settings, (), ()
            )
            result = drawing(place, func, *args, **kwargs) if op.draws else func(*args, **kwargs)
            if isinstance(func, Positional) and not reads:
                func.name_device(result)
            made = tensors_of(result)
            for _, at, value, _ in makes:
                geometries[value] = geometry_of(made[at])
                self.sizes[value] = made[at].untyped_storage().nbytes()
                if value in wanted:
                    values[value] = made[at]
            return result

        pairs = zip(self.outputs, graph(call, *arguments), strict=True)
        self.outputs = [_output(x, value, place, geometries) for (value, _, place), x in pairs]
        return values


def describe(arguments: Sequence[Any]) -> list[Any]:
    return [geometry_of(each) if isinstance(each, Tensor) else each for each in arguments]


def _output(item: Any, value: int, place: int, geometries: Sequence[Geometry]) -> Output:
    if value < 0:
        return Output(value, item)
    return Output(value, None if (own := geometry_of(item)) == geometries[value] else own, place)


def precedent_of(
    tracker: Tracker, arguments: Sequence[Any], outputs: Sequence[Any], results: int
) -> Precedent | None:
    """After a run that is all of the tape so far. None unless its arguments explain all of it."""
    calls, store, invocations = tracker.calls, tracker.store, tracker.tape.invocations
    raw = {read.value for call in calls if call.op.raw for read in call.reads}
    weights, pins, described = list[Input](), list[Input](), describe(arguments)
    for place, tensor in enumerate(arguments):
        if isinstance(tensor, Tensor) and (tracked := tracker.check(tensor)) and tracked.value >= 0:
            if tracked.geometry != described[place]:
                return None
            weight = store.weights.get(tracked.value)
            own = Input(place, tracked.value, tracked.value in raw)
            if weight and weight.parameter is tensor and not (weight.sharded or weight.is_copy):
                weights.append(own)
            elif tracked.state == PINNED and tracked.cause is OUTSIDE:
                pins.append(own)
    made = {make.value for call in calls for make in call.makes if make.origin is RESULT}
    known = [*made, *[each.value for each in (*weights, *pins)]]
    if sorted(known) != list(range(len(tracker.sizes))):
        return None
    found, places = list[Output](), {id(each): place for place, each in enumerate(arguments)}
    for each in outputs:
        tracked = tracker.check(each) if isinstance(each, Tensor) else None
        if isinstance(each, Tensor) and (tracked is None or tracked.value not in known):
            return None
        value = tracked.value if tracked else -1
        found.append(_output(each, value, places.get(id(each), -1), tracker.geometries))
    drawn = [make.value for call in calls if call.op.draws for make in call.makes]
    return Precedent(
        described,
        settings.all_settings(),
        tuple(calls),
        list(tracker.sizes),
        list(tracker.geometries),
        list(tracker.views),
        list(invocations),
        weights,
        pins,
        found,
        results,
        frozenset(made.intersection(each.value for each in found)).union(drawn),
    )
