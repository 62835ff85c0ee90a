"""Opens models that were saved in format 1, which named these classes in this module's parts."""

import sys
from functools import partial
from typing import Any

from relight.saved import restore

_PARTS = "wrapping", "manager", "block", "part"

__path__: list[str] = []  # only a package may have parts
sys.modules.update({f"{__name__}.{name}": sys.modules[__name__] for name in _PARTS})


def __getattr__(name: str) -> Any:
    """The file's names for its classes, which are not today's."""
    if name not in _NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _NAMES[name]


class _SavedSettings:
    pass


class _SavedManager:
    def __setstate__(self, state: dict[str, Any]) -> None:
        self.settings = vars(state.pop("settings")) | state


def _role(kind: str, manager: _SavedManager, name: str) -> dict[str, Any]:
    return {"kind": kind, "name": name, "settings": manager.settings}


def _forward(module: Any, role: dict[str, Any] | None, inner: Any) -> Any:
    forward = restore(1, "forward", module, inner, role)
    forward.replicate = restore(1, "replicator", forward)  # the file asks for it next
    return forward


_NAMES = {
    "Settings": _SavedSettings,
    "Manager": _SavedManager,
    "Forward": _forward,
    "Block": partial(_role, "block"),
    "Part": partial(_role, "outer"),
    "Model": partial(_role, "pretrained"),
}
