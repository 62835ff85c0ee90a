"""Activation checkpointing with the same numbers as plain training, in a budget of bytes."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from relight.api import checkpoint, disable, enable, pin, replayable
    from relight.errors import RelightWarning, ReplayError
    from relight.tools.check import check
    from relight.tools.report import log_to, report
    from relight.tools.takeover import install

__all__ = [
    "RelightWarning",
    "ReplayError",
    "check",
    "checkpoint",
    "disable",
    "enable",
    "install",
    "log_to",
    "pin",
    "replayable",
    "report",
]

_HOMES = {
    "RelightWarning": "errors",
    "ReplayError": "errors",
    "check": "tools.check",
    "install": "tools.takeover",
    "log_to": "tools.report",
    "report": "tools.report",
}


def __getattr__(name: str) -> Any:
    # On first use, so that the command line can answer without importing torch.
    if name not in __all__:
        raise AttributeError(f"module 'relight' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"relight.{_HOMES.get(name, 'api')}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
