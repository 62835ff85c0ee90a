"""diffusers' checkpointing switch."""

from functools import cache
from typing import Any

from relight.integrations import switches


@cache
def take_over_switches() -> None:
    from diffusers.models.modeling_utils import ModelMixin

    patches = {
        "enable_gradient_checkpointing": switches.enabling,
        "disable_gradient_checkpointing": switches.disabling,
        "_set_gradient_checkpointing": switches.setting,
        "is_gradient_checkpointing": switches.asking,
    }
    switches.take_over(ModelMixin, patches)


def patch(_: Any, takeover: Any) -> None:
    switches.on_request = takeover.take
    take_over_switches()
