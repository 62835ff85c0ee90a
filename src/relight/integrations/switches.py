"""What a library's checkpointing switch does to relight, for a whole model or for one part.

No layer's own flag is left set, so nothing is checkpointed twice, and PEFT has no reason to refuse
prefix tuning or aLoRA.
"""

import sys
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import replace
from functools import cache, partial
from typing import Any

from torch import nn

from relight.integrations.intercept import intercept
from relight.model.discovery import NoBlocksError, find_blocks
from relight.model.forward import blocks_in, mend, wrapper_of, wrappers_in
from relight.model.manager import Manager

# How transformers and diffusers, and how timm, switch on their own checkpointing.
STOCK_FLAGS = ("gradient_checkpointing", "grad_checkpointing")
_LOWERED = "_relight_switched_off"

# Set by `relight.install`: enables a model that asks for checkpointing, and says whether it could.
on_request: Callable[[nn.Module, bool], bool] | None = None

_in_stock: ContextVar[bool] = ContextVar("in_stock", default=False)


def switch(part: nn.Module, on: bool) -> None:
    """Pauses or resumes relight in `part`.

    Outer leaves keep counting while any block is on, since the budget has to cover them.
    """
    managers = set()
    for module, wrapper in wrappers_in(part):
        mend(module)
        if wrapper.kind != "outer":
            wrapper.off = not on
            managers.add(wrapper.manager)
    for manager in managers:
        manager.paused = manager.paused and not on
        recount(manager)


def recount(manager: Manager) -> None:
    """Counts the blocks that are on, after some were switched, wrapped or unwrapped."""
    count = 0
    for module in list(manager.books.inventory.modules):
        wrapper = wrapper_of(module)
        if wrapper is None or wrapper.manager is not manager:
            continue
        if wrapper.kind == "block":
            count += not wrapper.off
        elif inside := [block.off for _, block in blocks_in(module)]:
            wrapper.off = all(inside)
    manager.books.block_count, manager.plain_run = count, None
    manager.paused = manager.paused or not count


def is_on(part: nn.Module) -> bool:
    return any(not (each.off or each.manager.paused) for _, each in blocks_in(part))


def raised_stock_flags(part: nn.Module) -> list[tuple[nn.Module, str]]:
    """Finds the modules whose library checkpoints them, each with the name of its flag."""
    return [(x, flag) for x in part.modules() for flag in STOCK_FLAGS if vars(x).get(flag) is True]


def lower_stock_flags(part: nn.Module) -> None:
    for module, flag in raised_stock_flags(part):
        vars(module)[flag], vars(module)[_LOWERED] = False, flag


def raise_stock_flags(part: nn.Module) -> None:
    """Raises the flags that relight lowered, unless their part has been switched off since."""
    for module in part.modules():
        if flag := vars(module).pop(_LOWERED, None):
            vars(module)[flag] = is_on(module) or not any(blocks_in(module))


def bare_blocks(model: nn.Module) -> list[nn.Module]:
    """The blocks outside every part that relight was enabled on."""
    inside = {module for block, _ in blocks_in(model) for module in block.modules()}
    with suppress(NoBlocksError):
        found = find_blocks(model).values()
        return [block for block in found if block not in inside and not any(wrappers_in(block))]
    return []


def _is_enabled(model: nn.Module) -> bool:
    return wrapper_of(model) is not None or (any(blocks_in(model)) and not bare_blocks(model))


def _run_stock(call: Callable[[], object]) -> None:
    """Runs a library's own switch. The other switches that it calls stay the library's too."""
    token = _in_stock.set(True)
    try:
        call()
    finally:
        _in_stock.reset(token)


def _turn_on(model: nn.Module, stock: Callable[[], object], offload: bool = False) -> None:
    if _in_stock.get():
        stock()
        return
    is_enabled = _is_enabled(model)
    # What lies around an enabled part may have no block, and still hold the head.
    may_have_head = wrapper_of(model) is None and hasattr(model, "get_output_embeddings")
    if on_request is not None and (may_have_head or not is_enabled) and on_request(model, offload):
        return
    if not is_enabled:
        _run_stock(stock)
    _lower_where_enabled(model)
    if offload:
        for manager in {wrapper.manager for _, wrapper in blocks_in(model)}:
            manager.configure(
                replace(manager.options, offload=manager.options.offload is not False)
            )
    switch(model, True)


def _lower_where_enabled(model: nn.Module) -> None:
    if _is_enabled(model):
        lower_stock_flags(model)
    elif any(blocks_in(model)):
        for child in model.children():
            _lower_where_enabled(child)


def _enable(original: Any, model: nn.Module, /, *args: Any, **kwargs: Any) -> None:
    offload = bool(kwargs.get("offload", args[2:] and args[2]))
    _turn_on(model, partial(original, model, *args, **kwargs), offload)


def _disable(original: Any, model: nn.Module, /, *args: Any, **kwargs: Any) -> None:
    flagged = any(vars(each).get(flag) for each in model.modules() for flag in STOCK_FLAGS)
    # Not otherwise: it would try to remove hooks that were never added.
    if flagged or not any(wrappers_in(model)):
        _run_stock(partial(original, model, *args, **kwargs))
    switch(model, False)


def _set(original: Any, model: nn.Module, /, *args: Any, **kwargs: Any) -> None:
    """Stands in for a switch whose first argument is `enable`. Its checkpoint function is idle."""
    if kwargs.get("enable", args[0] if args else True):
        _turn_on(model, partial(original, model, *args, **kwargs))
    else:
        _disable(original, model, *args, **kwargs)


def _asking(original: Any) -> property:
    return property(lambda model: is_on(model) or original.fget(model), doc=original.__doc__)


_SWITCHES = {
    "gradient_checkpointing_enable": _enable,  # transformers
    "gradient_checkpointing_disable": _disable,
    "activation_checkpointing_enable": _enable,  # transformers, from 5.23 on
    "activation_checkpointing_disable": _disable,
    "enable_gradient_checkpointing": _enable,  # diffusers
    "disable_gradient_checkpointing": _disable,
    "_set_gradient_checkpointing": _set,  # both, for frameworks with a checkpoint of their own
    "set_grad_checkpointing": _set,  # timm
}
_QUESTIONS = "is_gradient_checkpointing", "is_activation_checkpointing"
# The classes that have switches, by the module that defines them. Each of timm's has its own.
_OWNERS: dict[str, Callable[[Any], list[type]]] = {
    "transformers.modeling_utils": lambda library: [library.PreTrainedModel],
    "diffusers.models.modeling_utils": lambda library: [library.ModelMixin],
    "timm.models": lambda _: [x for x in _family(nn.Module) if x.__module__.startswith("timm.")],
}


def _family(cls: type) -> set[type]:
    return {cls}.union(*map(_family, cls.__subclasses__()))


@cache
def take_over(library: str) -> None:
    """Patches the switches that the imported version of this module has."""
    for cls in _OWNERS[library](sys.modules[library]):
        for name in _SWITCHES.keys() & vars(cls):
            intercept(cls, name, _SWITCHES[name])
        for name in vars(cls).keys() & _QUESTIONS:
            setattr(cls, name, _asking(vars(cls)[name]))


def take_over_imported() -> None:
    """Patches the switches of diffusers and timm. `PretrainedWrapper` patches transformers'."""
    for library in ("diffusers.models.modeling_utils", "timm.models"):
        if library in sys.modules:
            take_over(library)
