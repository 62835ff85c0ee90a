"""One call of a model's block: the choice of how it runs, and each way to run it."""

import itertools
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from relight.budget import planner, policy, rescue
from relight.budget.log import BlockLog
from relight.budget.planner import Outlook, Plan
from relight.compat import groups, private, swapping
from relight.compat.devices import rates_of
from relight.compat.guard import guarded
from relight.ir.arguments import CONSTANT_TYPES
from relight.model import fallbacks
from relight.model.block_run import BlockRun
from relight.model.compiling import BlockCall, around, compiled_tile, gain_of
from relight.model.expectations import Expected, Form, form_and_shapes
from relight.model.forward import Wrapper, first_tensor
from relight.model.history import BlockHistory
from relight.model.manager import Manager
from relight.model.plain import PlainRun
from relight.plan.profile import profile_of
from relight.plan.seconds import Fused
from relight.rows.tiles.choice import TileChoice
from relight.rows.tiles.recorder import TilingRecorder
from relight.trace import casts, recorder, selftest
from relight.trace.request import Casts
from relight.values import engines
from relight.values.kinds import bytes_of, tensors_in

_NOT_WITH_GLOBAL_HOOKS = (
    "Blocks are not compiled while a global module hook is registered, and run on the eager tape. "
    "Remove the hook, or register it on the modules that need it."
)
_BYPASSED = "code that Python does not see, such as vmap, works in it"
_FROZEN = "nothing in it needs a gradient"
_PLAIN = "there is room, so it runs plainly"


class BlockWrapper(Wrapper):
    kind = "block"
    needs_tapes = False

    def __init__(self, manager: Manager, name: str) -> None:
        super().__init__(manager, name)
        self.history = BlockHistory(name)

    def compiled(self, module: Any, forward: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        options = self.manager.options
        fallbacks.note_compiler()
        if options.budget not in ("min", "auto") or options.chunk_loss:
            fallbacks.warn_of_compiler()
        taped = partial(self.run, module, forward)
        return fallbacks.compiled_checkpoint(forward, taped, args, kwargs)

    def passes(self) -> None:
        self.manager.has_run = True
        self.history.runs_again()

    def run(self, module: Any, forward: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        count = groups.count()
        self.manager.has_run = True
        rescue.stand_down()
        if recorder.current.recorder is None:
            result = BlockVisit(self, BlockCall(module, forward, args, kwargs)).run()
        else:  # it is a part of the block that calls it
            result = forward(*args, **kwargs)
        self.history.talks |= groups.count() != count
        return result


class BlockVisit:
    """One call of a block, outside all others."""

    def __init__(self, wrapper: BlockWrapper, call: BlockCall) -> None:
        self.manager, self.history, self.name = wrapper.manager, wrapper.history, wrapper.name
        self.call, self.module, args = call, call.module, call.args
        is_first = args and type(args[0]) is Tensor
        self._hidden = args[0] if is_first else first_tensor((args, call.kwargs))

    def run(self) -> Any:
        """Runs the block plainly or on a tape, unless it is frozen or needs a fallback."""
        manager, history, hidden = self.manager, self.history, self._hidden
        if hidden is not None and hidden.is_cuda and not manager.failure:
            manager.failure = selftest.failure(hidden.device)
        if manager.failure:
            return self._run_after_failed_probe()
        history.runs_again()
        self._compiles = (manager.options.compile or around.is_inductor) and self._may_compile()
        earlier: PlainRun | None = manager.plain_run
        if earlier is not None and not earlier.is_like(self.name, history.kind, hidden):
            earlier = manager.plain_run = None
        is_usual = history.layout and not history.talks and private.top_saved_hooks() is None
        if earlier and earlier.plan.is_ample and is_usual and self._compiles >= earlier.compiles:
            self._compiles = earlier.compiles
            return earlier.run_next(self.name, hidden, self._forward)

        device = self._device = device_of(self.module, hidden)
        manager.books.runs_on(self.name, device)
        self.step = manager.account.step(device, history, 0 if hidden is None else hidden.numel())
        self.step.blocks_run += 1
        self.log = BlockLog(self.name)
        self.step.log.entries.append(self.log)
        if self._is_frozen():
            return self._run_frozen()
        if why := fallbacks.why_untaped(device):
            self.log.untaped, self.log.is_fallback = why, True
            manager.books.warner.once(why, f"{self.name or 'the model'} cannot be taped: {why}.")
            return fallbacks.run_untaped(*self.call[1:])
        plan = self._plan(earlier.measured if earlier else 0)
        if plan is not None and plan.rung is None:
            return self._run_plainly(plan)
        result = guarded(self._run_taped, plan)
        self.step.stand_by()
        return result

    def _forward(self) -> Any:
        call = self.call
        if self._compiles:
            return self.manager.compiler.run(self.name, call)
        return call.forward(*call.args, **call.kwargs)

    def _plan(self, plain_bytes: int) -> Plan | None:
        """Chooses the block's tiles, compilation, casts and plan. One of a new form gets no plan.

        `plain_bytes` is what a plain block like it has just been measured to hold.
        """
        manager, history, step, hidden = self.manager, self.history, self.step, self._hidden
        engines.prepare()
        nbytes = self.log.input_bytes = 0 if hidden is None else bytes_of(hidden)
        if nbytes and hidden is not None and not (step.log.batch or hidden.is_nested):
            step.log.batch = tuple(hidden.shape)
        step.expect(nbytes)
        self._tiles = self._tile_choice() if nbytes and step.may_tile(nbytes) else None
        self._may_tile = self._tiles is not None and self._tiles.may_tile()
        if self._compiles and self._may_tile and self._tiles and manager.options.tile:
            # A compiled block's backward needs all its rows at once, so its tiles are compiled.
            self._tiles.compile, self._compiles = compiled_tile, False
        self._may_tile &= not self._compiles
        step.block_begins(self.name, nbytes, may_tile=self._may_tile)
        if history.kind < 0:
            history.look_at(self.module, manager.expectations)
        self._compiles = self._compiles and self._pays_to_compile()
        cast_way = self._choose_casts() if private.any_autocast() else None
        form, self.shapes = form_and_shapes(self.call, self._compiles)
        self.form = Form(history.kind, form, cast_way, self._compiles, step.log.is_tiled)
        last = history.traces.get(self.form)
        self.expected = manager.expectations.look_up(self.form, last, self.shapes)
        self.course = manager.expectations.course_of(self.name, manager.books)
        if self.expected is None:
            return None
        like, most = self.expected.latest, None
        if last and self._may_run_plainly(self.expected):
            most = max(plain_bytes, self.expected.most_plain_bytes(self.shapes), 1)
        self._scale = nbytes / like.input_bytes if nbytes and like.input_bytes else 1.0
        profile = profile_of(like.layout).scaled(self._scale)
        pinned = int(like.pinned_bytes * self._scale)
        outlook = Outlook(self.name, profile, nbytes, pinned, self.course, most)
        return planner.plan_for(step, outlook)

    def _tile_choice(self) -> TileChoice | None:
        manager, known, module = self.manager, self.history.tiling, self.module
        nbytes, never = self.log.input_bytes, manager.never_tiled
        if engines.gathers_by_hand(module) and any(map(engines.may_leave, module.parameters())):
            if self.step.log.number == 1:  # the engine's hooks came before relight knew of it
                return None
            never[type(module)] = "ZeRO-3 gathers its weights one module at a time"
        elif not swapping.works():
            never[type(module)] = "this torch cannot swap one tensor for another"
        if why := never.get(type(module)):
            self.log.not_tiled = why
            if manager.options.tile:
                message = f"tile=True does nothing for {self.name or 'the model'}, because {why}."
                manager.books.left_out(f"not tiled: {why}", message)
            return None
        if self._compiles and manager.options.tile and not known.work_bytes:
            work = manager.compiler.work_of(self.name, self.call, nbytes)
            known.input_bytes, known.is_linear = nbytes, bool(work and work.is_linear)
            known.work_bytes = int(work.nbytes) if work else 0
        drops_inputs = self.history.may_be_rebuilt_from(manager.books, module)
        return TileChoice(self.step, known, nbytes, drops_inputs)

    def _choose_casts(self) -> Casts:
        manager, history, step, nbytes = self.manager, self.history, self.step, self.log.input_bytes
        if not (cast_bytes := manager.books.inventory.cast_bytes):
            return Casts.REPLAYED
        if step.casts is None:
            work = profile_of(history.layout).backward_peak() if history.layout else 0
            least = planner.least_need(step, self.name, nbytes, work * nbytes / history.input_bytes)
            budget = step.budget * bool(step.limit)
            holds = policy.holds_casts(cast_bytes, least, budget, step.intervals.gradient_room)
            step.casts = Casts.HELD if holds else Casts.OWN
        is_refused = step.casts is Casts.OWN and not manager.may_own_casts
        return casts.settle(Casts.REPLAYED if is_refused else step.casts)

    def _may_compile(self) -> bool:
        manager, hidden = self.manager, self._hidden
        if around.is_watched or (hidden is not None and hidden.is_meta):
            return False
        if self.name in manager.compiler.failures or fallbacks.obstacle():
            return False
        if private.has_global_module_hooks():  # no guard of the compiler's notices one come or go
            manager.books.left_out("global hook", _NOT_WITH_GLOBAL_HOOKS)
            return False
        return True

    def _pays_to_compile(self) -> bool:
        compiler, call = self.manager.compiler, self.call
        work = compiler.work_of(self.name, call, self.log.input_bytes)
        gain = gain_of(work, rates_of(self._device.type))
        if gain < 0 and self.manager.options.fast:
            return False
        if work is not None:
            self.log.fused = Fused(work.calls, work.fused_bytes)
        form, shapes = form_and_shapes(call, compiles=True)
        likeness = self.history.kind, form, private.any_autocast(), *shapes
        return compiler.is_worth_it(call, likeness, self.step.log.number, gain)

    def _is_frozen(self) -> bool:
        """Whether the block needs no tape. It must have been seen to save nothing."""
        layout, hidden = self.history.layout, self._hidden
        if layout is None or layout.graph.saves or (hidden is not None and hidden.requires_grad):
            return False
        given = private.tree_leaves((self.call.args, self.call.kwargs))
        # An argument of unknown type, such as a cache, may hold a tensor that needs a gradient.
        return not any(c.makes[0].requires_grad for c in layout.calls) and all(
            not each.requires_grad if isinstance(each, Tensor) else type(each) in CONSTANT_TYPES
            for each in itertools.chain(given, self.module.parameters())
        )

    def _may_run_plainly(self, expected: Expected) -> bool:
        step, hidden = self.step, self._hidden
        return (
            not (step.ledger.gauge.follows or step.log.is_tiled or self.form.casts is Casts.OWN)
            and hidden is not None
            and not hidden.is_nested
            # Off a tape, those checkpoints would be torch's again.
            and not expected.latest.layout.graph.nested
            # Ranks must make their collectives in one order, whatever their plans.
            and not (self.history.talks or engines.gathers_by_hand(self.module))
            # Plain autograd would read a weight's old place, where replay looks for its values.
            and not self.manager.books.lessons.weights_move
            # An outer checkpoint must find the same tensors saved each time that it runs us.
            and private.top_saved_hooks() is None
        )

    def _run_frozen(self) -> Any:
        self.log.untaped = _FROZEN
        result = self._forward()
        if any(each.requires_grad for each in tensors_in(result)):
            self.history.layout = None
        return result

    def _run_after_failed_probe(self) -> Any:
        """Hands the block to torch's checkpoint. No step begins, and the probes have warned."""
        entries = self.manager.books.logbook.last.entries
        if any(entry.name == self.name for entry in entries):
            entries.clear()
        entries.append(BlockLog(self.name, untaped=self.manager.failure, is_fallback=True))
        return fallbacks.stock_checkpoint(*self.call[1:])

    def _run_plainly(self, plan: Plan) -> Any:
        step, hidden = self.step, self._hidden
        assert hidden is not None
        run = PlainRun(step, plan, self._plain_log(), hidden.shape, self._compiles)
        self.manager.plain_run = run
        step.intervals.runs_plainly()
        rest = (1 + step.blocks_to_come()) if plan.is_ample else 1
        step.make_room(rest * plan.plain_bytes + plan.work)
        return run.run(self.name, hidden, self._forward)

    def _plain_log(self) -> BlockLog:
        assert self.expected is not None
        last, layout, nbytes = self.history.log, self.expected.latest.layout, self.log.input_bytes
        pinned = last.pinned_bytes * nbytes // (last.input_bytes or 1)
        modules = last.modules if last.layout and last.layout.graph is layout.graph else ()
        log = BlockLog(self.name, layout, modules, nbytes, pinned, last.chained, untaped=_PLAIN)
        log.kind, log.scale, log.beside = self.history.kind, self._scale, last.beside
        log.plain_bytes, log.work = log.profile().plain_bytes, log.profile().backward_work
        log.fused = self.log.fused
        return log

    def _run_taped(self, plan: Plan | None) -> Any:
        run = BlockRun(self.manager, self.history, self.module, self.step, self.log, self.course)
        run.casts = self.form.casts or Casts.REPLAYED
        if self._compiles and not self.step.log.is_careful:
            run.is_warming_up = self.manager.compiler.is_warming_up(self.step.log.number)
        run.prepare(self.form, self.shapes, self.expected and self.expected.latest, plan)
        kind = partial(TilingRecorder, self._tiles) if self._tiles and self._may_tile else None
        result = recorder.record(run, self._device, self._forward, kind)
        if self._tiles and (self._may_tile or self._compiles):
            self._tiles.recorded(self.log)
            if self._tiles.history.is_bypassed:  # for its class, so that the next block gains by it
                self.manager.never_tiled[type(self.module)] = _BYPASSED
        return result


def device_of(module: nn.Module, hidden: Tensor | None) -> torch.device:
    """Where the block runs. Under `device_map`, its input is moved there only inside it."""
    if hidden is not None and hidden.is_cpu and not torch.cuda.is_initialized():
        return hidden.device
    weight = next(module.parameters(), None)
    if weight is not None and (weight.is_cuda or hidden is None):
        return weight.device
    # Weights that accelerate has offloaded come to the device that its hook names.
    named = getattr(vars(module).get("_hf_hook"), "execution_device", None)
    if named is not None:
        return torch.empty(0, device=named).device
    return torch.get_default_device() if hidden is None else hidden.device
