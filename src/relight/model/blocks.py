"""What happens around one block's forward: it is taped, runs plainly, or falls back."""

import itertools
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from relight.budget import policy
from relight.budget.log import BlockLog
from relight.budget.step import Step
from relight.compat import private
from relight.ir.arguments import CONSTANT_TYPES
from relight.ir.layout import Layout
from relight.model import fallbacks, last_resort
from relight.model.block_run import BlockHistory, BlockRun
from relight.model.compiling import around
from relight.model.fallbacks import compiled_checkpoint, obstacle, stock_checkpoint
from relight.model.forward import Wrapper, first_tensor
from relight.model.manager import Manager, PlainRun
from relight.model.tiling import TileChoice
from relight.plan.profile import profile_of
from relight.rows.tiles.recorder import TilingRecorder
from relight.trace import casts, recorder
from relight.values import engines
from relight.values.kinds import bytes_of, tensors_in

_PLAIN = "everything fits, so it runs plainly"
_NOT_WITH_TILES = (
    "with tile=True, blocks run on the eager tape, and your torch.compile does not reach them. "
    "Turn tile off to have them compiled."
)
_NOT_WITH_GLOBAL_HOOKS = (
    "Blocks are not compiled while a global module hook is registered, and run on the eager tape. "
    "Remove the hook, or register it on the modules that need it."
)


class BlockWrapper(Wrapper):
    kind = "block"

    def __init__(self, manager: Manager, name: str) -> None:
        super().__init__(manager, name)
        self.history = BlockHistory(name)

    def compiled(self, module: Any, forward: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        options = self.manager.options
        if options.budget not in ("min", "auto") or options.chunk_loss:
            fallbacks.warn_of_compiler()
        return compiled_checkpoint(forward, partial(self.run, module, forward), args, kwargs)

    def untaped(self, module: Any, forward: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        entries = self.manager.log.entries
        if any(entry.name == self.name for entry in entries):
            entries.clear()
        entries.append(BlockLog(self.name, untaped=self.manager.failure, is_fallback=True))
        return stock_checkpoint(forward, args, kwargs)

    def run(self, module: Any, forward: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if recorder.current.recorder is not None or recorder.current.again:
            return forward(*args, **kwargs)  # it is part of an outer block
        manager, history = self.manager, self.history
        hidden = args[0] if args and type(args[0]) is Tensor else first_tensor((args, kwargs))
        eager = forward
        compiles = (manager.options.compile or around.is_inductor) and self._may_compile(hidden)
        if compiles:
            forward = partial(manager.compiler.run, self.name, module, forward)
        if (plain := manager.plain_run) is not None:
            if plain.covers(history.layout, hidden) and not history.gathers:
                plain.blocks_left -= 1
                plain.step.blocks_run += 1
                plain.step.log.entries.append(self._plain_log(plain.layout, plain.input_bytes))
                return self._run_plainly(plain, partial(forward, *args, **kwargs))
            plain.end()
            manager.plain_run = None
        device = device_of(module, hidden)
        step = manager.step(device, self)
        step.blocks_run += 1
        step.log.entries.append(log := BlockLog(self.name))
        if self._is_frozen(module, hidden, args, kwargs):
            log.untaped = "nothing in it needs a gradient"
            result = forward(*args, **kwargs)
            if any(each.requires_grad for each in tensors_in(result)):
                history.layout = None
            return result
        if why := obstacle():
            self._fall_back(log, f"{why}, so it runs plainly and saves no memory")
            return forward(*args, **kwargs)
        if device.type not in fallbacks.DEVICE_TYPES:
            self._fall_back(log, f"it is on {device.type}, so torch's checkpoint runs it twice")
            return stock_checkpoint(eager, args, kwargs)

        engines.prepare()
        nbytes = log.input_bytes = 0 if hidden is None else bytes_of(hidden)
        signature = _signature(module, args, kwargs), compiles
        if nbytes and hidden is not None and not hidden.is_nested:
            step.log.batch = step.log.batch or tuple(hidden.shape)
        choice = self._tile_choice(module, step, log) if manager.options.tile and nbytes else None
        step.block_begins(self.name, nbytes, may_tile=choice is not None)
        is_tiled = step.log.is_tiled
        exact = history.layout and manager.layouts.get((history.layout.graph, signature, is_tiled))
        exact = None if hidden is not None and hidden.is_nested else exact  # it has no signature
        if exact and hidden is not None and self._may_run_plainly(module, step, exact, nbytes):
            step.log.entries[-1] = self._plain_log(exact, nbytes)
            return self._start_plain_run(step, exact, hidden, partial(forward, *args, **kwargs))
        run = BlockRun(manager, history, module, step, log, signature)
        run.prepare(exact or manager.layouts.get((type(module), signature, is_tiled)))
        kind = partial(TilingRecorder, choice) if choice else None
        record = partial(recorder.record, run, device, partial(forward, *args, **kwargs), kind)
        result = last_resort.run_block(run, record, module, eager, args, kwargs)
        if choice:
            choice.recorded()
        return result

    def _tile_choice(self, module: nn.Module, step: Step, log: BlockLog) -> TileChoice | None:
        manager, history = self.manager, self.history
        drops_inputs = history.may_be_rebuilt_from(manager, module) or manager.options.offload
        choice = TileChoice(manager, step, history.tiling, log, drops_inputs)
        return choice if choice.may_tile(module) else None

    def _may_compile(self, hidden: Tensor | None) -> bool:
        if self.manager.options.tile:
            self.manager.warn_once("tile and compile", _NOT_WITH_TILES)
            return False
        if around.is_watched or (hidden is not None and hidden.is_meta):
            return False
        if self.name in self.manager.compiler.failures or obstacle():
            return False
        if private.has_global_module_hooks():  # no guard of the compiler's notices one come or go
            self.manager.warn_once("global hook", _NOT_WITH_GLOBAL_HOOKS)
            return False
        return True

    def _is_frozen(self, module: nn.Module, hidden: Tensor | None, args: Any, kwargs: Any) -> bool:
        """It may use trained weights from elsewhere, so it must have been seen to save nothing."""
        layout = self.history.layout
        if layout is None or layout.graph.saves or (hidden is not None and hidden.requires_grad):
            return False
        # An argument of unknown type, such as a cache, may hold a tensor that needs a gradient.
        return not any(c.makes[0].requires_grad for c in layout.calls) and all(
            not each.requires_grad if isinstance(each, Tensor) else type(each) in CONSTANT_TYPES
            for each in itertools.chain(private.tree_leaves((args, kwargs)), module.parameters())
        )

    def _fall_back(self, log: BlockLog, why: str) -> None:
        log.untaped, log.is_fallback = why, True
        self.manager.warn_once(why, f"{self.name or 'the model'} cannot be taped: {why}.")

    def _may_run_plainly(self, module: Any, step: Step, layout: Layout, nbytes: int) -> bool:
        manager, profile = self.manager, profile_of(layout)
        later_forwards = max(0, manager.most_forwards - step.forwards())
        count = 1 + step.blocks_to_come() + later_forwards * manager.block_count
        all_blocks = count * profile.plain_bytes
        outside = step.late_bytes(self.name, nbytes) + step.most_unseen(nbytes)
        on_top = outside + profile.backward_peak()
        return (
            policy.runs_plainly(step.memory, all_blocks, on_top)
            and not (step.gauge.follows_all or step.log.is_tiled)
            and not layout.graph.nested  # off a tape, those checkpoints would be torch's again
            # Ranks must gather in one order, whatever their plans.
            and not (engines.gathers_by_hand(module) or self.history.gathers)
            and casts.may_run_plainly()
            # Plain autograd would read a weight's old place, where replay looks for its values.
            and not manager.weights_move
            # An outer checkpoint must find the same tensors saved each time that it runs us.
            and private.top_saved_hooks() is None
        )

    def _start_plain_run(self, step: Step, layout: Layout, hidden: Tensor, forward: Any) -> Any:
        """Books the like blocks that follow too, so that they have nothing to work out."""
        profile, to_come = profile_of(layout), step.blocks_to_come()
        nbytes = (1 + to_come) * profile.plain_bytes
        step.make_room(nbytes + profile.backward_peak())
        casts.leave_to_torch()
        output = first_tensor(result := forward())
        if output is not None and output.grad_fn is not None:
            line = step.ledger.count_until_backward(output.grad_fn, nbytes, step.backward_begins)
            plain = PlainRun(step, layout, hidden.shape, bytes_of(hidden), line, to_come)
            self.manager.plain_run = plain
        if not to_come:
            step.block_ends(self.name, bytes_of(hidden))
        return result

    def _run_plainly(self, plain: PlainRun, forward: Any) -> Any:
        result = forward()
        if not plain.blocks_left:
            plain.step.block_ends(self.name, plain.input_bytes)
        return result

    def _plain_log(self, layout: Layout, nbytes: int) -> BlockLog:
        last = self.history.log
        if last.untaped != _PLAIN or last.layout is not layout:
            pinned = last.pinned_bytes * nbytes // (last.input_bytes or 1)
            modules = last.modules if last.layout and last.layout.graph is layout.graph else ()
            self.history.log = BlockLog(
                self.name, layout, modules, nbytes, pinned, last.chained, untaped=_PLAIN
            )
        return self.history.log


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


def _signature(module: nn.Module, args: Any, kwargs: Any) -> Any:
    """Enough of a call to expect the same layout again. A wrong guess costs no numbers."""
    tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor) and not x.is_nested]
    shapes = tuple([(tensor.shape, tensor.dtype, tensor.requires_grad) for tensor in tensors])
    return (
        shapes,
        module.training,
        torch.is_autocast_enabled("cuda"),
        torch.is_autocast_enabled("cpu"),
    )
