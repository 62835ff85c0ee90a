"""The fast way to record: each call is checked against one line of the trace that is expected.

A line is generated from what the writer wrote. It checks what decides the wiring: the op, which
value each tensor holds, that nobody has written it, and the settings. It captures what does not:
shapes, views and numbers. Every line stands alone. A call that does not match goes to the writer,
and the next one may match again.

Between two kernels the interpreter runs on cold caches, where each call of a helper or of torch
costs a microsecond. So a line is straight code, and all lines of one form share that code.
"""

from collections.abc import Callable, Iterable
from functools import lru_cache
from textwrap import indent
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from relight.compat import private, settings
from relight.ir.arguments import is_constant
from relight.ir.layout import Layout
from relight.ir.op import Kind, Op
from relight.ir.records import RESULT, WRITTEN, Call, Read
from relight.ir.trace import Trace
from relight.replay.executor import Invocation
from relight.replay.tape import Tape
from relight.trace.request import Casts
from relight.trace.writer import (
    MOST_TWINS,
    NO_KEYWORDS,
    Arguments,
    Keywords,
    Outcome,
    Reading,
    Writer,
    settings_for,
    takes_pointers,
)
from relight.values.kinds import Positional, Splitter, Unrepeatable

MISS: Any = object()  # from a line that does not match. It has not made the call.

_NUMBERS = (int, float, complex, tuple, torch.Size, range)


class Line(NamedTuple):
    op: Op
    # Takes the writer, the function, its arguments and keywords, and whether it is a Function.
    follow: Callable[[Writer, Any, Arguments, Keywords, bool], Any]


Lines = dict[int, Line]  # by the place of the call

lines_of: WeakKeyDictionary[Trace, Lines] = WeakKeyDictionary()


def learn(tape: Tape, casts: Casts, unexpected: Iterable[int]) -> None:
    """Writes the lines of a new trace, and renews those that have stopped matching."""
    layout = tape.layout
    if (lines := lines_of.get(layout.trace)) is None:
        lines, unexpected = lines_of.setdefault(layout.trace, {}), range(len(layout.calls))
    elif tape.audit:
        return  # it has tried no line
    for place in unexpected:
        call, invocation = layout.calls[place], tape.invocations[place]
        if _can_follow(layout, call, invocation):
            lines[place] = _LineWriter(layout, call, invocation, casts).line()


def _can_follow(layout: Layout, call: Call, invocation: Invocation) -> bool:
    op, values = call.op, [each.value for each in call.reads] + [each.value for each in call.makes]
    return not (
        op.writes
        or op.discrete
        or op.tiles
        or _may_write(invocation.kwargs)
        or any(make.origin is WRITTEN for make in call.makes)
        or len(call.reads) > MOST_TWINS
        # Their views carry bits that no geometry has.
        or any(layout.geometries[value].dtype.is_complex for value in values)
    )


def _may_write(kwargs: Keywords) -> bool:
    return bool(kwargs) and ("out" in kwargs or bool(kwargs.get("inplace")))


def _with_constants(old: Invocation, func: Any, args: Arguments, kwargs: Keywords) -> Any:
    """`old` with other numbers, such as a length. None if anything else differs."""
    if kwargs.keys() != old.kwargs.keys():
        return None
    template = [None if isinstance(each, Tensor) else each for each in args]
    pairs = [*zip(template, old.args, strict=True), *[(kwargs[k], old.kwargs[k]) for k in kwargs]]
    for new, known in pairs:
        if not (is_constant(new) and type(new) is type(known)):
            return None
        if type(new) not in _NUMBERS and new != known:
            return None
    return old._replace(func=func, args=template, kwargs=kwargs)


def _is_repeatable(writer: Writer, op: Op, inputs: Any, args: Arguments, kwargs: Keywords) -> bool:
    try:
        writer.check_surroundings(op, inputs, args, kwargs)
    except Unrepeatable:
        return False
    return True


def _split(func: Any, args: Arguments, kwargs: Keywords, opaque: bool) -> tuple[Any, list[Tensor]]:
    splitter = Splitter(any_object=opaque)
    try:
        positional = Positional(func, splitter.split(args), splitter.split(kwargs))
    except Unrepeatable:
        return None, []
    return None if splitter.has_parts or _may_write(kwargs) else positional, splitter.tensors


_NAMES = {
    **{each.__name__: each for each in (Invocation, Outcome, Reading, Tensor, settings_for)},
    **{each.__name__: each for each in (_is_repeatable, _split, _with_constants)},
    "MISS": MISS,
    "NO_KEYWORDS": NO_KEYWORDS,
    "dispatch_modes": private.dispatch_modes,
    "get_num_threads": torch.get_num_threads,
    "is_armed": private.is_copy_on_write,
    "is_grad_enabled": torch.is_grad_enabled,
    "transforms_active": private.transforms_active,
}


@lru_cache(maxsize=1024)
def _compiled(body: str, facts: int) -> Callable[..., Any]:
    """The source holds places and nothing else. What it compares with is passed in."""
    names = ", ".join(f"k{number}" for number in range(facts))
    source = (
        f"def make({names}):\n"
        f"    def follow(writer, func, args, kwargs, opaque):\n{indent(body, ' ' * 8)}\n"
        "    return follow"
    )
    scope = dict(_NAMES)
    exec(compile(source, "<relight line>", "exec"), scope)
    make: Callable[..., Any] = scope["make"]
    return make


class _LineWriter:
    def __init__(self, layout: Layout, call: Call, invocation: Invocation, casts: Casts) -> None:
        self._layout, self._call, self._invocation = layout, call, invocation
        self._op, self._casts = invocation.op, casts
        self._is_flat = type(invocation.func) is not Positional
        self._is_regular = self._is_flat and self._op.regular
        self._code: list[str] = []
        self._facts: list[Any] = []

    def line(self) -> Line:
        self._add("tracker = writer.tracker")
        self._take_flat_arguments() if self._is_flat else self._take_nested_arguments()
        self._check_settings()
        for read in self._call.reads:
            self._check_read(read)
        self._check_numbering()
        self._run()
        self._find_values()
        self._append()
        follow = _compiled("\n".join(self._code), len(self._facts))(*self._facts)
        private.hide_from_dynamo(follow)
        return Line(self._op, follow)

    def _add(self, *code: str) -> None:
        self._code += code

    def _name(self, fact: Any) -> str:
        self._facts.append(fact)
        return f"k{len(self._facts) - 1}"

    def _miss_if(self, *conditions: str) -> None:
        self._add(f"if {' or '.join(conditions)}: return MISS")

    def _unpack(self, count: int, source: str) -> None:
        self._add(f"[{', '.join(f'a{place}' for place in range(count))}] = {source}")

    def _take_flat_arguments(self) -> None:
        old, places = self._invocation._replace(draws=()), {each.place for each in self._call.reads}
        self._miss_if(f"len(args) != {len(old.args)}", f"len(kwargs) != {len(old.kwargs)}")
        self._unpack(len(old.args), "args")
        constants = [(f"a{at}", each) for at, each in enumerate(old.args) if at not in places]
        constants += [(f"kwargs.get({self._name(k)}, MISS)", x) for k, x in old.kwargs.items()]
        changes = [f"func is not {self._name(old.func)}", *[self._differs(*x) for x in constants]]
        self._add(f"invocation = {self._name(old)}", f"if {' or '.join(changes)}:")
        self._add("    invocation = _with_constants(invocation, func, args, kwargs)")
        self._add("    if invocation is None: return MISS")

    def _differs(self, given: str, constant: Any) -> str:
        name, kind = self._name(constant), type(constant)
        if kind in (int, str, torch.device) or (kind is float and constant):  # 0.0 equals -0.0
            return f"type(c := {given}) is not {self._name(kind)} or c != {name}"
        return f"{given} is not {name}"

    def _take_nested_arguments(self) -> None:
        self._add("positional, tensors = _split(func, args, kwargs, opaque)")
        self._miss_if("positional is None", f"len(tensors) != {len(self._call.reads)}")
        self._unpack(len(self._call.reads), "tensors")
        if self._op.priced_by:
            priced = f"{self._name(self._op)}.as_called(positional.args, positional.kwargs)"
            self._miss_if(f"{priced} is not {self._name(self._call.op)}")

    def _check_settings(self) -> None:
        op, state, layout = self._op, self._invocation.settings, self._layout
        core = settings.Core(*state[: len(settings.Core._fields)])
        dtypes = [layout.geometry_of(read).dtype for read in self._call.reads]
        is_simple = op.kind in (Kind.POINTWISE, Kind.PRODUCT) and core.grad
        if self._is_regular and is_simple and all(each.is_floating_point for each in dtypes):
            # With these inputs, the result's dtype tells all that autocast can change.
            self._miss_if(
                "not is_grad_enabled() or dispatch_modes() or transforms_active()",
                f"get_num_threads() != {self._name(core.threads)}",
                "(writer.stream is not None and not writer.on_own_stream())",
            )
            for read, wanted in settings.product_checks(state) if op.kind is Kind.PRODUCT else ():
                self._miss_if(f"{self._name(read)}() != {self._name(wanted)}")
        else:
            is_simple = False
            wanted = self._name(state[: len(settings_for(op))])
            self._miss_if(f"settings_for({self._name(op)}) != {wanted}")
        if not is_simple or (op.lags and any(each is True for each in self._constants())):
            inputs = "args" if self._is_flat else "() if opaque else tensors"
            self._miss_if(f"not _is_repeatable(writer, {self._name(op)}, {inputs}, args, kwargs)")
        pairs = zip(self._call.reads, dtypes, strict=True)
        trained = [x for r, x in pairs if r.requires_grad and r.value in layout.weights]
        if op.autocasts and (core.cpu_autocast or core.gpu_autocast) and torch.float32 in trained:
            # Under its own casts, a block leaves to autocast only the weights that it shares.
            casts = None if self._casts is Casts.OWN else self._casts
            self._miss_if(f"tracker.request.casts is not {self._name(casts)}")

    def _constants(self) -> list[Any]:
        return [*self._invocation.args, *self._invocation.kwargs.values()]

    def _check_read(self, read: Read) -> None:
        a, t, g = (f"{letter}{read.place}" for letter in "atg")
        if read.twin is not None:
            self._miss_if(f"{a} is not a{read.twin}")
            self._add(f"{t} = t{read.twin}")
            return
        layout = self._layout
        look_up, dtype = f"{t}, {g} = tracker.look_up({a})", layout.geometry_of(read).dtype
        if read.view is not None:
            self._add(look_up)
        elif read.value in layout.graph.producer:
            self._add(
                f"{t} = tracker.results.get(id({a}))",
                # `set_` reaches no mode, but it moves the version.
                f"if {t} and {t}.result() is {a} and {t}.version == {a}._version "
                f"and is_armed({a}):",
                f"    {g} = {t}.geometry",
                f"else:\n    {look_up}\n    if {g} != {t}.geometry: return MISS",
            )
        else:
            self._add(look_up)
            self._miss_if(f"{g} != {t}.geometry")
        earlier = [
            x.place for x in self._call.reads if x.value == read.value and x.place < read.place
        ]
        self._miss_if(
            f"{t}.value != {self._name(read.value)}",
            f"{g}[3] is not {self._name(dtype)}",
            f"{a}.requires_grad is not {self._name(read.requires_grad)}",
            *[f"{a} is a{place}" for place in earlier],
        )
        if read.view is not None:
            self._add(f"{g} = tracker.for_replay({t}, {g})")

    def _viewed(self) -> list[Read]:
        return [each for each in self._call.reads if each.view is not None and each.twin is None]

    def _views(self) -> str:
        return f"[{', '.join(f'g{read.place}' for read in self._viewed())}]"

    def _reading(self) -> str:
        sources = ", ".join(f"t{read.place}" for read in self._call.reads)
        tensors = "args" if self._is_flat else "tensors"
        return f"Reading({tensors}, {self._name(self._call.reads)}, [{sources}], {self._views()})"

    def _check_numbering(self) -> None:
        self._miss_if(
            f"len(tracker.sizes) != {self._name(self._call.makes[0].value)}",
            *[f"len(tracker.views) != {self._name(read.view)}" for read in self._viewed()[:1]],
        )

    def _run(self) -> None:
        op = self._name(self._op)
        if self._op.draws or self._op.raw:
            run = f"writer.run_on({self._reading()}, (), {op}, func, args, kwargs)"
            self._add(f"result, draws, pending = {run}")
        else:
            self._add(
                "draws, pending = (), []",
                "writer.pending = pending",
                "try:",
                "    result = func(*args, **kwargs) if kwargs else func(*args)",
                "except BaseException as error:",
                "    writer.pending = None",
                "    if writer.recover(error, pending): return MISS",
                "    raise",
                "writer.pending = None",
            )
        if not self._is_flat:
            self._add(*["positional.name_device(result)"] * (not self._call.reads))
            given = f"positional, {self._name(self._invocation.args)}, NO_KEYWORDS"
            state = self._name(self._invocation.settings)
            self._add(f"invocation = Invocation({op}, {given}, {state}, draws, len(pending))")
        elif self._op.draws:
            self._add("if draws: invocation = invocation._replace(draws=draws)")

    def _find_values(self) -> None:
        """Sets `makes` to what the call has made, and `is_same` if that is as in the trace."""
        op, (_, reads, makes), layout = self._op, self._call, self._layout
        known = f"{self._name(op)}, {self._name(reads)}"
        general = f"makes = writer.new_values({known}, Outcome(result, draws, pending))"
        if self._is_regular and (makes[0].origin, makes[0].place) == (RESULT, 0):
            dtype = self._name(layout.geometries[makes[0].value].dtype)
            self._add(
                f"is_same = type(result) is Tensor and result.dtype is {dtype}",
                "if is_same := is_same and tracker.made(result):",
                f"    makes = {self._name(makes[:1])}",
                f"    if pending: makes += writer.saved_besides({known}, pending)",
                f"else:\n    {general}",
            )
        else:
            self._add(general, "is_same = True")
        # Which kernel runs depends on the shapes, and some take a pointer to what they only read.
        is_safe = self._is_regular and op.kind is Kind.POINTWISE and op not in takes_pointers
        doubtful = [each for each in reads if not is_safe or each.value in layout.weights]
        if armed := " and ".join(f"is_armed(a{read.place})" for read in doubtful):
            self._add(f"if not ({armed}):")
            self._add(f"    makes += writer.writes({self._name(op)}, {self._reading()}, ())")

    def _append(self) -> None:
        saves, makes = self._name(self._invocation.saves), self._name(self._call.makes)
        self._add(
            f"if not is_same or len(pending) != {saves} or makes != {makes}:",
            f"    reading, outcome = {self._reading()}, Outcome(result, draws, pending)",
            "    return writer.append(*invocation[:4], reading, makes, outcome)",
            f"tracker.calls.append({self._name(self._call)})",
            "tracker.tape.invocations.append(invocation)",
            *[f"tracker.views += {self._views()}"] * bool(self._viewed()),
        )
        if self._invocation.saves and self._is_regular:
            self._add("tracker.save_regular(pending, result)")
        elif self._invocation.saves:
            self._add("for saved, tensor in pending: tracker.save(saved, tensor, result)")
        self._add("return result")
