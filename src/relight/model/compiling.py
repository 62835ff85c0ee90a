"""Which blocks of one model are compiled, and why the others are not."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn

from relight.values import engines

_MOST_COMPILATIONS = 8  # for one class of block, as in torch
_MOST_FAILURES = 2  # the first may be due to one block alone, as with a hook on it
_GATHERED = "its weights are gathered one module at a time"


class _Around(threading.local):
    is_inductor = False  # the user's own `torch.compile` around this call, which stands for ours
    is_watched = False  # by `relight.check`, whose hooks no compiler can trace


around = _Around()
# Each makes a compiled block's call, with a library's state fit to trace. Filled by integrations/.
surroundings: list[Callable[[Callable[[], Any]], Any]] = []


@contextmanager
def eagerly() -> Iterator[None]:
    around.is_watched = True
    try:
        yield
    finally:
        around.is_watched = False


class Compiler:
    def __init__(self, warn_once: Callable[[str, str], None]) -> None:
        self.failures: dict[str, str] = {}  # by the name of the block, which stays eager
        self.in_parts: dict[str, str] = {}  # the same for those that cannot be compiled whole
        self.user_backend = ""  # of the last `torch.compile` around the model
        self._warn_once = warn_once
        self._compilations: Counter[type] = Counter()
        self._broken: dict[type, str] = {}  # why the compiler has failed on that class
        self._reasons: dict[type, list[str]] = {}

    def run(self, name: str, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        call = partial(self._run, name, module, forward, args, kwargs)
        for each in surroundings:
            call = partial(each, call)
        return call()

    def _run(self, name: str, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        # Importing torch's compiler takes seconds.
        from relight.compiled import block
        from relight.compiled.cutting import Unfit

        kind = type(module)
        attempt = block.Attempt(name or "the model", self._refusal(kind))
        if engines.gathers_by_hand(module):
            return self._eagerly(name, _GATHERED, partial(forward, *args, **kwargs))
        if not (why := self.in_parts.get(name, "")):
            try:
                result = block.run(attempt, module, forward, args, kwargs)
            except Unfit as error:
                why = str(error)
                if isinstance(error, block.Broken):
                    self._broken[kind] = why
            else:
                self._compilations[kind] += attempt.was_traced
                return result
        if self._compilations[kind] >= _MOST_COMPILATIONS or kind in self._broken:
            return self._eagerly(name, why, partial(forward, *args, **kwargs))
        result = block.run_in_parts(attempt, forward, args, kwargs)
        if name not in self.in_parts:  # had the fault been the caller's, that would have raised it
            self._reasons.setdefault(kind, []).append(why)
        self.in_parts[name] = why
        return result if attempt.has_begun else self._eagerly(name, why, lambda: result)

    def _eagerly(self, name: str, why: str, run: Callable[[], Any]) -> Any:
        result = run()
        self.failures[name] = why
        self.in_parts.pop(name, None)
        self._warn_once(
            f"not compiled: {why}",
            f"{name or 'the model'} is not compiled, and runs eagerly: {why}. The numbers and the "
            "budget hold, and relight.report(model) lists such blocks.",
        )
        return result

    def _refusal(self, kind: type) -> str:
        if self._compilations[kind] >= _MOST_COMPILATIONS:
            return (
                f"its class has been compiled {_MOST_COMPILATIONS} times, for something in it that "
                "keeps changing, which TORCH_LOGS=recompiles shows"
            )
        if kind in self._broken:
            return self._broken[kind]
        reasons = self._reasons.get(kind, [])
        return reasons[-1] if len(reasons) >= _MOST_FAILURES else ""
