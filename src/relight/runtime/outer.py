"""Leaf modules outside the blocks. They are never replayed, but the budget has to cover them."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from relight.budget import whole_loss
from relight.compat import modules, private
from relight.errors import is_out_of_memory
from relight.record import recorder
from relight.runtime.forward import Wrapper, bytes_of, first_tensor
from relight.runtime.model import Manager
from relight.store.kinds import is_dense, tensors_in

_WORKING_COPIES = 4


class _Thread(threading.local):
    unwatched = False


_thread = _Thread()


@contextmanager
def unwatched() -> Iterator[None]:
    """For a caller that makes room for the head itself."""
    before, _thread.unwatched = _thread.unwatched, True
    try:
        yield
    finally:
        _thread.unwatched = before


class OuterWrapper(Wrapper):
    kind = "outer"

    def __init__(self, manager: Manager, name: str) -> None:
        super().__init__(manager, name)
        self.growth = 1.0  # bytes out per byte in, as last seen
        self.is_tied: bool | None = None

    def run(self, module: Any, forward: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        hidden = first_tensor((args, kwargs))
        busy = recorder.current.recorder or private.backward_id() >= 0
        busy = busy or (_thread.unwatched and _is_head(module))
        if busy or hidden is None or private.transforms_active() or not is_dense(hidden):
            return forward(*args, **kwargs)
        step = self.manager.step(hidden.device, self)
        nbytes = bytes_of(hidden)
        need, unseen = self._estimate(module, hidden, nbytes)
        if _is_head(module):
            log = step.log
            log.least_head_bytes = log.head_bytes = max(log.head_bytes, need)
            self.manager.head_ratio = need / max(nbytes, 1)
        elif not hidden.is_floating_point():
            # A tied head's gradient waits for the embedding's, and their sum is a third tensor.
            last = _largest_gradient(module) * (3 if self.is_tied else 1)
            step.log.last_bytes = max(step.log.last_bytes, last)
        step.make_room(need)
        try:
            result = forward(*args, **kwargs)
        except RuntimeError as error:
            # Only a layer that is known to have no side effect can be run again.
            if not (is_out_of_memory(error) and step.out_of_memory(error, False)):
                raise
            if type(module) is not nn.Linear:
                raise
            result = forward(*args, **kwargs)
        with private.without_torch_function():
            outputs = [each for each in tensors_in(result) if not isinstance(each, nn.Parameter)]
            self.growth = sum(map(bytes_of, outputs)) / max(nbytes, 1)
            # A bare function may have made the input, and this layer may save it.
            if (hidden if hidden._base is None else hidden._base).grad_fn is not None:
                step.ledger.count_storage(hidden)
            for output in outputs:
                storage = output.untyped_storage()
                if output._base is None or output.grad_fn is not None:
                    step.ledger.count(storage, min(storage.nbytes(), bytes_of(output)))
            if _is_head(module) and outputs:
                whole_loss.head_ran(step, outputs[0], _largest_gradient(module))
            if unseen and outputs:
                step.ledger.count_until_backward(outputs[0], unseen)
        return result

    def _estimate(self, module: Any, hidden: Tensor, nbytes: int) -> tuple[int, int]:
        """Its working memory, and what autograd will hold for it besides its result."""
        weight = _largest_gradient(module)
        if self.is_tied is None:
            others = [each for each in self.manager.modules if each is not module]
            shared = {id(p) for each in others for p in each.parameters(recurse=False)}
            self.is_tied = any(id(p) in shared for p in module.parameters())
        if not hidden.is_floating_point():  # an embedding, whose backward comes last
            # The chunked loss counts the gradient that waits for it by itself.
            waits = self.is_tied and not self.manager.options.chunk_loss
            return int(self.growth * nbytes), weight * waits
        if _is_head(module):
            weight *= not self.is_tied or self.manager.options.chunk_loss
            logits = hidden.numel() // max(hidden.shape[-1], 1) * module.out_features
            need = whole_loss.head_bytes(logits, hidden.element_size()) + weight
            return need, whole_loss.SAVED_PER_LOGIT * logits
        # A module written by hand, such as a norm, saves intermediates that no leaf returns.
        by_hand = not type(module).__module__.startswith("torch.")
        unseen = 4 * hidden.numel() if by_hand and weight else 0
        widest = 4 * hidden.numel() if by_hand else nbytes  # they tend to work in float32
        copies = _WORKING_COPIES + 2 * by_hand
        return int(copies * max(self.growth, 1) * widest) + unseen + weight, unseen


def _largest_gradient(module: nn.Module) -> int:
    return max([bytes_of(p) for p in modules.own_parameters(module) if p.requires_grad], default=0)


def _is_head(module: nn.Module) -> bool:
    """A widening linear layer outside the blocks is taken to feed a loss."""
    return isinstance(module, nn.Linear) and module.out_features > module.in_features
