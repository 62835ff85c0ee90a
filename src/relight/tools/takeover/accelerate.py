"""accelerate's FSDP option for activation checkpointing."""

from typing import Any

from relight.integrations.intercept import intercept
from relight.tools.takeover.state import Takeover


def patch(takeover: Takeover, module: Any) -> None:
    # Up to 1.7, `prepare_model` applies the option for FSDP2 as well.
    versions = (1,) if hasattr(module, "fsdp2_apply_ac") else (1, 2)

    def apply_for_fsdp2(original: Any, accelerator: Any, model: Any) -> Any:
        offload = getattr(accelerator.state.fsdp_plugin, "activation_checkpointing_offload", False)
        return model if takeover.take(model, bool(offload)) else original(accelerator, model)

    def prepare(original: Any, accelerator: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        plugin = getattr(accelerator.state, "fsdp_plugin", None)
        asked = plugin and plugin.activation_checkpointing and plugin.fsdp_version in versions
        if not (plugin and asked and takeover.take(model)):
            return original(accelerator, model, *args, **kwargs)
        plugin.activation_checkpointing = False
        try:
            return original(accelerator, model, *args, **kwargs)
        finally:
            plugin.activation_checkpointing = True

    intercept(module.Accelerator, "prepare_model", prepare)
    if 2 not in versions:
        intercept(module, "fsdp2_apply_ac", apply_for_fsdp2)
