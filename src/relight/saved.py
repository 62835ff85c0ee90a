"""The one name of ours in a model that was saved whole. It must never move."""

from importlib import import_module
from typing import Any

FORMAT = 3


def restore(version: int, what: str, *fields: Any) -> Any:
    if version > FORMAT:
        raise ValueError(
            f"this model was saved by a later relight, in format {version}: upgrade relight"
        )
    if (
        version < 3 and what == "forward" and fields[2]
    ):  # False was the default, and forbade nothing
        fields[2]["settings"]["offload"] = fields[2]["settings"].get("offload") or None
    # Looked up by name, so that this stays below all that it makes.
    return import_module("relight.api").RESTORERS[what](*fields)
