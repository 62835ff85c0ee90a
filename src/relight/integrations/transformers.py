"""transformers: its checkpointing switch, its cache and its head. Checked against 5.17 and 5.27."""

import inspect
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial, wraps
from typing import Any

import torch
from torch import Tensor, nn

from relight import _torch
from relight.loss.head import HeadCall, swapped_forward
from relight.loss.lazy import defer
from relight.runtime import engines
from relight.runtime.block import obstacle
from relight.runtime.chunking import LossRoom
from relight.runtime.manager import Manager
from relight.runtime.whole_loss import own_loss
from relight.runtime.wrapping import Role, has_foreign_forward, manager_of
from relight.tape import recorder
from relight.tape.rules import Rule, register_operator

_CACHES = ("past_key_values", "cache", "cache_params", "past_key_value", "mems", "state")

# Set by `relight.install`: called for a model that asks for checkpointing and has no relight yet.
on_request: Callable[[nn.Module, bool], bool] | None = None

register_operator("transformers::grouped_mm_fallback", Rule(cost="PRODUCT"))


def is_pretrained_model(module: nn.Module) -> bool:
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(module, library.PreTrainedModel)


def head_of(model: Any) -> nn.Module | None:
    head = model.get_output_embeddings() if is_pretrained_model(model) else None
    return head if isinstance(head, nn.Module) else None


class Model(Role):
    """Around a transformers model that has blocks inside."""

    def __init__(self, manager: Manager, name: str) -> None:
        super().__init__(manager, name)
        take_over_switches()

    def compiled(self, module: Any, forward: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not args and "use_cache" in kwargs:
            kwargs = _without_unasked_cache(module, kwargs, kwargs)
        return forward(*args, **kwargs)

    def run(self, module: Any, forward: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        names = _parameter_names(type(module).forward)
        given = dict(zip(names, args, strict=False)) | kwargs
        if "use_cache" in names[len(args) :]:
            kwargs = _without_unasked_cache(module, given, kwargs)
        head = None if given.get("labels") is None else head_of(module)
        if head is None or recorder.current.recorder is not None or obstacle():
            return forward(*args, **kwargs)
        if not self.manager.settings.chunk_loss:
            with own_loss() as room:
                result = forward(*args, **kwargs)
            room.watch(getattr(result, "loss", None), getattr(result, "logits", None))
            return result
        if not _can_defer(head):
            self.manager.warn_once(
                "head",
                "chunk_loss=True does nothing here: the head is not a plain linear layer, or has "
                "hooks or parametrizations inside that must run exactly once.",
            )
            return forward(*args, **kwargs)
        is_bare = type(head).forward is nn.Linear.forward and not has_foreign_forward(head)
        # Looked up at every call: PEFT may have put an adapter on the head since `enable`.
        with swapped_forward(head, partial(self._defer, head, head.forward, is_bare)):
            return forward(*args, **kwargs)

    def _defer(self, head: Any, forward: Any, is_bare: bool, *args: Any, **kwargs: Any) -> Any:
        hidden = args[0] if len(args) == 1 and not kwargs else None
        if type(hidden) is not Tensor or hidden.ndim < 2 or not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        if not (hidden.requires_grad or any(each.requires_grad for each in head.parameters())):
            return forward(hidden)
        room = LossRoom(self.manager, hidden, self)
        width = _base_of(head).out_features
        # Ranks must agree on how they call a sharded head.
        if room.is_needless(4 * width * hidden.shape[:-1].numel()) and not engines.is_sharded(head):
            return forward(hidden)
        call = HeadCall(head, forward, hidden, room, _gathers_when_called, is_bare)
        device = hidden.device.type
        autocast = device != "meta" and torch.is_autocast_enabled(device)
        return defer(
            call,
            width,
            torch.get_autocast_dtype(device) if autocast else hidden.dtype,
        )


def _base_of(head: nn.Module) -> Any:
    """The layer under PEFT's wrappers."""
    if type(head) is nn.Linear:
        return head
    base = getattr(head, "original_module", head)
    return getattr(base, "base_layer", base)


def _can_defer(head: nn.Module) -> bool:
    """Whether the head gives the same on some rows as on all, and has no effect besides."""
    if type(head) is nn.Linear and "weight" not in vars(head) and not has_foreign_forward(head):
        return True
    base = _base_of(head)
    # Pruning, weight norm and parametrizations replace the weight by something computed.
    if not isinstance(base, nn.Linear) or "weight" not in dict(base.named_parameters()):
        return False
    return not any(
        (has_foreign_forward(each) and not hasattr(each, "_hf_hook"))  # accelerate's only moves
        or (each is not head and _torch.has_forward_hooks(each) and not _gathers_when_called(each))
        for each in head.modules()
    )


def _gathers_when_called(module: nn.Module) -> bool:
    return _torch.shard_kind(module) == "own" or engines.gathers_by_hand(module)


@cache
def _parameter_names(forward: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(forward).parameters)[1:]


def _without_unasked_cache(module: Any, given: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """A cache that only the config asks for would hold every key and value of a training step."""
    asked = any(given.get(name) is not None for name in ("use_cache", *_CACHES))
    return kwargs if asked or not module.training else {**kwargs, "use_cache": False}


@cache
def take_over_switches() -> None:
    """Make transformers' checkpointing switch work relight, on the models that relight manages.

    No layer's own flag is ever set, so nothing is checkpointed twice, and PEFT has no reason to
    refuse prefix tuning or aLoRA.
    """
    from transformers.modeling_utils import PreTrainedModel

    for family in ("gradient", "activation"):  # renamed in 5.23
        if not hasattr(PreTrainedModel, f"{family}_checkpointing_enable"):
            continue
        for verb, patch in (("enable", _enabling), ("disable", _disabling)):
            name = f"{family}_checkpointing_{verb}"
            setattr(PreTrainedModel, name, patch(getattr(PreTrainedModel, name)))
        name = f"is_{family}_checkpointing"
        setattr(PreTrainedModel, name, _asking(getattr(PreTrainedModel, name)))


def _enabling(original: Callable[..., None]) -> Callable[..., None]:
    @wraps(original)
    def enable(model: nn.Module, *args: Any, **kwargs: Any) -> None:
        offload = bool(kwargs.get("offload", args[2:] and args[2]))
        if (manager := manager_of(model)) is not None:
            settings = manager.settings
            manager.configure(replace(settings, offload=True) if offload else settings)
        elif on_request is None or not on_request(model, offload):
            original(model, *args, **kwargs)

    return enable


def _disabling(original: Callable[..., None]) -> Callable[..., None]:
    @wraps(original)
    def disable(model: nn.Module) -> None:
        if (manager := manager_of(model)) is not None:
            manager.paused = True
        else:
            original(model)

    return disable


def _asking(original: Any) -> property:
    def is_checkpointing(model: nn.Module) -> bool:
        manager = manager_of(model)
        return bool(original.fget(model)) if manager is None else not manager.paused

    return property(is_checkpointing, doc=original.__doc__)


def patch(_: Any, takeover: Any) -> None:
    global on_request
    on_request = takeover.take
    take_over_switches()
