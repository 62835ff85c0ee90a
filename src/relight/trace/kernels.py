"""What is known of a kernel that has no rule, from its calls so far."""

import gc
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import CodeType, FrameType, FunctionType
from typing import Any

from torch import Tensor

from relight.compat import guard, private
from relight.ir.op import Op
from relight.values.reachable import State, StateOfCode

OTHER_RESULTS = "it gave other results in a trial"
_MOST_ITEMS = 5_000  # of state, beyond which checking would cost too much


@dataclass
class Way:
    """What is known of a kernel's calls with one set of dtypes and flags."""

    op: Op
    calls: int = 0
    has_passed: bool = False  # its last audit
    has_infinities: bool = False  # so that sums say nothing of its results
    writes: set[int] = field(default_factory=set)  # places among its tensors


class Kernel:
    def __init__(self, name: str, code: Callable[[], list[Any]], home: str) -> None:
        """`code` gives the Python that it runs, which is defined in the module `home`."""
        self.name, self._code, self._home = name, code, home
        self.failure = ""  # why its results are pinned for good
        self.talks = False  # it has communicated
        self._ways: dict[Any, Way] = {}
        self._state: State | None = None

    @property
    def is_given_up(self) -> bool:
        """Whether it is pinned for good. Never if it communicates: other ranks may replay it."""
        return bool(self.failure) and not self.talks

    def watched(self, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Makes the real call."""
        return func(*args, **kwargs)

    def way(self, tensors: Sequence[Tensor], args: tuple[Any, ...]) -> Way:
        flags = [each for each in args if type(each) is bool]
        key = *[(each.dtype, each.requires_grad) for each in tensors], *flags
        if key not in self._ways:
            self._ways[key] = Way(Op(self.name, pure=True, is_foreign=True))
        return self._ways[key]

    def state(self, objects: list[Any]) -> State:
        """Gives the Python state that it can reach, from the last walk if nothing has changed."""
        if not objects and self._state is not None and not self._state.has_changed():
            return self._state
        state = StateOfCode([*self._code(), *objects], (), _MOST_ITEMS, self._home)
        if not objects:  # it must not keep a model's tensors alive
            self._state = None if state.tensors else state
        return state

    def state_of_library(self, objects: list[Any]) -> State | None:
        """Gives the state that it can reach in its whole library, or None if that is too much."""
        self._state, library = None, self._home.partition(".")[0]
        state = StateOfCode([*self._code(), *objects], (), _MOST_ITEMS, library)
        return state if state.can_mend else None


class _Operator(Kernel):
    """A custom operator. If only the dispatcher holds its Python, the first call finds that."""

    def __init__(self, name: str) -> None:
        self._functions = private.custom_operator_kernels(name)
        self._is_hidden = not self._functions and private.has_python_kernel(name)
        super().__init__(name, lambda: self._functions, self._module())

    def _module(self) -> str:
        return next((str(getattr(each, "__module__", "")) for each in self._functions), "")

    def watched(self, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self._is_hidden:
            return func(*args, **kwargs)
        if sys.getprofile() is not None:
            self.failure = "its Python cannot be found while a profiler runs"
            return func(*args, **kwargs)
        codes: list[CodeType] = []

        def note(frame: FrameType, event: str, _: object) -> None:
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            if event == "call" and package not in ("torch", "relight", *sys.stdlib_module_names):
                codes.append(frame.f_code)
                sys.setprofile(None)

        debt = guard.owe(partial(sys.setprofile, None))
        sys.setprofile(note)
        try:
            return func(*args, **kwargs)
        finally:
            guard.repay(debt)
            self._functions = [x for x in gc.get_referrers(*codes) if type(x) is FunctionType]
            self._home, self._is_hidden = self._module(), False


_operators: dict[str, Kernel] = {}


def of_operator(name: str) -> Kernel:
    return _operators.get(name) or _operators.setdefault(name, _Operator(name))
