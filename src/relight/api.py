"""The public functions that set relight up."""

from collections.abc import Callable, Iterable
from dataclasses import fields
from functools import partial
from typing import Any, TypeVar

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from relight.budget import rescue
from relight.budget.options import Options
from relight.compat import patching, private
from relight.errors import warn
from relight.integrations import (  # noqa: F401  (importing registers their rules)
    bitsandbytes,
    deepspeed,
    flash_attention,
    fsdp,
    liger,
    switches,
    transformers,
    transformers_outputs,
)
from relight.ir import ops, rules
from relight.model import discovery, regions, unused
from relight.model.blocks import BlockWrapper
from relight.model.fallbacks import compiled_checkpoint
from relight.model.forward import (
    Forward,
    Replicator,
    Wrapper,
    any_is_wrapped,
    blocks_in,
    unwrap,
    wrap,
    wrapper_of,
    wrappers_in,
)
from relight.model.manager import Manager
from relight.model.outer import OuterWrapper
from relight.replay import tape
from relight.sizes import parse_budget, warn_of_missing_unit
from relight.trace import functions, recorder, selftest
from relight.values import arming, engines, weights
from relight.values.kinds import tensors_in

M = TypeVar("M", bound=nn.Module)
T = TypeVar("T")
Blocks = nn.Module | type[nn.Module] | Iterable[nn.Module | type[nn.Module]]

# For what `relight run` says at exit.
latest_manager: Manager | None = None  # it holds no module
on_use: Callable[[], object] = lambda: None  # noqa: E731


def enable(
    model: M,
    budget: int | str = "auto",
    *,
    blocks: Blocks | None = None,
    fast: bool | None = None,
    chunk_loss: bool | nn.Module | None = None,
    offload: bool | None = None,
    compile: bool | None = None,
    tile: bool | None = None,
) -> M:
    """Checkpoint `model` in place, within a budget, and return it. Then train as before.

    Args:
        budget: The most that a step may take *beyond* weights, gradients and optimizer state. It
            is not the size of the card. Bytes, a size such as "20GiB", a share of the device such
            as "80%", "min" for as little as possible, or "auto" for the memory that is free.
        blocks: The modules, or module classes, to checkpoint. By default the repeated ones.
        fast: Allow all that changes only rounding: `chunk_loss`, `compile` and `tile`. What does
            not apply to the model is left out. Each of those options overrides it.
        chunk_loss: Never hold the full logits for a loss. That changes rounding. The head is a wide
            linear layer after the last block, or the module that is given here.
        offload: On a card, tensors go to host memory while the budget is short, within a quarter
            of what is free there. True allows half, and False forbids it.
        compile: Fuse each block's pointwise work with torch's compiler. It changes rounding.
        tile: Where a batch does not fit otherwise, do each block's row-wise work, such as its MLP,
            a few rows at a time. That changes rounding.

    Under "auto", a step that would surely run out of a card's memory takes `chunk_loss` and then
    `tile` by itself, unless they are False.

    Calling it again changes the settings. An option that the new call leaves out is turned off.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"relight.enable takes a torch.nn.Module, not {type(model).__name__}")
    named = [chunk_loss] if isinstance(chunk_loss, nn.Module) else []
    chunk_loss = True if named else chunk_loss
    flags: dict[str, Any] = {"fast": fast, "chunk_loss": chunk_loss, "offload": offload}
    flags |= {"compile": compile, "tile": tile}
    for name, flag in flags.items():
        if flag not in (True, False, None):
            raise TypeError(f"{name} takes True, False or None, not {flag!r}")
    options = Options.of(parse_budget(budget), **flags)
    found = discovery.find_blocks(model, blocks, named)
    outer = discovery.find_outer_leaves(model, found.values())
    outer |= {discovery.name_of_head(model, found.values(), each): each for each in named}
    heads = {*(named or discovery.find_heads(model, found.values()))}
    heads |= {x for x in map(transformers.head_of, model.modules()) if x is not None}
    if chunk_loss and not heads:
        warn(
            f"chunk_loss=True finds no head: {type(model).__name__} has no wide linear layer "
            "outside its blocks. Name the module that gives the logits: chunk_loss=model.head."
        )
    global latest_manager
    # Not that of an outer leaf, which two parts with settings of their own may share.
    known = wrapper_of(model) or next((wrapper for _, wrapper in blocks_in(model)), None)
    warn_of_missing_unit(budget)
    if known:
        _warn_of_lost_options(known.manager.options, options, flags)
    manager = latest_manager = known.manager if known else Manager(options)
    manager.configure(options)
    earlier = {wrapper.manager for _, wrapper in wrappers_in(model)}
    wanted: dict[nn.Module, tuple[type[Wrapper], str]] = {}
    for name, module in model.named_modules():
        if transformers.is_pretrained_model(module):
            wanted[module] = transformers.PretrainedWrapper, name
    wanted |= {module: (OuterWrapper, name) for name, module in outer.items()}
    wanted |= {module: (BlockWrapper, name) for name, module in found.items()}
    for module in model.modules():
        (kind, name), present = wanted.get(module, (None, "")), wrapper_of(module)
        if kind is None:
            unwrap(module)
        elif present and type(present) is kind and present.manager is manager:
            present.name = name  # it keeps what it has learnt
        else:
            wrap(module, kind(manager, name))
    for module, wrapper in wrappers_in(model):
        wrapper.is_head |= module in heads
    switches.lower_stock_flags(model)
    switches.switch(model, True)
    for each in earlier - {manager}:
        switches.recount(each)
    switches.take_over_imported()
    on_use()
    unused.watch(manager, found.values())
    engines.prepare()
    # With a GPU at hand, weights on the CPU may be about to move. The first step looks again.
    weight = next(model.parameters(), None)
    if weight is not None and weight.is_cuda == torch.cuda.is_available():
        manager.account.warn_if_too_large(weight.device)
    return model


def _warn_of_lost_options(before: Options, now: Options, flags: dict[str, Any]) -> None:
    names = ("fast", "offload") if before.fast else flags
    left_out = [name for name in names if flags[name] is None and not getattr(now, name)]
    if lost := [name for name in left_out if getattr(before, name)]:
        again, off = (", ".join(f"{name}={value}" for name in lost) for value in (True, False))
        warn(
            f"this call of enable turns off {' and '.join(lost)}, because each call sets every "
            f"option. Pass {again} again to go on as before, or {off} if that is what you want."
        )


def _restore_forward(module: nn.Module, inner: Any, state: dict[str, Any] | None) -> Forward:
    global latest_manager
    if state is None:
        return Forward(module, None, inner)
    saved = state["settings"]
    if "manager" not in saved:
        options = Options(**{f.name: saved.get(f.name, f.default) for f in fields(Options)})
        manager = saved["manager"] = Manager(options)
        manager.paused, manager.books.block_count = saved["paused"], saved["block_count"]
        latest_manager = latest_manager or manager
        switches.take_over_imported()
        on_use()
    kinds = BlockWrapper, OuterWrapper, transformers.PretrainedWrapper
    kind = next(each for each in kinds if each.kind == state["kind"])
    wrapper = kind(saved["manager"], state["name"])
    # An older file says only whether the whole model is off.
    wrapper.off = state.get("off", saved["paused"] and kind is not OuterWrapper)
    wrapper.is_head = state.get("is_head", False)
    return Forward(module, wrapper, inner)


RESTORERS = {"forward": _restore_forward, "replicator": Replicator}


def disable(model: M) -> M:
    """Undo `enable`, and return the model. A forward that waits for its backward still works.

    Once nothing else uses relight, torch is as it was before.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"relight.disable takes a torch.nn.Module, not {type(model).__name__}")
    managers = {wrapper.manager for _, wrapper in wrappers_in(model)}
    switches.raise_stock_flags(model)
    for module in model.modules():
        unwrap(module)
    for manager in managers:
        switches.recount(manager)
    rescue.stand_down()
    for weight in tensors_in(list(model.parameters())):
        arming.disarm_if_watched(weight)
    if not (any_is_wrapped() or tape.any_lives() or weights.lasting()):
        arming.disarm_all()  # torch cannot resize an armed storage by itself
        patching.undo_all()
    return model


def checkpoint(
    function: Callable[..., T],
    /,
    *args: Any,
    use_reentrant: bool | None = None,
    preserve_rng_state: bool = True,
    context_fn: Callable[..., Any] = torch.utils.checkpoint.noop_context_fn,
    determinism_check: str = "default",
    debug: bool = False,
    early_stop: bool = True,
    respect_saved_tensors_hooks: bool | None = None,
    **kwargs: Any,
) -> T:
    """A drop-in for `torch.utils.checkpoint.checkpoint` that runs `function` only once.

    It keeps nothing that it can replay. torch's options only tune its second run, so they make no
    difference here, except for those that ask to see or steer that run, which are refused.
    """
    if context_fn is not torch.utils.checkpoint.noop_context_fn:
        raise ValueError(
            "relight.checkpoint cannot honour context_fn: the function never runs a second time. "
            "Enter the forward context around the call, and use relight.enable(model, budget=...) "
            "in place of a selective policy."
        )
    if debug:
        raise ValueError(
            "relight.checkpoint cannot honour debug=True: there is no second run to compare. "
            "Leave it out, and use relight.check to compare with plain training."
        )
    if respect_saved_tensors_hooks:
        raise ValueError(
            "relight.checkpoint cannot honour respect_saved_tensors_hooks=True: outer hooks never "
            "see what a tape holds. Leave it out."
        )
    if determinism_check not in ("default", "none"):
        raise ValueError(f'determinism_check takes "default" or "none", not {determinism_check!r}')
    result: T
    if torch.compiler.is_compiling():
        result = compiled_checkpoint(function, partial(regions.taped, function), args, kwargs)
    else:
        on_use()
        result = regions.taped(function, args, kwargs)
    return result


def pin(tensor: Tensor) -> Tensor:
    """Inside a block: keep `tensor` as it is now, and never replay what made it. Returns it."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"relight.pin takes a tensor, not {type(tensor).__name__}")
    if not torch.compiler.is_compiling():
        recorder.pin(tensor)
    return tensor


def replayable(function: T, *, writes: Iterable[int] = (), rows: Iterable[int] = ()) -> T:
    """Declare that an `autograd.Function`, or a `torch.ops` operator, may be run again.

    You promise that the same arguments and generator state give the same results, and that it has
    no other effect than to overwrite the arguments at the places in `writes`. An operator's
    schema says that already. Returns `function`, so it works as a class decorator.

    `rows` lets `tile=True` go through one that has one result. You promise that, forward and
    backward, it mixes only the last axis of the arguments at these places.
    """
    rule = rules.Rule(tuple(writes), tuple(rows))
    for name, places in (("writes", rule.writes), ("rows", rule.rows)):
        if not all(type(place) is int and place >= 0 for place in places):
            raise ValueError(f"{name} takes places of arguments, counted from 0, not {places!r}")
    if isinstance(function, type) and issubclass(function, torch.autograd.Function):
        selftest.failure()  # so that an alias of its `apply`, bound after this, is seen
        functions.declare(function, rule)
    elif (operator := private.as_operator(function)) is not None:
        rules.register_operator(private.operator_name(operator), rules.Rule(rows=rule.rows))
        ops.known.clear()
    else:
        raise TypeError(
            "relight.replayable takes a subclass of torch.autograd.Function or a torch.ops "
            f"operator, not {function!r}. Ordinary functions need no declaration."
        )
    return function
