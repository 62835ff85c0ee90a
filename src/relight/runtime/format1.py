"""Opens models that were saved in format 1, which named these classes."""

from functools import partial
from typing import Any

from relight.saved import FORMAT, restore

MODULES = "wrapping", "manager", "block", "part"  # of `relight.runtime`, where they were


class Settings:
    pass


class Manager:
    def __setstate__(self, state: dict[str, Any]) -> None:
        self.settings = vars(state.pop("settings")) | state


def _role(kind: str, manager: Manager, name: str) -> dict[str, Any]:
    return {"kind": kind, "name": name, "settings": manager.settings}


Block, Part, Model = (partial(_role, kind) for kind in ("block", "outer", "pretrained"))


def Forward(module: Any, role: dict[str, Any] | None, inner: Any) -> Any:
    forward = restore(FORMAT, "forward", module, inner, role)
    forward.replicate = restore(FORMAT, "replicator", forward)  # the file asks for it next
    return forward
