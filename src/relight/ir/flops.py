"""How many FLOPs a call takes, from the sizes of its tensor arguments and of its first result."""

from collections.abc import Sequence
from math import prod

import torch

Sizes = Sequence[torch.Size]


def product(inputs: Sizes, result: torch.Size) -> float:
    return 2.0 * prod(result) * prod(inputs[0][-1:])


def product_with_bias_first(inputs: Sizes, result: torch.Size) -> float:
    return product(inputs[1:], result)


def convolution(inputs: Sizes, result: torch.Size) -> float:
    return 2.0 * prod(result) * prod(inputs[1][1:])


def attention(inputs: Sizes, _: torch.Size) -> float:
    """Causal, with heads before tokens. Full attention takes twice as many."""
    return 2.0 * prod(inputs[0]) * inputs[1][-2] if len(inputs[1]) >= 3 else 0.0


def attention_with_tokens_first(inputs: Sizes, _: torch.Size) -> float:
    return 2.0 * prod(inputs[0]) * inputs[1][-3] if len(inputs[1]) >= 3 else 0.0
