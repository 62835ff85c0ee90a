"""transformers: its cache and its head. Checked against 4.51, 5.17 and 5.27."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from relight import runtime
from relight.budget import policy
from relight.budget.loss_room import LossRoom
from relight.compat import private
from relight.integrations import trl
from relight.integrations.transformers_switch import take_over_switches
from relight.ir.op import Kind
from relight.ir.rules import Rule, register_operator
from relight.model.fallbacks import obstacle
from relight.model.forward import Wrapper, first_tensor, swapped_forward
from relight.model.manager import Manager
from relight.rows.loss.head import HeadCall
from relight.rows.loss.lazy import deferring
from relight.trace import recorder
from relight.values import engines

_CACHES = ("past_key_values", "cache", "cache_params", "past_key_value", "mems", "state")

register_operator("transformers::grouped_mm_fallback", Rule(kind=Kind.PRODUCT, leaves_gaps=True))


def is_pretrained_model(module: nn.Module) -> bool:
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(module, library.PreTrainedModel)


def head_of(model: Any) -> nn.Module | None:
    head = model.get_output_embeddings() if is_pretrained_model(model) else None
    return head if isinstance(head, nn.Module) else None


Model = runtime.Model  # where format 1 looks for it


class PretrainedWrapper(Wrapper):
    """Around a transformers model that has blocks inside."""

    kind = "pretrained"

    def __init__(self, manager: Manager, name: str) -> None:
        super().__init__(manager, name)
        take_over_switches()

    def compiled(self, module: Any, forward: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not args and "use_cache" in kwargs:
            kwargs = _without_unasked_cache(module, kwargs, kwargs)
        return forward(*args, **kwargs)

    def run(self, module: Any, forward: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        trl.model_runs(self.manager)
        names = _parameter_names(type(module).forward)
        given = dict(zip(names, args, strict=False)) | kwargs
        if "use_cache" in names[len(args) :]:
            kwargs = _without_unasked_cache(module, given, kwargs)
        head = head_of(module) if self.manager.options.chunk_loss else None
        if head is not None and given.get("labels") is None and not module.training:
            head = None  # the caller wants the logits themselves, as for an attribution
        if head is None or recorder.current.recorder is not None or obstacle():
            return forward(*args, **kwargs)
        # Looked up at every call: PEFT may have put an adapter on the head since `enable`.
        with swapped_forward(head, partial(self._defer, head, head.forward)):
            return forward(*args, **kwargs)

    def _defer(self, head: Any, forward: Any, *args: Any, **kwargs: Any) -> Any:
        hidden = first_tensor((args, kwargs))
        if type(hidden) is not Tensor or not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        room = LossRoom(self.manager.account.step(hidden.device, self), hidden.nbytes)
        modules = list(head.modules())
        width = max(getattr(each, "out_features", 0) for each in modules)
        logits = width * hidden.shape[:-1].numel()
        call = HeadCall(room, any(map(engines.is_sharded, modules)))
        if call.may_choose and policy.leaves_logits_whole(room.step.memory, 4 * logits):
            return forward(*args, **kwargs)
        with deferring(call, width), _native_linear():
            result = forward(*args, **kwargs)
        if call.rows is None and type(result) is Tensor and result.requires_grad:
            cause = f"the head, a {type(head).__name__} that makes no plain call of F.linear,"
            room.hold(result)
            room.goes_whole(result.numel(), 0, cause)
        return result


@contextmanager
def _native_linear() -> Iterator[None]:
    """ZeRO-3 puts a Function in its place, so that autograd does not hold a gathered weight."""
    present = F.linear
    is_zero = str(present.__module__).startswith("deepspeed")
    F.linear = private.native_linear if is_zero else present
    try:
        yield
    finally:
        F.linear = present


@cache
def _parameter_names(forward: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(forward).parameters)[1:]


def _without_unasked_cache(module: Any, given: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """A cache that only the config asks for would hold every key and value of a training step."""
    asked = any(given.get(name) is not None for name in ("use_cache", *_CACHES))
    return kwargs if asked or not module.training else {**kwargs, "use_cache": False}
