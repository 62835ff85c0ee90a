"""ZeRO-3, which frees a weight after each submodule by swapping its `.data`.

Stages 1 and 2 need nothing.
"""

import sys
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor

from relight.integrations.scalers import SkipWatch
from relight.loss import lazy
from relight.runtime import engines
from relight.tape import recorder, rules

_MARKER = "ds_id"  # on every module and parameter that ZeRO-3 manages


def _gather(parameter: Any) -> Tensor:
    """A private copy of the whole weight. DeepSpeed's own fetch would disturb its prefetching."""
    group = parameter.ds_process_group
    shard = parameter.ds_tensor.detach().to(parameter.device)
    whole = shard.new_empty(shard.numel() * torch.distributed.get_world_size(group))
    torch.distributed.all_gather_into_tensor(whole, shard, group=group)
    if hasattr(parameter.ds_tensor, "ds_quant_scale"):
        raise NotImplementedError(
            "relight cannot replay ZeRO++'s quantised weights: turn off "
            "zero_quantized_nontrainable_weights."
        )
    gathered: Tensor = whole[: parameter.ds_numel].view(parameter.ds_shape)
    return gathered


def _off_the_tape(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with recorder.paused():
            return method(*args, **kwargs)

    return wrapper


@cache
def _prepare() -> None:
    """Its hooks run inside a block, and a tape must not touch the buffers that they move."""
    from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload

    rules.gatherers[_MARKER] = _gather  # not before, so that others need not look for the marker
    for name in ("pre_sub_module_forward_function", "post_sub_module_forward_function"):
        setattr(DeepSpeedZeRoOffload, name, _off_the_tape(getattr(DeepSpeedZeRoOffload, name)))


def prepare_if_loaded() -> None:
    """For `relight.checkpoint`, which has no module to look at."""
    if "deepspeed.runtime.zero.parameter_offload" in sys.modules:
        _prepare()


def patch(_: Any, takeover: Any) -> None:
    """DeepSpeed has a loss scaler of its own."""
    from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler

    update, watch = DynamicLossScaler.update_scale, SkipWatch(takeover)

    @wraps(update)
    def update_scale(self: Any, overflow: bool) -> None:
        watch.step(bool(overflow))
        update(self, overflow)

    DynamicLossScaler.update_scale = update_scale


engines.preparers[_MARKER] = _prepare
lazy.transparent_nodes.add("PreBackwardFunctionForModuleBackward")
