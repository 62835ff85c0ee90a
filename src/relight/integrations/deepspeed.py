"""ZeRO-3, which frees a weight after each submodule by swapping its `.data`.

Stages 1 and 2 need nothing.
"""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

from torch import Tensor, nn

from relight.compat import private
from relight.integrations import deepspeed_blocks
from relight.trace import recorder
from relight.values import engines
from relight.values.engines import Engine
from relight.values.views import copy_of

_MARKER = "ds_id"  # on every module and parameter that ZeRO-3 manages
_HOOKS = "deepspeed.runtime.zero.parameter_offload"


def _gather(fetched: list[Any], read: list[Any]) -> dict[int, Tensor]:
    """Has DeepSpeed fetch for each module again, as under stock checkpointing.

    So it prefetches, and keeps for backward what its limits allow. Ranks may read different
    weights, such as experts, but it fetches the same on all of them.
    """
    from deepspeed.runtime.zero import parameter_offload

    wanted = {id(each): each for each in read}
    whole = {key: _from_start(each.data) for key, each in wanted.items() if _is_there(each)}
    for offload, module in fetched:
        weights = _weights_of(module)
        if any(module.ds_id in each.ds_active_sub_modules for each in weights):
            continue  # its backward has begun, and must keep them
        offload.pre_sub_module_forward_function(module)
        parameter_offload.FWD_MODULE_STACK.pop()
        missing = wanted.keys() - whole.keys()
        whole |= {id(each): _from_start(each.data) for each in weights if id(each) in missing}
        offload.post_sub_module_forward_function(module)
    for key, weight in sorted(wanted.items(), key=lambda pair: pair[1].ds_id):
        if key not in whole:  # the block's own code had gathered it
            weight.all_gather()
            whole[key] = _from_start(weight.data)
            weight.partition()
    return whole


def _weights_of(module: nn.Module) -> list[Any]:
    from deepspeed.runtime.zero.partitioned_param_coordinator import iter_params
    from deepspeed.utils import z3_leaf_module

    return list(iter_params(module, recurse=z3_leaf_module(module)))


def _is_there(parameter: Any) -> bool:
    return bool(parameter.ds_status.name == "AVAILABLE")


def _from_start(tensor: Tensor) -> Tensor:
    return copy_of(tensor) if tensor.storage_offset() else tensor


def _note_fetch(offload: Any, module: nn.Module) -> None:
    if (recording := recorder.current.recorder) is not None and (weights := _weights_of(module)):
        for weight in weights:
            _refuse_what_cannot_be_gathered(offload, weight.ds_tensor)
        recording.writer.tracker.tape.fetched.append((offload, module))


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
        if deepspeed_blocks.is_covered(module):
            if fetches:
                sys.modules[_HOOKS].FWD_MODULE_STACK.append(module)  # which the next hook pops
            return None
        with recorder.paused():
            if fetches:
                deepspeed_blocks.widen_if_tiled(offload, module)
                _note_fetch(offload, module)
            return method(offload, module)

    return wrapper


def _prepare() -> bool:
    """Its hooks run inside a block, and a tape must not touch the buffers that they move."""
    module: Any = sys.modules.get(_HOOKS)
    if module is None:
        return False
    for when in ("pre", "post"):
        owner, name = module.DeepSpeedZeRoOffload, f"{when}_sub_module_forward_function"
        setattr(owner, name, _off_the_tape(getattr(owner, name), fetches=when == "pre"))
    return True


engines.registered.append(
    Engine(
        "deepspeed",
        is_unit=lambda module: _MARKER in vars(module),
        manages=lambda module: False,
        transparent_nodes=("PreBackwardFunctionForModuleBackward",),
        marker=_MARKER,
        gather=_gather,
        is_held=deepspeed_blocks.is_held,
        plain_forms={"LinearFunctionForZeroStage3": private.native_linear},
        prepare=_prepare,
    )
)
