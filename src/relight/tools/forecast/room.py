"""How much of a device is left for a step's peak."""

from typing import NamedTuple

from relight.budget.policy import CUDA_SHARE
from relight.tools.forecast.question import Question

_CONTEXT = 3 * 2**28  # CUDA's context, its kernels and cuBLAS's workspaces
_COLLECTIVES = 2**30  # NCCL's buffers
# What a step needs of CUDA's default allocator per byte of its peak, in a simulation of it.
_HOLES, _HOLES_OF_STOCK = 1.2, 1.1


class Room(NamedTuple):
    context: int  # not torch's to use
    budget: int
    for_stock: int


def room_on(question: Question, state_bytes: int, update_bytes: int) -> Room:
    """Of a size alone, a tenth is set aside. A named card is known to be a GPU."""
    memory = question.memory or 0
    if question.gpu is None:
        context, holes = memory - int(CUDA_SHARE * memory), (1.0, 1.0)
    else:
        context, holes = _CONTEXT + _COLLECTIVES * (question.gpus > 1), (_HOLES, _HOLES_OF_STOCK)
    left = memory - context - state_bytes
    return Room(context, *(int(left / each) * (left > update_bytes) for each in holes))
