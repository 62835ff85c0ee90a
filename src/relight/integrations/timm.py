"""timm's checkpointing switch, which each of its models defines for itself."""

from functools import cache
from typing import Any

from torch import nn

from relight.integrations import switches


@cache
def take_over_switches() -> None:
    """Importing `timm.models` defines all of its models."""
    seen: set[type] = set()
    waiting: list[type] = [nn.Module]
    while waiting:
        new: set[type] = set(waiting.pop().__subclasses__()) - seen
        seen |= new
        waiting += new
    for cls in seen:
        if cls.__module__.startswith("timm."):
            switches.take_over(cls, {"set_grad_checkpointing": switches.setting})


def patch(_: Any, takeover: Any) -> None:
    switches.on_request = takeover.take
    take_over_switches()
