"""Lets the compiler trace the hooks that collect hidden states, attentions and router logits.

They find their lists in a `ContextVar`, which it cannot read. Checked against transformers 5.27.
"""

import sys
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

from torch.compiler import is_dynamo_compiling

from relight.model import compiling

_MODULE = "transformers.utils.output_capturing"
_thread = threading.local()


def _with_traceable_outputs(run: Callable[[], Any]) -> Any:
    if (collector := getattr(sys.modules.get(_MODULE), "_active_collector", None)) is None:
        return run()
    _make_traceable(collector)
    outer = collector.get() or {}
    # With the lists of earlier layers in sight, each layer would be compiled for their lengths.
    own: dict[str, list[Any]] = {
        key: [] for key, x in outer.items() if type(x) is list and key != "hidden_states"
    }
    _thread.collected = outer | own
    token = collector.context_var.set(_thread.collected)
    try:
        return run()
    finally:
        collector.context_var.reset(token)
        del _thread.collected
        for key, found in own.items():
            outer[key] += found


@cache
def _make_traceable(collector: Any) -> None:
    def get() -> Any:
        if is_dynamo_compiling() and not collector.compiling and hasattr(_thread, "collected"):
            return _thread.collected
        return type(collector).get(collector)

    collector.get = get


compiling.surroundings.append(_with_traceable_outputs)
