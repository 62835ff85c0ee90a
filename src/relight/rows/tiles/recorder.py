"""A recorder that puts row-wise calls off until something needs their results, and then tiles them.

Until a call mixes rows, nobody knows where the stretch ends, and so which of its tensors need never
exist in full. Each tiled stretch goes on the tape as one call, like any other to the ladder.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import ReferenceType, ref

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn import Parameter

from relight.compat import generators, patches, private
from relight.ir import ops
from relight.ir.op import Kind, Op
from relight.ir.rowwise import Form, RowRule
from relight.ir.rules import Rule
from relight.replay.saved import Saved, unpack
from relight.rows.lazy import (
    Lazy,
    asks_only_for_shape,
    is_unmade,
    lazy_for,
    real_if_made,
    state_of,
    with_real_tensors,
)
from relight.rows.loop import Loop
from relight.rows.operation import Operation, take_out, template_of, without_example
from relight.rows.pending import Pending, Result, Value, calls_behind, given_to, real_of, run_whole
from relight.rows.proof import operation_for
from relight.rows.tiles import attention, dropout, stretches
from relight.rows.tiles.choice import Size, TileChoice
from relight.rows.tiles.inputs import SavedInputs
from relight.rows.tiles.node import Tiled
from relight.rows.tiles.program import TileProgram, op_for
from relight.rows.tiles.stretches import Stretch
from relight.rows.tiles.turning import TileState, Watched, turn_real
from relight.trace import functions
from relight.trace.lines import MISS
from relight.trace.recorder import Recorder, catch_up
from relight.trace.request import Request
from relight.trace.tracker import UNKNOWN, WEIGHT
from relight.trace.writer import NO_KEYWORDS, Arguments, Keywords
from relight.values import engines
from relight.values.arming import StorageRef
from relight.values.kinds import Positional, is_dense, tensors_in
from relight.values.weights import is_weight

_VIEWS = (Form.VIEW, Form.RESHAPE)
_MOST_PUT_OFF = 256  # each looks back over the others, which a long loop must not make quadratic


@dataclass(frozen=True)
class _Kernel:
    function: Any
    rule: Rule

    def __call__(self, *args: Any) -> Any:
        if is_dynamo_compiling():
            return self.function.apply(*args)
        return functions.caller(self.function, self.rule)(*args)


class TilingRecorder(Recorder):
    def __init__(self, choice: TileChoice, request: Request, device: torch.device) -> None:
        patches.announce_torchscript(catch_up)
        self._choice = choice
        self._bypassed: list[Tensor] = []
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._lazy: list[ReferenceType[Tensor]] = []
        self._given: dict[int, Watched] = {}  # by id
        self._read_storages: set[StorageRef] = set()
        self._is_in_groups = False
        self._is_busy = False  # with calls that go straight on the tape
        self._packed: list[tuple[Saved, Tensor]] | None = None  # by the stretch that is running
        super().__init__(request, device)
        self.follower = None  # it asks the tracker about every call that it puts off

    def ends(self) -> None:
        self.catch_up()

    def _start(self) -> None:
        super()._start()
        self._inputs = SavedInputs(self.writer.tracker)

    def finish(self, result: Any = None) -> None:
        with private.without_torch_function(), private.without_transforms():
            self._inputs.settle()
        del self._inputs
        self._bypassed.clear()
        self._forget()
        super().finish(result)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        if self._is_busy or self.writer.pending is not None:
            return super().__torch_function__(func, types, args, kwargs)
        if asks_only_for_shape(func):
            return func(*args, **(kwargs or {}))
        op, kwargs = ops.known.get(func) or ops.describe(func), kwargs or NO_KEYWORDS
        with private.without_torch_function():
            if op.name == "dropout" and args and op.is_view and op.is_view(args, kwargs):
                return args[0]
            is_plain = all(each is Tensor or each is Lazy for each in types)
            if is_plain and (lazy := self._put_off(op, func, args, kwargs)) is not None:
                return lazy
            if self._given and (Lazy in types or self._must_wait(op, args, kwargs)):
                self.catch_up()
        if Lazy in types:
            args, kwargs = _without_lazy((args, kwargs))
            types = tuple(each for each in types if each is not Lazy)
        is_attention = func is F.scaled_dot_product_attention and not self._is_in_groups
        if is_attention and (made := self._in_groups(args, kwargs)) is not None:
            return made
        self._is_busy = True
        try:
            return super().__torch_function__(func, types, args, kwargs)
        finally:
            self._is_busy = False

    def _in_groups(self, args: Arguments, kwargs: Keywords) -> Tensor | None:
        """Runs attention in groups of heads, if it would set the floor otherwise."""
        query, choice = args[0] if args else kwargs.get("query"), self._choice
        if type(query) is not Tensor or query.is_nested or not self._may_put_off():
            return None
        # Beside it lie the projections' input and a residual's gradient.
        if not choice.splits_attention(attention.backward_bytes(query) + 2 * choice.block_bytes):
            return None
        self._is_in_groups = True
        private.insert_innermost_mode(self)
        try:
            return attention.in_groups(args, kwargs)
        finally:
            private.remove_mode(self)
            self._is_in_groups = False

    def apply(self, function: type, args: Arguments, kwargs: Keywords) -> Any:
        if not (self._is_busy or kwargs or private.foreign_modes(Recorder)):
            with private.without_torch_function():
                if (lazy := self._put_off_function(function, args)) is not None:
                    return lazy
        # It may run raw kernels, on its arguments or on anything else.
        self.catch_up()
        args, kwargs = _without_lazy((args, kwargs))
        return super().apply(function, args, kwargs)

    def pack(self, tensor: Tensor) -> Saved:
        if self._packed is None or self.writer.pending is None:
            return super().pack(tensor)
        # Not `read`, which would take a kernel's pointer for a write, until its call has ended.
        tracked = self.writer.tracker.storages.get(ref(tensor.untyped_storage()))
        if tracked is not None and tracked.state == WEIGHT:
            if (weight := self.writer.tracker.store.weights[tracked.value]).sharded:
                return super().pack(tensor)
            self.writer.pending.append((None, tensor))
            return self._inputs.handle_of_weight(weight, tensor)
        saved = super().pack(tensor)
        self._packed.append((saved, tensor))
        return saved

    # Putting calls off.

    def _put_off(self, op: Op, func: Any, args: Arguments, kwargs: Keywords) -> Any:
        """The call's lazy results. None if it has to be made now."""
        if func is F.dropout:
            return self._put_off_dropout(*args, **kwargs)
        if (rule := op.rows) is None or not (op.kind.replayable or op.kind is Kind.PASS):
            return None
        is_operator = isinstance(func, private.OPERATOR_TYPES)
        if (is_operator and rule.form is not Form.KERNEL) or not self._may_put_off():
            return None
        tensors: list[Tensor] = []
        template = template_of(*without_example(op.name, func, args), kwargs, tensors)
        return template and self._results_of(op.name, rule, template, tensors)

    def _put_off_dropout(self, values: Tensor, p: Any, training: Any, inplace: Any) -> Any:
        """Puts dropout off, but only in a tiled batch: on a GPU it rounds otherwise."""
        if inplace or not (training is True and type(p) is float and 0 < p < 1):
            return None
        if not (self._choice.is_tiled and self._may_put_off() and self._are_readable([values])):
            return None
        size, dtype, device = values.shape, values.dtype, self.device
        is_large = type(values) is Lazy or 2 * values.nbytes >= self._choice.block_bytes
        if not (is_large and dropout.can_draw_for(values)):
            return None
        before = generators.states_of(generators.generators_for([values], {}))
        op = dropout.op_of_drawing(size, dtype, device)
        mask = self.writer.call(op, dropout.draw, (size, p, dtype), {"device": device})
        if (lazy := self._put_off_function(dropout.Dropout, (values, mask, p))) is None:
            generators.restore(before)
        return lazy

    def _put_off_function(self, function: type, args: Arguments) -> Any:
        rule = (known := functions.facts_of(function)).rule
        if rule is None or (rule.applies and not rule.applies(args)):
            return None
        if (own := known.rows) is None or not self._may_put_off():
            return None
        tensors, objects = list[Tensor](), list[Any]()
        template = Positional(_Kernel(function, rule), take_out(args, tensors, objects), {})
        if objects and not rule.has_fixed_objects:
            return None
        return self._results_of(known.name, own, template, tensors, objects)

    def _are_readable(self, tensors: list[Tensor], may_begin: bool = True) -> bool:
        """Whether a stretch can read these. Computed lazy ones are replaced by real ones."""
        tensors[:] = map(real_if_made, tensors)
        if not all(map(self._can_read, tensors)):
            return False
        if Lazy in map(type, tensors):
            return True
        return may_begin and not all(each.ndim < 2 or is_weight(each) for each in tensors)

    def _results_of(
        self, name: str, rule: RowRule, call: Positional, tensors: list[Tensor], objects: Any = ()
    ) -> Any:
        """Gives the lazy results of `call`, or None unless it is row-wise and worth putting off."""
        if not self._are_readable(tensors, may_begin=rule.form is not Form.RESHAPE):
            return None
        self.on_stack = False  # the proof's own calls do not go on the tape
        try:
            operation = operation_for(name, rule, call, tensors, objects)
        finally:
            self.on_stack = True
        if operation is None:
            return None
        if operation.is_identity:
            return tensors[0]
        if not (Lazy in map(type, tensors) or self._is_large(operation, tensors)):
            return None
        if (reads := self._values_of(operation, tensors)) is None:
            return None
        module = self.request.locate() if self.request.labels else ""
        results = [self._lazy_for(x) for x in Pending(operation, reads, module, objects).results]
        return tuple(results) if operation.gives_tuple else results[0]

    def _may_put_off(self) -> bool:
        hooks = private.top_saved_hooks()
        return (
            len(self._lazy) < _MOST_PUT_OFF
            and torch.is_grad_enabled()
            and hooks is not None
            and hooks[1] is unpack  # or an inner checkpoint would count other saved tensors
            and not (private.dispatch_modes() or private.transforms_active() or is_compiling())
            and not private.forward_mode_active()
            and (self._stream is None or self.writer.on_own_stream())
        )

    def _can_read(self, tensor: Tensor) -> bool:
        if type(tensor) is Lazy:
            return True
        is_plain = type(tensor) in (Tensor, Parameter) and is_dense(tensor)
        is_here = tensor.device == self.device or (tensor.is_cpu and not tensor.ndim)
        is_away = engines.may_leave(tensor if tensor._base is None else tensor._base)
        return is_plain and is_here and not (is_away or tensor.is_inference())

    def _is_large(self, operation: Operation, tensors: list[Tensor]) -> bool:
        """Whether a stretch may begin with it. Work on weights, masks and the like does not."""
        sizes = [each.nbytes for each in tensors if not is_weight(each)]
        result = operation.results[0]
        # Parts are taken inside the stretch, or their gradients would be joined from full copies.
        if operation.is_view and not (operation.gives_tuple and result.requires_grad):
            return False
        is_large = 2 * max(result.nbytes, *sizes) >= self._choice.block_bytes
        return is_large and len(result.size) > 1 and result.dtype.is_floating_point

    def _values_of(self, operation: Operation, tensors: list[Tensor]) -> tuple[Value, ...] | None:
        """Each weight is read through an alias that is made now, and not when the stretch runs.

        Autograd then hands out the weights' gradients in the order of plain training, which ZeRO
        needs to be the same on a rank that tiles and on one that does not.
        """
        for tensor in tensors if operation.name == "linear" else tensors[::-1]:
            if type(tensor) is Lazy or id(tensor) in self._given:
                continue
            state = self.writer.tracker.read(tensor).state
            if state == UNKNOWN:  # a write to it would go unnoticed
                return None
            alias = tensor.view_as(tensor) if type(tensor) is Parameter else None
            self._given[id(tensor)] = Watched(tensor, alias, is_armed=state != WEIGHT)
            self._read_storages.add(ref(tensor.untyped_storage()))
        return tuple(state_of(x).value if type(x) is Lazy else self._given[id(x)] for x in tensors)

    def _lazy_for(self, value: Result) -> Tensor:
        self.expects_function = value.outline.requires_grad
        state = TileState(value, self._note_bypass)
        lazy = lazy_for(Lazy, state, self.device, state.check_unshared)
        self._lazy.append(ref(lazy))
        return lazy

    def _note_bypass(self, lazy: Tensor) -> None:
        self._bypassed.append(lazy)
        self._choice.history.is_bypassed = True

    def _must_wait(self, op: Op, args: Arguments, kwargs: Keywords) -> bool:
        """Whether a call on real tensors could tell that it comes before the pending ones."""
        if op.raw or not (op.kind.replayable or op.kind in (Kind.PASS, Kind.ALIAS)):
            return True
        only_views = op.rows is not None and op.rows.form in _VIEWS
        # If nothing is tiled after all, another order of the large calls may raise the floor.
        large = math.inf if only_views or self._choice.is_tiled else self._choice.block_bytes / 2
        return any(
            ref(each.untyped_storage()) in self._read_storages
            or (each.nbytes >= large and each.grad_fn is not None)
            for each in tensors_in((args, kwargs))
            if each.requires_grad or not only_views
        )

    # Computing them.

    def _forget(self) -> None:
        for given in self._given.values():
            given.is_armed = False  # by the block's end. A lazy tensor that is left has its version
        self._lazy, self._given, self._read_storages = [], {}, set()

    def catch_up(self) -> None:
        """Makes every lazy tensor real that somebody still holds."""
        held = [lazy for each in self._lazy if (lazy := each()) is not None]
        self._lazy = []
        try:
            if held := list(filter(is_unmade, held)):
                self._compute(held)
        finally:
            self._forget()
        for lazy in self._bypassed:
            state_of(lazy).check_unshared()

    def _compute(self, held: list[Tensor]) -> None:
        values = [state_of(each).value for each in held]
        ends, real = {each.call for each in values}, dict[Value, Tensor]()
        with self._as_when_put_off():
            found = stretches.split(ends)
            if any(sizes := self._choice.sizes([each.program for each in found])):
                self._record_stretches(found, sizes, real)
            else:  # in the block's own order, so that nothing rounds differently
                run_whole(calls_behind(ends), ends, real, self._record_whole)
            for lazy, value in zip(held, values, strict=True):
                # That object is left hollow, and a traceback may keep it alive.
                if tracked := self.writer.tracker.results.pop(id(made := real.pop(value)), None):
                    tracked.forget_result()
                turn_real(lazy, made)
                del made

    def _record_stretches(
        self, found: list[Stretch], sizes: list[Size | None], real: dict[Value, Tensor]
    ) -> None:
        for read in given_to(call for each in found for call in each.calls):
            if isinstance(read, Watched) and read.alias is not None:
                read.checked()
                real[read] = read.alias
        for (calls, program, inputs), size in zip(found, sizes, strict=True):
            if program and size:
                tensors = [real_of(each, real) for each in inputs]
                real[Result(calls[-1], 0)] = self._record_tiled(calls, program, tensors, size)
            else:
                run_whole(calls, calls[-1:], real, self._record_whole)

    def _label(self, module: str) -> None:
        """Names the module of the tape's last call, which was put off in another one."""
        if modules := self.writer.tracker.modules:
            modules[-1] = module

    def _record_whole(self, call: Pending, args: Arguments, kwargs: Keywords) -> Any:
        before, func = len(self.writer.tracker.modules), call.operation.template.func
        if isinstance(func, _Kernel):
            whole = functions.caller(func.function, func.rule)
            self.on_stack = False
            try:
                result = self._apply_whole(functions.facts_of(func.function), whole, args)
                result = whole(*args) if result is MISS else result
            finally:
                self.on_stack = True
        else:
            result = super().__torch_function__(func, (), args, kwargs)
        if len(self.writer.tracker.modules) > before:
            self._label(call.module)
        return result

    def _record_tiled(
        self, calls: list[Pending], program: TileProgram, inputs: list[Tensor], size: Size
    ) -> Tensor:
        """Runs a stretch in tiles, as one call on the tape, and gives its result."""
        loop = Loop(program, size.tiles, [call.objects for call in calls])
        if size.is_compiled and self._choice.compile and program.to_compile:
            loop.compiled = partial(self._choice.compile, *program.to_compile)
        packed = self._packed = []
        try:
            run = partial(patches.unpatched_apply(Tiled), loop)
            output: Tensor = self.writer.call(op_for(program, *size), run, (*inputs,), {})
        finally:
            self._packed = None
        for saved, tensor in packed:
            self._inputs.add(saved, tensor)
        self._label(_common_modules(calls))
        return output

    @contextmanager
    def _as_when_put_off(self) -> Iterator[None]:
        """Restores the context in which calls were put off, as from under `no_grad`."""
        with ExitStack() as stack:
            if private.is_on_stack(self):  # or the audit's kernels would be taken for the block's
                private.remove_mode(self)
                stack.callback(private.insert_innermost_mode, self)
            stack.enter_context(private.without_torch_function())
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            if private.dispatch_modes():
                stack.enter_context(private.without_dispatch_modes())
            if private.batching_active():
                stack.enter_context(private.without_batching())
            if self._stream is not None and not self.writer.on_own_stream():
                stack.callback(torch.cuda.current_stream(self.device).wait_stream, self._stream)
                stack.enter_context(torch.cuda.stream(self._stream))
            private.push_saved_hooks(self.pack, unpack)
            stack.callback(private.pop_saved_hooks)
            stack.callback(setattr, self, "_is_busy", self._is_busy)
            self._is_busy = True
            yield


def _common_modules(calls: list[Pending]) -> str:
    return ", ".join(dict.fromkeys(x.module.partition(".")[0] for x in calls if x.module))


def _without_lazy(item: Any) -> Any:
    """Leaves the arguments' containers as they are, unless one is still lazy."""
    is_lazy = any(type(each) is Lazy for each in private.tree_leaves(item))
    return with_real_tensors(item, "") if is_lazy else item


private.hide_from_dynamo(
    TilingRecorder.catch_up,
    TilingRecorder.__torch_function__,
    TilingRecorder.apply,
    TilingRecorder.pack,
)
