"""transformers: its cache and its head. Checked against 4.51, 5.17 and 5.27."""

import inspect
import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from torch import nn

from relight import runtime
from relight.budget import passes
from relight.compat.guard import guarded
from relight.integrations import switches, trl
from relight.ir.op import Kind
from relight.ir.rules import Rule, register_operator
from relight.model.fallbacks import obstacle
from relight.model.forward import Wrapper, first_tensor, swapped_forward
from relight.model.head import decided, defer
from relight.model.manager import Manager
from relight.trace import recorder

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
        switches.take_over("transformers.modeling_utils")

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
        # Without labels, an evaluation wants the logits themselves, as for an attribution.
        defers = given.get("labels") is not None or module.training
        return self._with_head(module, forward, args, kwargs, defers)

    def without_gradients(self, module: Any, forward: Any, args: Any, kwargs: Any) -> Any:
        """Runs a pass without gradients. Evaluation and reference passes get lazy logits."""
        generates = kwargs.get("use_cache") or any(kwargs.get(x) is not None for x in _CACHES)
        evaluates = kwargs.get("labels") is not None and self.manager.options.chunk_loss
        trains, given = (
            (module.training or evaluates) and not generates,
            first_tensor((args, kwargs)),
        )
        run = partial(self._with_head, module, forward, args, kwargs, trains)
        if not trains or given is None or recorder.current.recorder:
            return run()
        return guarded(passes.run, self.manager.books, given.device, given.numel(), run)

    def _with_head(self, module: Any, forward: Any, args: Any, kwargs: Any, defers: bool) -> Any:
        # Looked up at every call: PEFT may have put an adapter on the head since `enable`.
        head = head_of(module) if self.manager.options.chunk_loss else None
        if head is None or recorder.current.recorder is not None or obstacle():
            return forward(*args, **kwargs)
        own = partial(decided, partial(defer, self, head, head.forward) if defers else head.forward)
        with swapped_forward(head, own):
            return forward(*args, **kwargs)


@cache
def _parameter_names(forward: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(forward).parameters)[1:]


def _without_unasked_cache(module: Any, given: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Turns off a cache that only the config asks for: it would hold every key and value."""
    asked = any(given.get(name) is not None for name in ("use_cache", *_CACHES))
    return kwargs if asked or not module.training else {**kwargs, "use_cache": False}
