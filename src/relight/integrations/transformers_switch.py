"""transformers' checkpointing switch, under its public names and its private one."""

from functools import cache
from typing import Any

from relight.integrations import switches


@cache
def take_over_switches() -> None:
    from transformers.modeling_utils import PreTrainedModel

    # Frameworks that bring their own checkpoint function call the private one.
    switches.take_over(PreTrainedModel, {"_set_gradient_checkpointing": switches.setting})
    for family in ("gradient", "activation"):  # renamed in 5.23
        patches = {
            f"{family}_checkpointing_enable": switches.enabling,
            f"{family}_checkpointing_disable": switches.disabling,
            f"is_{family}_checkpointing": switches.asking,
        }
        switches.take_over(PreTrainedModel, patches)


def patch(_: Any, takeover: Any) -> None:
    switches.on_request = takeover.take
    take_over_switches()
