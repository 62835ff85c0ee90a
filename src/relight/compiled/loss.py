"""A chunk's cross-entropy as one kernel, which leaves the gradient where the logits were."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from relight.compat import allocations, inductor

_has_failed = False


def cross_entropy(logits: Tensor, target: Tensor, counts: Tensor, factor: Tensor) -> Tensor | None:
    """The sum over the rows that count. None, with nothing written, if it cannot be compiled."""
    global _has_failed
    if _has_failed or len(logits) < 2:  # a single row would be compiled apart
        return None
    try:
        with (
            allocations.hidden(True),
            torch.no_grad(),
            torch.autocast(logits.device.type, enabled=False),
        ):
            return _compiled()(logits, target, counts, factor)
    except inductor.ERRORS:
        _has_failed = True
        return None


@cache
def _compiled() -> Callable[..., Tensor]:
    return torch.compile(_cross_entropy, fullgraph=True, dynamic=True)


def _cross_entropy(logits: Tensor, target: Tensor, counts: Tensor, factor: Tensor) -> Tensor:
    wide = logits.float()
    picked, total = wide.gather(-1, target), wide.logsumexp(-1, keepdim=True)
    is_target = torch.arange(logits.shape[-1], device=logits.device) == target
    logits.copy_(((wide - total).exp() - is_target.float()) * (counts * factor))
    return (total - picked).where(counts, 0).sum()
