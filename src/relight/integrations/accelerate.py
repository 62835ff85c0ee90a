"""accelerate's FSDP option for activation checkpointing, under `relight run`."""

from functools import wraps
from typing import Any


def patch(accelerator: Any, takeover: Any) -> None:
    apply_for_fsdp2: Any = getattr(accelerator, "fsdp2_apply_ac", None)
    prepare_model = accelerator.Accelerator.prepare_model
    # Up to 1.7, `prepare_model` applies the option for FSDP2 as well.
    versions = (1,) if apply_for_fsdp2 else (1, 2)

    def fsdp2_apply_ac(owner: Any, model: Any) -> Any:
        offload = getattr(owner.state.fsdp_plugin, "activation_checkpointing_offload", False)
        return model if takeover.take(model, bool(offload)) else apply_for_fsdp2(owner, model)

    @wraps(prepare_model)
    def prepare_without_stock(self: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        plugin = getattr(self.state, "fsdp_plugin", None)
        asked = plugin and plugin.activation_checkpointing and plugin.fsdp_version in versions
        if not (plugin and asked and takeover.take(model)):
            return prepare_model(self, model, *args, **kwargs)
        plugin.activation_checkpointing = False
        try:
            return prepare_model(self, model, *args, **kwargs)
        finally:
            plugin.activation_checkpointing = True

    if apply_for_fsdp2:
        accelerator.fsdp2_apply_ac = wraps(apply_for_fsdp2)(fsdp2_apply_ac)
    accelerator.Accelerator.prepare_model = prepare_without_stock
