"""Which blocks of one model are compiled, and why the others are not."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from relight.trace import recorder
from relight.values import engines

_MOST_COMPILATIONS = 8  # for one class of block, as in torch
_MOST_FAILURES = 2  # the first may be due to one block alone, as with a hook on it


class _Around(threading.local):
    is_inductor = False  # the user's own `torch.compile` around this call, which stands for ours
    is_watched = False  # by `relight.check`, whose hooks no compiler can trace


around = _Around()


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
        self.user_backend = ""  # of the last `torch.compile` around the model
        self._warn_once = warn_once
        self._compilations: Counter[type] = Counter()
        self._reasons: dict[type, list[str]] = {}

    def run(self, name: str, module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Importing torch's compiler takes seconds.
        from relight.compiled import block
        from relight.compiled.cutting import Unfit

        kind = type(module)
        attempt = block.Attempt(name or "the model", self._refusal(kind))
        try:
            if engines.gathers_by_hand(module):
                raise Unfit("its weights are gathered one module at a time")
            result = block.run(attempt, kind, forward, args, kwargs)
        except Unfit as error:
            why = str(error)
        else:
            self._compilations[kind] += attempt.was_traced
            if (present := recorder.current.recorder) is not None:
                present.writer.tracker.tape.runs_once = "it is compiled"
            return result
        result = forward(*args, **kwargs)  # if the fault is the caller's, this raises it plainly
        self.failures[name] = why
        self._reasons.setdefault(kind, []).append(why)
        self._warn_once(
            f"not compiled: {why}",
            f"{attempt.name} is not compiled, and runs on the eager tape: {why}. The numbers and "
            "the budget hold, and relight.report(model) lists such blocks.",
        )
        return result

    def _refusal(self, kind: type) -> str:
        if self._compilations[kind] >= _MOST_COMPILATIONS:
            return (
                f"its class has been compiled {_MOST_COMPILATIONS} times, for something in it that "
                "keeps changing, which TORCH_LOGS=recompiles shows"
            )
        reasons = self._reasons.get(kind, [])
        return reasons[-1] if len(reasons) >= _MOST_FAILURES else ""
