"""Which blocks of one model are compiled, and why the others are not."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

from torch import nn

from relight.cache import Cache
from relight.compat.devices import Rates
from relight.plan.seconds import FUSED_PASSES
from relight.values import engines

SECONDS_TO_COMPILE = 30.0
_SECONDS_PER_BLOCK = 4e-4  # for the host: the guards, and the wrappers of both graphs
_SPARED_BY_A_CALL = 1.5  # bare calls of torch's, in forward and backward
_LEAST_GAIN = 1e-3  # seconds, so that a call which comes often enough is compiled in the end
_WARM_UP = 4  # steps
_MOST_KNOWN = 1024
_MOST_COMPILATIONS = 8  # for one class of block, as in torch
_MOST_FAILURES = 2  # the first may be due to one block alone, as with a hook on it
_GATHERED = "its weights are gathered one module at a time"
_TOO_OFTEN = (
    f"its class has been compiled {_MOST_COMPILATIONS} times, for something in it that keeps "
    "changing, which TORCH_LOGS=recompiles shows"
)


class _Around(threading.local):
    is_inductor = False  # the user's own `torch.compile` around this call, which stands for ours
    is_watched = False  # by `relight.check`, whose hooks no compiler can trace


around = _Around()
# Each makes a compiled block's call, with a library's state fit to trace. Filled by integrations/.
surroundings: list[Callable[[Callable[[], Any]], Any]] = []


class BlockCall(NamedTuple):
    module: nn.Module
    forward: Any
    args: Any
    kwargs: dict[str, Any]


def eagerly() -> AbstractContextManager[object]:
    return mock.patch.object(around, "is_watched", True)


class Compiler:
    def __init__(self, left_out: Callable[[str, str], None]) -> None:
        self.failures: dict[str, str] = {}  # by the name of the block, which stays eager
        self.user_backend = ""  # of the last `torch.compile` around the model
        self._left_out = left_out
        self._compilations: Counter[type] = Counter()
        self._failed: Counter[type] = Counter()
        self._refusals: dict[type, str] = {}  # why that class is not traced again
        self._work: dict[type, Any] = {}
        self.first_step = 0  # with the present settings
        self._known: Cache[bool] = Cache(_MOST_KNOWN)  # whether there is code for such a call
        self._lost: dict[type, float] = defaultdict(float)  # seconds, for want of that

    def is_warming_up(self, step: int) -> bool:
        self.first_step = self.first_step or step
        return step < self.first_step + _WARM_UP

    def is_worth_it(self, call: BlockCall, likeness: Hashable, step: int, gain: float) -> bool:
        """Whether to run this call compiled, which would save so many seconds.

        After the first steps, a call that needs new code runs eagerly, until such calls have lost
        as much time as compiling takes.
        """
        from relight.compiled import block

        kind = type(call.module)
        if self.is_warming_up(step) or not self._compilations[kind]:
            return True
        if (is_ready := self._known.get(likeness)) is None:
            is_ready = _surrounded(partial(block.is_compiled, *call))
            self._known.put(likeness, is_ready)
        self._lost[kind] += max(gain, _LEAST_GAIN) * (not is_ready)
        if self._lost[kind] < SECONDS_TO_COMPILE:
            return is_ready
        self._lost[kind], self._known = 0, Cache(_MOST_KNOWN)
        return True

    def work_of(self, name: str, call: BlockCall, input_bytes: int) -> Any:
        """Gives the `Work` of its class's compiled code, scaled to this call, or else None."""
        from relight.compiled import block

        kind = type(call.module)
        # With no weights, there may be no graph to stop at.
        if kind not in self._work and next(call.module.parameters(), None) is not None:
            self._work[kind] = self._attempt(name, call, block.prepare, input_bytes)[0].work
        if not ((work := self._work.get(kind)) and work.input_bytes):
            return None
        scale = input_bytes / work.input_bytes
        return work._replace(nbytes=scale * work.nbytes, fused_bytes=scale * work.fused_bytes)

    def run(self, name: str, call: BlockCall) -> Any:
        # Importing torch's compiler takes seconds.
        from relight.compiled import block

        _, result, why = self._attempt(name, call, block.run)
        if not why:
            return result
        result = call.forward(*call.args, **call.kwargs)  # if the fault is the caller's, it raises
        self._failed[kind := type(call.module)] += 1
        if self._failed[kind] >= _MOST_FAILURES:
            self._refusals.setdefault(kind, why)
        self.failures[name] = why
        self._left_out(
            f"not compiled: {why}",
            f"{name or 'the model'} is not compiled, and runs eagerly: {why}. The numbers and the "
            "budget hold, and relight.report(model) lists such blocks.",
        )
        return result

    def _attempt(
        self, name: str, call: BlockCall, action: Any, input_bytes: int = 0
    ) -> tuple[Any, Any, str]:
        """Gives the attempt, the result of `action`, and why there is none."""
        from relight.compiled import block
        from relight.compiled.nodes import Unfit

        kind = type(call.module)
        attempt = block.Attempt(name or "the model", self._refusals.get(kind, ""), input_bytes)
        if engines.gathers_by_hand(call.module):
            return attempt, None, _GATHERED
        try:
            result = _surrounded(partial(action, attempt, *call))
        except Unfit as error:
            if isinstance(error, block.Broken):
                self._refusals[kind] = str(error)
            return attempt, None, str(error)
        self._compilations[kind] += attempt.was_traced
        if self._compilations[kind] >= _MOST_COMPILATIONS:
            self._refusals[kind] = _TOO_OFTEN
        return attempt, result, ""


def gain_of(work: Any, rates: Rates) -> float:
    """Gives the seconds that a call with this `Work` saves compiled. They may be below zero."""
    if work is None:
        return _LEAST_GAIN
    host = _SPARED_BY_A_CALL * work.calls * rates.per_call - _SECONDS_PER_BLOCK
    return float(host + FUSED_PASSES * work.fused_bytes / rates.bandwidth)


def compiled_tile(*args: Any) -> Any:
    from relight.compiled import tiles

    return tiles.run(*args)


def _surrounded(call: Callable[[], Any]) -> Any:
    for each in surroundings:
        call = partial(each, call)
    return call()
