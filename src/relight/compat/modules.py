"""The private parts of `nn.Module` and `nn.Parameter`."""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor


def has_forward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def has_backward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


def accumulation_hooks(parameter: Tensor) -> dict[int, Any]:
    """The hooks that run once its gradient is in, such as an optimizer fused into backward."""
    return parameter._post_accumulate_grad_hooks or {}


def gradient_hooks(tensor: Tensor) -> dict[int, Any] | None:
    return tensor._backward_hooks


def running_modules() -> Iterator[torch.nn.Module]:
    """Lists the modules being called on this thread, innermost first, with no hooks."""
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        if frame.f_code is _MODULE_CALL:
            yield frame.f_locals["self"]


_MODULE_CALL = torch.nn.Module._call_impl.__code__

# DataParallel copies a module's attributes, and a wrapped forward must follow the copy.
REPLICATE = "_replicate_for_data_parallel"


def is_fsdp_unit(module: torch.nn.Module) -> bool:
    # A miss of `hasattr` on a module costs an exception, and this runs for every block.
    return hasattr(type(module), "_get_fsdp_state") or "_fsdp_wrapped_module" in module._modules


def is_fsdp_managed(module: torch.nn.Module) -> bool:
    return bool(vars(module).get("_is_fsdp_managed_module"))
