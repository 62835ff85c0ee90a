"""Leaf modules outside the blocks. A step may begin with one, and a head is one."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from relight.budget.gauge import can_follow
from relight.budget.loss_room import LOSS_BYTES_PER_LOGIT
from relight.compat import private
from relight.errors import is_out_of_memory
from relight.model import head, regions
from relight.model.compiling import compiled_tile
from relight.model.discovery import is_wide
from relight.model.fallbacks import obstacle
from relight.model.forward import Wrapper, first_tensor
from relight.rows.tiles.choice import TileChoice, TileHistory
from relight.rows.tiles.recorder import TilingRecorder
from relight.trace import recorder
from relight.values import engines


def _is_busy() -> bool:
    return bool(recorder.current.recorder or private.backward_id() >= 0 or obstacle())


def _may_tile(module: nn.Module, hidden: Tensor) -> bool:
    """Whether a layer outside the blocks may be tiled. A criterion's logits stay lazy."""
    return type(hidden) is Tensor and hidden.requires_grad and not engines.is_sharded(module)


class OuterWrapper(Wrapper):
    kind = "outer"

    def without_gradients(self, module: Any, forward: Any, args: Any, kwargs: Any) -> Any:
        if not self.is_head or self.manager.paused or head.is_decided() or _is_busy():
            return forward(*args, **kwargs)
        return head.decided(head.defer, self, module, forward, *args, **kwargs)

    def run(self, module: Any, forward: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        hidden = first_tensor((args, kwargs))
        if hidden is None or _is_busy():
            return forward(*args, **kwargs)
        engines.prepare()  # before the first block's own hooks
        step = self.manager.account.step(hidden.device, self, hidden.numel())
        if is_wide(module) or self.is_head:
            logits = hidden.shape[:-1].numel() * head.width_of(module)
            step.log.logits_bytes = max(step.log.logits_bytes, 4 * logits)
            if not (can_follow() or self.manager.options.chunk_loss):
                step.make_room(logits * (4 + LOSS_BYTES_PER_LOGIT))
            # With gradients in eval mode, somebody wants the logits, as for an attribution.
            if self.is_head and module.training and step.blocks_run and not head.is_decided():
                forward = partial(head.decided, head.defer, self, module, forward)
        elif step.log.is_tiled and _may_tile(module, hidden):
            # The last norm's backward would take more than a tiled block's.
            choice = TileChoice(step, TileHistory(), hidden.nbytes, drops_inputs=True)
            choice.compile = compiled_tile if self.manager.options.compile else None
            return regions.taped(forward, args, kwargs, partial(TilingRecorder, choice))
        try:
            return forward(*args, **kwargs)
        except RuntimeError as error:
            # Only a layer that is known to have no side effect can be run again.
            is_relieved = is_out_of_memory(error) and step.out_of_memory(error)
            if not is_relieved or type(module) is not nn.Linear:
                raise
        return forward(*args, **kwargs)
