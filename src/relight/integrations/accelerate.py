"""accelerate's FSDP option for activation checkpointing, under `relight run`."""

from functools import wraps
from typing import Any


def patch(accelerator: Any, takeover: Any) -> None:
    original = accelerator.fsdp2_apply_ac
    prepare_model = accelerator.Accelerator.prepare_model

    @wraps(original)
    def fsdp2_apply_ac(owner: Any, model: Any) -> Any:
        offload = getattr(owner.state.fsdp_plugin, "activation_checkpointing_offload", False)
        return model if takeover.take(model, bool(offload)) else original(owner, model)

    @wraps(prepare_model)
    def prepare_for_fsdp1(self: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        plugin = getattr(self.state, "fsdp_plugin", None)
        asked = plugin and plugin.activation_checkpointing and plugin.fsdp_version == 1
        if not (plugin and asked and takeover.take(model)):
            return prepare_model(self, model, *args, **kwargs)
        plugin.activation_checkpointing = False
        try:
            return prepare_model(self, model, *args, **kwargs)
        finally:
            plugin.activation_checkpointing = True

    accelerator.fsdp2_apply_ac = fsdp2_apply_ac
    accelerator.Accelerator.prepare_model = prepare_for_fsdp1
