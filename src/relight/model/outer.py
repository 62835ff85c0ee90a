"""Leaf modules outside the blocks. A step may begin with one, and a head is one."""

from functools import partial
from typing import Any

from torch import nn

from relight.budget.gauge import can_follow
from relight.budget.loss_room import LOSS_BYTES_PER_LOGIT
from relight.compat import private
from relight.errors import is_out_of_memory
from relight.model import head, regions
from relight.model.compiling import compiled_tile
from relight.model.fallbacks import obstacle
from relight.model.forward import Wrapper, first_tensor
from relight.rows.tiles.choice import TileChoice, TileHistory
from relight.rows.tiles.recorder import TilingRecorder
from relight.trace import recorder
from relight.values import engines


class OuterWrapper(Wrapper):
    kind = "outer"

    def run(self, module: Any, forward: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        hidden = first_tensor((args, kwargs))
        is_busy = recorder.current.recorder or private.backward_id() >= 0
        if is_busy or hidden is None or obstacle():
            return forward(*args, **kwargs)
        engines.prepare()  # before the first block's own hooks
        if head.is_called_by_hand(self.manager, module):
            return head.defer(self, module, forward, *args, **kwargs)
        step = self.manager.account.step(hidden.device, self, hidden.numel())
        # A widening linear layer outside the blocks is taken to feed a loss.
        if isinstance(module, nn.Linear) and module.out_features > module.in_features:
            logits = hidden.numel() // max(module.in_features, 1) * module.out_features
            step.log.logits_bytes = max(step.log.logits_bytes, 4 * logits)
            if not (can_follow() or self.manager.options.chunk_loss):
                step.make_room(logits * (4 + LOSS_BYTES_PER_LOGIT))
        elif step.log.is_tiled and hidden.requires_grad and not engines.is_sharded(module):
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
