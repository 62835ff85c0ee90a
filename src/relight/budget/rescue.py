"""On a card, from a step's first block to its last backward: the calls that no tape sees.

If one of them runs out of memory, all that the step holds makes room, and it is made again. So the
user's own code, such as a second loss or a teacher, has the memory that stock would have left it.
A torch function mode costs every call a few microseconds. So it is off inside blocks and in
backward, unless the card is nearly full.
"""

import threading
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager
from typing import Any
from weakref import WeakMethod

from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from relight.compat import generators, patches, patching, private
from relight.errors import is_out_of_memory
from relight.ir import ops
from relight.ir.op import Kind, Op
from relight.values.kinds import tensors_in
from relight.values.snapshots import before_write


class _Rescue(TorchFunctionMode):
    is_transparent = True

    def __init__(self) -> None:
        self.relieve: WeakMethod[Callable[[BaseException], bool]] | None = None
        self.waiting: Sized = ()  # whatever has a backward to come
        self.is_on = self.in_backward = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_dynamo_compiling() or func in _passing:
            return func(*args, **kwargs) if kwargs else func(*args)
        op, kwargs = ops.known.get(func) or ops.describe(func), kwargs or {}
        if op.kind is Kind.PASS:
            _passing.add(func)
        elif op.kind is Kind.COLLECTIVE or op.is_foreign:
            # Its stream waits before it takes its pointers, and the copy of shared memory must too.
            for tensor in filter(private.is_copy_on_write, tensors_in((args, kwargs))):
                before_write(tensor.untyped_storage())
        if not op.kind.replayable or op.writes or private.has_subclass(types):
            return func(*args, **kwargs)
        return self.call(op, func, args, kwargs)

    def call(self, op: Op, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        draws = generators.states_of(generators.generators_for(args, kwargs)) if op.draws else ()
        try:
            return func(*args, **kwargs)
        except RuntimeError as error:
            relieve = self.relieve and self.relieve()
            may_repeat = is_out_of_memory(error) and next(op.written(args, kwargs), None) is None
            if not (may_repeat and relieve and relieve(error)):
                raise
        generators.restore(draws)
        return func(*args, **kwargs)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.mode = _Rescue()
        self.were_on: list[bool] = []  # as each call of `backward` began


_thread = _Thread()
_passing: set[Any] = set()


def stand_by(relieve: Callable[[BaseException], bool], waiting: Sized, in_backward: bool) -> None:
    """Watches calls until `stand_down`. `relieve` takes an error, and says if memory is freed."""
    _patch()
    mode = _thread.mode
    mode.relieve, mode.waiting, mode.in_backward = WeakMethod(relieve), waiting, in_backward
    _stand_up()


def _stand_up() -> None:
    if not ((mode := _thread.mode).is_on and mode in private.function_modes()):
        private.insert_lasting_mode(mode)
        mode.is_on = True


def call(op: Op, func: Any, args: Any) -> Any:
    """Makes a replayable call that no mode sees, such as a compiled graph, with the same rescue."""
    return _thread.mode.call(op, func, args, {})


def stand_down(*_: Any) -> None:
    if (mode := _thread.mode).is_on and mode in private.function_modes():
        private.remove_mode(mode)
        mode.is_on = False


@contextmanager
def _around_backward(_: Any) -> Iterator[None]:
    """Watches the calls of hooks and Functions. A backward keeps the modes of its start."""
    mode = _thread.mode
    if watches := mode.in_backward and bool(mode.waiting) and private.backward_id() < 0:
        private.insert_lasting_mode(mode)
    try:
        yield
    finally:
        if watches:
            private.remove_mode(mode)


def _before_backward(_: Any) -> None:
    """Takes the mode off, since it cannot leave from inside its own call."""
    _thread.were_on.append(_thread.mode.is_on)
    stand_down()


def _after_backward(_: Any) -> None:
    if _thread.were_on.pop() and _thread.mode.waiting:  # a graph that stays, or another forward
        _stand_up()


@patching.once
def _patch() -> None:
    patches.announce_backward(_before_backward, _after_backward)
    patches.intercept_backward(_around_backward)
    patches.hide_transparent_modes_from_fast_paths()
    patching.hook(register_optimizer_step_pre_hook, stand_down)


private.hide_from_dynamo(_Rescue.__torch_function__)
