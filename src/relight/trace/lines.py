"""Writes the code that follows a trace: one function, a line, for each call.

Between two kernels the interpreter runs on cold caches, and a step of a large model has thousands
of calls. So a line is straight code with its numbers written in, and calls a helper of the
`Follower` only for what is rare.
"""

from collections.abc import Sequence
from textwrap import indent
from typing import Any, NamedTuple
from weakref import ref

import torch
from torch import Tensor
from torch.nn import Parameter

from relight.compat import private, settings
from relight.ir.layout import Layout
from relight.ir.op import Kind
from relight.ir.ops import AS_AUTOCAST
from relight.ir.records import RESULT, Read, SavedAs, Saving
from relight.replay.executor import Invocation
from relight.replay.saved import Saved, unpack
from relight.trace.request import Casts
from relight.trace.writer import NO_KEYWORDS, Keywords, Reading, settings_for, takes_pointers
from relight.values import engines
from relight.values.kinds import Positional
from relight.values.store import SavedStorage
from relight.values.weights import CastWeight, Weight

MISS: Any = object()  # from a line that does not match. The call is still to be made.
NUMBERS = (int, float, complex, tuple, torch.Size, range)  # constants that are captured

_NAMES = {
    **{
        x.__name__: x for x in (Parameter, Reading, Saved, SavedStorage, Tensor, Weight, CastWeight)
    },
    "Cast": private.CastNode,
    "DENORMAL": settings.DENORMAL,
    "MISS": MISS,
    "NO_KEYWORDS": NO_KEYWORDS,
    "dispatch_modes": private.dispatch_modes,
    "gatherer": engines.gatherer,
    "get_num_threads": torch.get_num_threads,
    "get_autocast_dtype": torch.get_autocast_dtype,
    "is_autocast_enabled": torch.is_autocast_enabled,
    "is_armed": private.is_copy_on_write,
    "is_grad_enabled": torch.is_grad_enabled,
    "lazy_clone": private.lazy_clone,
    "ref": ref,
    "settings_for": settings_for,
    "stream": private.cuda_stream_id,
    "top_saved_hooks": private.top_saved_hooks,
    "transforms_active": private.transforms_active,
    "unpack": unpack,
}


def may_write(kwargs: Keywords | None) -> bool:
    return kwargs is not None and ("out" in kwargs or bool(kwargs.get("inplace")))


class Line(NamedTuple):
    """What is known before a call, or at the end of a segment."""

    func: Any  # that the block is expected to call, if `first` can take that as it comes
    first: Any  # takes the follower, the function, its arguments and its keywords
    follow: Any  # the same for the call as the writer would get it
    op: Any
    place: int
    values: int  # how many have been numbered
    views: int
    saves: int  # of the segment's own


class Segment(NamedTuple):
    """Calls in a row, between which nothing else needs the tracker."""

    places: range
    lines: list[Line]
    saves: list[tuple[int, int]]  # of the values that it makes: the calls so far, and which


def write_segment(
    layout: Layout, invocations: Sequence[Any], places: range, casts: Casts, is_sharded: bool
) -> Segment:
    return _SegmentWriter(layout, places, casts, is_sharded).write(invocations)


class _SegmentWriter:
    def __init__(self, layout: Layout, places: range, casts: Casts, is_sharded: bool) -> None:
        self.layout, self.places, self.casts, self.is_sharded = layout, places, casts, is_sharded
        self.scope: dict[str, Any] = dict(_NAMES)
        self.segment = Segment(places, [], [])
        self.own = {make.value for at in places for make in layout.calls[at].makes}
        self.versioned: set[int] = set()  # of those, the ones that may not be at version 0
        self.with_cells: set[int] = set()
        self.values = self.views = 0
        for call in layout.calls[: places.start]:
            self.pass_by(call)

    def pass_by(self, call: Any) -> None:
        self.values = max(self.values, call.makes[-1].value + 1)
        self.views += sum(each.view is not None and each.twin is None for each in call.reads)

    def name(self, fact: Any) -> str:
        """Names `fact` for the generated source, which must hold no text of the user's."""
        if fact is None or type(fact) in (bool, int):
            return repr(fact)
        self.scope[name := f"k{len(self.scope)}"] = fact
        return name

    def write(self, invocations: Sequence[Any]) -> Segment:
        sources, lines, saves = list[str](), self.segment.lines, self.segment.saves
        for place in self.places:
            call, invocation = self.layout.calls[place], invocations[place]
            counts = place, self.values, self.views, len(saves)
            func = None if type(invocation.func) is Positional else invocation.func
            if func and (spread := invocation.op.spread):
                func = getattr(func, "unspread", func)
                arguments = f"{self.name(spread)}(func, args, kwargs or NO_KEYWORDS)"
                sources.append(
                    _function(f"first{place}", [f"return line{place}(run, *{arguments})"])
                )
            sources.append(_function(f"line{place}", _LineWriter(self, place, invocation).write()))
            if invocation.op is AS_AUTOCAST and (product := self._product_of(place, invocations)):
                func, at = product
                code = _LineWriter(self, place, invocation).write_with_product(at)
                sources.append(_function(f"first{place}", code))
            lines.append(Line(func, None, None, invocation.op, *counts))
            self.pass_by(call)
        lines.append(
            Line(None, None, None, None, self.places.stop, self.values, self.views, len(saves))
        )
        exec(compile("\n".join(sources), "<relight lines>", "exec"), self.scope)
        for index, place in enumerate(self.places):
            follow = self.scope[f"line{place}"]
            first = self.scope.get(f"first{place}", follow)
            lines[index] = lines[index]._replace(first=first, follow=follow)
            private.hide_from_dynamo(first, follow)
        self.scope.update({f"before{line.place}": line for line in lines})
        return self.segment

    def _product_of(self, place: int, invocations: Sequence[Any]) -> tuple[Any, int] | None:
        """Finds the function that reads the cast made at `place`, and which argument that is."""
        value = self.layout.calls[place].makes[0].value
        for later in range(place + 1, self.places.stop):
            if invocations[later].op is not AS_AUTOCAST:
                func, reads = invocations[later].func, self.layout.calls[later].reads
                places = [read.place for read in reads if read.value == value]
                return (func, places[0]) if places and type(func) is not Positional else None
        return None


def _function(name: str, body: list[str]) -> str:
    return f"def {name}(run, func, args, kwargs):\n" + indent("\n".join(body), "    ")


class _LineWriter:
    def __init__(self, segment: _SegmentWriter, place: int, invocation: Invocation) -> None:
        self._segment, self._layout, self._name = segment, segment.layout, segment.name
        self._place, self._call, self._invocation = place, segment.layout.calls[place], invocation
        op = self._op = invocation.op
        self._is_flat = type(invocation.func) is not Positional
        self._dtypes = [self._layout.geometry_of(read).dtype for read in self._call.reads]
        self._is_floating = all(each.is_floating_point for each in self._dtypes)
        # Such a call can be thrown away and made again.
        first, *others = self._call.makes
        self._is_simple = (
            self._is_flat
            and op.regular
            and not (self._may_draw() or op in takes_pointers)
            and (first.origin, first.place) == (RESULT, 0)
            and all(make.origin is not RESULT for make in others)
        )
        # The geometries of its inputs decide those of all that it makes.
        self._is_foreseen = self._is_floating and op.kind in (Kind.POINTWISE, Kind.PRODUCT)
        self._numbered = segment.values
        self._cast: Read | None = None  # of a weight whose cast stands in for it
        self._code: list[str] = []

    def _may_draw(self) -> bool:
        """Whether the call may draw random numbers. A scalar tensor may hold a dropout rate."""
        has_scalars = any(not self._layout.geometry_of(read).size for read in self._call.reads)
        return self._op.draws and (bool(self._invocation.draws) or has_scalars)

    def write(self) -> list[str]:
        self._take_flat_arguments() if self._is_flat else self._take_nested_arguments()
        self._check_settings()
        if self._is_simple and self._invocation.saves:  # another hook must not run twice
            self._miss_if("(c := top_saved_hooks()) is None or c[1] is not unpack")
        self._add("tensors = run.tensors")
        for read, dtype in zip(self._call.reads, self._dtypes, strict=True):
            self._check_read(read, dtype)
        self._make_simple_call() if self._is_simple else self._make_other_call()
        return self._code

    def write_with_product(self, place: int) -> list[str]:
        """Makes the cast, and goes on to the next line. If that misses, nothing reads the cast."""
        (read,), made = self._call.reads, self._call.makes[0].value
        dtype = self._name(self._layout.geometries[made].dtype)
        self._add(f"try: a0 = args[{place}]", "except IndexError: return MISS")
        self._add("tensors = run.tensors")
        self._check_read(read, self._dtypes[0])
        self._add('device = "cpu" if a0.is_cpu else "cuda"')
        self._miss_if(
            f"not is_autocast_enabled(device) or get_autocast_dtype(device) is not {dtype}",
            "dispatch_modes() or transforms_active()",
            "a0.ndim < 2 or [*map(id, args)].count(id(a0)) > 1",  # as in `casts.of_activations`
            *["a0.is_leaf"] * (read.requires_grad and read.value not in self._segment.own),
        )
        cast = self._name(self._invocation.func)
        self._add(f"product, given, func, args = func, list(args), {cast}, (a0,)")
        self._make_simple_call()
        self._code[-1] = f"given[{place}] = result"
        self._add("del result", "return run.line.first(run, product, given, kwargs)")
        return self._code

    def _add(self, *code: str) -> None:
        self._code += code

    def _miss_if(self, *conditions: str) -> None:
        if conditions:
            self._add(f"if {' or '.join(conditions)}: return MISS")

    def _unpack(self, count: int, source: str) -> None:
        self._add(f"try: [{', '.join(f'a{place}' for place in range(count))}] = {source}")
        self._add("except ValueError: return MISS")

    def _take_flat_arguments(self) -> None:
        old, places, at = self._invocation, {each.place for each in self._call.reads}, self._place
        count = len(old.kwargs)
        self._miss_if(
            f"func is not {self._name(old.func)}",
            f"not kwargs or len(kwargs) != {count}" if count else "kwargs",
        )
        self._unpack(len(old.args), "args")
        given = [(f"a{n}", f"old.args[{n}]", x) for n, x in enumerate(old.args) if n not in places]
        for key, each in old.kwargs.items():
            name = self._name(key)
            given.append((f"kwargs.get({name}, MISS)", f"old.kwargs[{name}]", each))
        self._miss_if(*[self._is_other(new, x) for new, _, x in given if type(x) not in NUMBERS])
        if self._is_simple and self._op.draws:  # it has drawn nothing with these
            self._miss_if(*[self._is_other(new, x) for new, _, x in given if type(x) in NUMBERS])
        if numbers := [self._has_changed(*each) for each in given if type(each[2]) in NUMBERS]:
            self._add(f"old = run.invocations[{at}]")
            self._miss_if(f"({' or '.join(numbers)}) and not run.takes_numbers({at}, args, kwargs)")

    def _is_other(self, given: str, option: Any) -> str:
        if type(option) not in (str, bytes, torch.device, int, float):
            return f"{given} is not {self._name(option)}"
        return f"type(c := {given}) is not {self._name(type(option))} or c != {self._name(option)}"

    def _has_changed(self, given: str, before: str, number: Any) -> str:
        if type(number) not in (int, float):
            return f"{given} is not {before}"
        is_zero = " or not c" * (type(number) is float)  # 0.0 equals -0.0
        kind = type(number).__name__
        return (
            f"(c := {given}) is not {before} and (type(c) is not {kind} or c != {before}{is_zero})"
        )

    def _take_nested_arguments(self) -> None:
        self._add("positional, given = run.split(func, args, kwargs)")
        self._miss_if("positional is None")
        self._unpack(len(self._call.reads), "given")
        if self._op.priced_by:
            priced = f"{self._name(self._op)}.as_called(positional.args, positional.kwargs)"
            self._miss_if(f"{priced} is not {self._name(self._call.op)}")

    def _check_settings(self) -> None:
        op, state, layout = self._op, self._invocation.settings, self._layout
        core = settings.Core(*state[: settings.CORE_COUNT])
        if is_usual := self._is_simple and self._is_foreseen and core.grad:
            # With these inputs, the result's dtype tells all that autocast can change.
            self._miss_if(
                "not is_grad_enabled() or dispatch_modes() or transforms_active()",
                f"get_num_threads() != {core.threads}",
                "DENORMAL" if core.flushes_denormals else "not DENORMAL",
                *["stream() != run.writer.stream"]
                * (layout.device_type == "cuda" and torch.cuda.is_initialized()),
                *[
                    f"{self._name(f)}() != {self._name(x)}"
                    for f, x in settings.product_checks(state)
                ],
            )
        else:
            self._miss_if(f"settings_for({self._name(op)}) != {self._name(state)}")
        constants = [*self._invocation.args, *self._invocation.kwargs.values()]
        if not is_usual or (op.lags and any(each is True for each in constants)):
            inputs = "args" if self._is_flat else "given"
            self._miss_if(f"not run.is_repeatable({self._name(op)}, {inputs}, args, kwargs)")
        pairs = zip(self._call.reads, self._dtypes, strict=True)
        matrices = [(r, x) for r, x in pairs if len(layout.geometry_of(r).size) > 1]
        trained = [x for r, x in matrices if r.requires_grad and r.value in layout.weights]
        if op.autocasts and (core.cpu_autocast or core.gpu_autocast) and torch.float32 in trained:
            # Under its own casts, a block leaves to autocast only the weights that it shares.
            casts = None if self._segment.casts is Casts.OWN else self._segment.casts
            self._miss_if(f"run.casts is not {self._name(casts)}")

    def _check_read(self, read: Read, dtype: torch.dtype) -> None:
        a, value, (*_, view, requires_grad, twin) = f"a{read.place}", read.value, read
        if twin is not None:
            self._miss_if(f"{a} is not a{twin}")
            self._add(*[f"t{read.place} = t{twin}"] * (not self._is_simple))
            return
        earlier = [x.place for x in self._call.reads if x.value == value and x.place < read.place]
        self._miss_if(*[f"{a} is a{place}" for place in earlier])
        facts = f"{a}, {value}, {view}, {self._name(dtype)}, {requires_grad}"
        if value in self._segment.own:
            self._add(*[f"t{read.place} = None"] * (not self._is_simple))
            # `set_` reaches no mode, but it moves the version.
            moved = f"{a}._version" + f" != run.versions[{value}]" * (
                value in self._segment.versioned
            )
            is_other = f"tensors[{value}]() is not {a} or {moved} or not is_armed({a})"
            self._miss_if(f"({is_other}) and " * (view is None) + f"not run.holds({facts})")
        elif self._is_lone_weight(read) and self._is_cast_and_held(read):
            self._miss_if(f"type({a}) is not Parameter or not {a}.requires_grad")
            self._miss_if(f"{a}.dtype is not {self._name(dtype)}")
            self._add(f"shape = {a}.shape, {a}.stride()")
            self._add(f"if shape != run.geometries[{value}][:2]: run.takes_weight({a}, {value})")
            self._cast = read
        elif self._is_lone_weight(read):
            self._take_weight(read, dtype)
        else:
            self._miss_if(f"(t{read.place} := run.looks_up({facts}, {self._numbered})) is None")
        self._numbered = max(self._numbered, value + 1)

    def _is_lone_weight(self, read: Read) -> bool:
        """Whether `read` is of a weight that no other call reads, so the tracker can skip it."""
        return (
            self._is_simple
            and read.view is None
            and read.value == self._numbered
            and read.value in self._layout.trace.lone_weights
            and self._layout.geometry_of(read).dtype.is_floating_point
            and not self._segment.is_sharded
            # The tracker would number it again, were it to meet it among what has been saved.
            and all(how is not SavedAs.OTHER for how, _ in self._invocation.saves)
        )

    def _is_cast_and_held(self, read: Read) -> bool:
        """Whether the product saves its other factor and one more tensor: this one's cast."""
        hows = {self._saved_value(*each) is not None or each for each in self._invocation.saves}
        layout, dtype = self._layout, self._layout.geometries[self._call.makes[0].value].dtype
        cast_matrices = [  # if there were two, the saved one might be the other
            each
            for each in self._call.reads
            if len((found := layout.geometry_of(each)).size) > 1 and found.dtype is not dtype
        ]
        is_product = self._op.kind is Kind.PRODUCT and len(self._invocation.saves) == 2
        is_matrix = len(layout.geometry_of(read).size) == 2
        is_the_one = cast_matrices == [read] and is_matrix and read.requires_grad
        return is_product and is_the_one and hows == {True, _HELD_CAST}

    def _take_cast(self, read: Read) -> None:
        """Writes the code that holds a weight's cast for replay, so the weight needs no guard."""
        a, s = f"a{read.place}", f"s{self._invocation.saves.index(_HELD_CAST)}"
        self._add(
            f"cast = {s} if (cast := {s}._base) is None else cast",
            "if shape != (cast.shape, cast.stride()) or type(cast.grad_fn) is not Cast:",
            "    return run.gives_up(args)",
            f"run.weights[{read.value}] = CastWeight({a}, cast)",
        )

    def _take_weight(self, read: Read, dtype: torch.dtype) -> None:
        a, value = f"a{read.place}", read.value
        self._miss_if(
            f"type({a}) is not Parameter", f"{a}.requires_grad is not {read.requires_grad}"
        )
        self._add(
            "try:",
            f"    key = ref({a}.untyped_storage())",
            f"    span = {a}.shape, {a}.stride(), {a}.storage_offset(), {a}.dtype",
            "except RuntimeError: return MISS",
            f"if span == run.geometries[{value}]: span = run.geometries[{value}]",
            f"elif not run.takes_weight({a}, {value}): return MISS",
            "if run.trusts_weights: span = None",
        )
        self._miss_if("key in run.tracked")
        self._add(f"run.weights[{value}] = Weight({a}, {a}, key, span, run.sums, run.shares)")

    def _make_other_call(self) -> None:
        self._segment.versioned.update(make.value for make in self._call.makes)
        sources = ", ".join(f"t{read.place}" for read in self._call.reads)
        given, positional = ("args", None) if self._is_flat else ("given", "positional")
        reading = f"Reading({given}, {self._name(self._call.reads)}, [{sources}], ())"
        known = self._name(self._invocation)
        self._add(f"return run.makes_call({known}, {reading}, {positional}, func, args, kwargs)")
        for how, which in self._invocation.saves:
            self._note_save(self._saved_value(how, which))

    def _saved_value(self, how: SavedAs, which: int) -> int | None:
        """Gives the value that a saved tensor holds, if this segment has made it."""
        if how is SavedAs.ARGUMENT:
            which = next(read.value for read in self._call.reads if read.place == which)
        elif how is SavedAs.RESULT:
            which = self._call.makes[0].value
        return which if how in _OF_VALUES and which in self._segment.own else None

    def _note_save(self, value: int | None) -> None:
        if value is not None:
            self._segment.segment.saves.append((self._place + 1, value))
            self._segment.with_cells.add(value)

    def _make_simple_call(self) -> None:
        saves, op, made = self._invocation.saves, self._op, self._call.makes[0].value
        count = len(saves)
        self._add(*[f"h{n} = Saved()" for n in range(count)], "writer = run.writer")
        if count:
            self._add(f"writer.handles = [{', '.join(f'h{n}' for n in reversed(range(count)))}]")
            self._add("packed = writer.packed = []")
        arguments = ", ".join(f"a{place}" for place in range(len(self._invocation.args)))
        self._add(
            "pending = writer.pending = []",
            f"try: result = func({arguments}{', **kwargs' * bool(self._invocation.kwargs)})",
            "except BaseException as error: return run.has_failed(error)",
            "writer.pending = None",
        )
        if count:
            self._add(f"try: [{', '.join(f's{n}' for n in range(count))}] = packed")
            self._add("except ValueError: return run.gives_up(args)", "writer.packed = None")
        # Which kernel runs depends on the shapes, and some take a pointer to what they read.
        weights = self._layout.weights
        doubtful = [
            each
            for each in self._call.reads
            if each is not self._cast and (op.kind is not Kind.POINTWISE or each.value in weights)
        ]
        dtype = self._name(self._layout.geometries[made].dtype)
        is_new = "run.is_new and " * self._is_foreseen
        aliased = ", a0" * bool(op.converts or op.is_view)
        faults = [
            f"pending or type(result) is not Tensor or result.dtype is not {dtype}",
            *[f"not is_armed(a{read.place})" for read in doubtful],
            f"{is_new}not run.captures(result, {made}{aliased})",
        ]
        self._add(f"if {' or '.join(faults)}: return run.gives_up(args)")
        self._add("try: lazy_clone(result)", "except RuntimeError: return run.gives_up(args)")
        self._add(f"tensors[{made}] = ref(result)")
        if op.kind is not Kind.POINTWISE:
            self._segment.versioned.add(made)
            self._add(f"run.versions[{made}] = result._version")
        if made in self._layout.trace.aliased:
            self._add(f"run.storages[{made}] = ref(result.untyped_storage())")
        besides = {make.value for make in self._call.makes[1:]}
        self._segment.versioned |= besides
        faults = [
            fault for n, each in enumerate(saves) if (fault := self._check_save(n, *each, besides))
        ]
        self._add(*[f"if {' or '.join(faults)}: return run.gives_up(args)"] * bool(faults))
        if self._cast is not None:
            self._take_cast(self._cast)
        for make in self._call.makes:
            tensor = "result" if make.value == made else f"tensors[{make.value}]()"
            self._add(f"if {make.value} in run.keeps: run.keep({make.value}, {tensor})")
        for number, each in enumerate(saves):
            self._save(number, *each)
        self._add(f"run.line = before{self._place + 1}")
        if any("saves_slowly" in each for each in self._code):
            self._add("run.stay_in_step()")
        self._add("return result")

    def _check_save(self, number: int, how: SavedAs, which: int, besides: set[int]) -> str:
        """Writes the condition under which autograd has saved something other than expected."""
        s = f"s{number}"
        if how is SavedAs.WEIGHT:
            return f"{s}._base is not a{which}"
        if how is SavedAs.HELD:
            return f"{s} is not a{which}" if which >= 0 else ""
        if self._saved_value(how, which) is None:
            return ""
        if how is not SavedAs.VIEW:
            return f"{s} is not {'result' if how is SavedAs.RESULT else f'a{which}'}"
        if which in besides:
            besides.remove(which)
            return f"not run.takes({s}, {which})"
        return f"{s}.untyped_storage() is not run.storages[{which}]()"

    def _save(self, number: int, how: SavedAs, which: int) -> None:
        h, s, value = f"h{number}", f"s{number}", self._saved_value(how, which)
        self._add(f"{h}.tape = run.tape")
        if value is None:
            self._add(f"{h}.counter = {s}", f"{h}.version = {s}._version")
            if how is SavedAs.WEIGHT:
                if self._segment.is_sharded:
                    self._add(f"if gatherer(a{which}): run.saves_slowly({h}, {s}, result)")
                self._add("else: " * self._segment.is_sharded + f"{h}.parameter = a{which}")
            elif how is SavedAs.HELD and which < 0:
                self._add(f"run.held_casts.append({s})")
            elif how is not SavedAs.HELD or self._segment.is_sharded:
                self._add(f"run.saves_slowly({h}, {s}, result)")
            return
        if value in self._segment.with_cells:
            self._add(f"{h}.storage = run.cells[{value}]")
        else:
            self._add(f"cell = {h}.storage = run.cells[{value}] = SavedStorage()")
            self._add(f"cell.value = {value}")
        self._note_save(value)
        self._add(f"{h}.version = {s}._version")
        if how is SavedAs.VIEW:
            key = self._place, number
            self._add("if run.is_new: " * self._is_foreseen + f"run.captures_saved({s}, {key})")
            self._add(f"{h}.geometry = run.saved_views[{key}]")
            return
        view = next((x.view for x in self._call.reads if x.place == which), None)
        self._add(
            f"{h}.geometry = run." + (f"geometries[{value}]" if view is None else f"views[{view}]")
        )
        self._add(*[f"run.saved_inputs.append((ref({s}), {h}))"] * (how is SavedAs.ARGUMENT))


_HELD_CAST = Saving(SavedAs.HELD)
_OF_VALUES = SavedAs.ARGUMENT, SavedAs.RESULT, SavedAs.VIEW
