"""ZeRO-3, which frees a weight after each submodule by swapping its `.data`.

Stages 1 and 2 need nothing.
"""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn

from relight.integrations.scalers import SkipWatch
from relight.trace import recorder
from relight.values import engines
from relight.values.engines import Engine
from relight.values.views import copy_of

_MARKER = "ds_id"  # on every module and parameter that ZeRO-3 manages


def _gather(fetched: list[Any], read: list[Any]) -> dict[int, Tensor]:
    """Private, whole weights. DeepSpeed's own fetch would disturb its prefetching.

    Ranks may read different weights, such as experts. But DeepSpeed fetches the same on all of
    them, and whatever it fetched outside the tape is back by now, so all gather the same.
    """
    wanted = {id(each) for each in read}
    whole = {id(each): _from_start(each.data) for each in read if _is_there(each)}
    groups: dict[Any, list[Any]] = {}
    for _, parameter in sorted({each.ds_id: each for each in (*fetched, *read)}.items()):
        if not _is_there(parameter):
            groups.setdefault(parameter.ds_process_group, []).append(parameter)
    for group, parameters in groups.items():
        shards = [p.ds_tensor.detach().to(p.device).view(torch.uint8) for p in parameters]
        own, ranks = torch.cat(shards), torch.distributed.get_world_size(group)
        arrived = own.new_empty(ranks * len(own))
        torch.distributed.all_gather_into_tensor(arrived, own, group=group)
        parts = arrived.view(ranks, -1).split([len(each) for each in shards], 1)
        for parameter, part in zip(parameters, parts, strict=True):
            if id(parameter) in wanted:
                whole[id(parameter)] = part.clone(memory_format=torch.contiguous_format)
    return whole


def _is_there(parameter: Any) -> bool:
    return bool(parameter.ds_status.name == "AVAILABLE")


def _from_start(tensor: Tensor) -> Tensor:
    return copy_of(tensor) if tensor.storage_offset() else tensor


def _note_fetch(offload: Any, module: nn.Module) -> None:
    from deepspeed.runtime.zero.partitioned_param_coordinator import iter_params
    from deepspeed.utils import z3_leaf_module

    if (recording := recorder.current.recorder) is None:
        return
    tape = recording.writer.tracker.tape
    for parameter in iter_params(module, recurse=z3_leaf_module(module)):
        if id(parameter) not in tape.fetched:
            _refuse_what_cannot_be_gathered(offload, parameter.ds_tensor)
            tape.fetched[id(parameter)] = parameter
            tape.fetched_bytes += parameter.ds_numel * parameter.element_size()


def _refuse_what_cannot_be_gathered(offload: Any, shard: Any) -> None:
    if "nvme" in (offload.offload_device, getattr(shard, "final_location", None)):
        raise NotImplementedError(
            "relight cannot replay weights that ZeRO-3 keeps on NVMe: set offload_param's device "
            'to "cpu" or "none", or use stock checkpointing.'
        )
    for option in ("zero_quantized_weights", "zero_quantized_nontrainable_weights"):
        if getattr(offload, option):
            raise NotImplementedError(
                f"relight cannot replay ZeRO++'s quantised weights: turn off {option}, or use "
                "stock checkpointing."
            )


def _off_the_tape(method: Callable[..., Any], fetches: bool) -> Callable[..., Any]:
    @wraps(method)
    def wrapper(offload: Any, module: nn.Module) -> Any:
        with recorder.paused():
            if fetches:
                _note_fetch(offload, module)
            return method(offload, module)

    return wrapper


def _prepare() -> bool:
    """Its hooks run inside a block, and a tape must not touch the buffers that they move."""
    module: Any = sys.modules.get("deepspeed.runtime.zero.parameter_offload")
    if module is None:
        return False
    for when in ("pre", "post"):
        owner, name = module.DeepSpeedZeRoOffload, f"{when}_sub_module_forward_function"
        setattr(owner, name, _off_the_tape(getattr(owner, name), fetches=when == "pre"))
    return True


def patch(_: Any, takeover: Any) -> None:
    """DeepSpeed has a loss scaler of its own."""
    from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler

    update, watch = DynamicLossScaler.update_scale, SkipWatch(takeover)

    @wraps(update)
    def update_scale(self: Any, overflow: bool) -> None:
        watch.step(bool(overflow))
        update(self, overflow)

    DynamicLossScaler.update_scale = update_scale


engines.registered.append(
    Engine(
        "deepspeed",
        is_unit=lambda module: _MARKER in vars(module),
        manages=lambda module: False,
        transparent_nodes=("PreBackwardFunctionForModuleBackward",),
        marker=_MARKER,
        gather=_gather,
        prepare=_prepare,
    )
)
