"""Fused attention in groups of heads. Heads are to it what rows are to an MLP.

A card's kernel takes about four times its queries as workspace in backward. Each group is a call
of its own on the tape, so that is taken for one group at a time.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_MOST_GROUPS = 4
_HEADS = -3
_NAMES = "query", "key", "value", "attn_mask", "dropout_p", "is_causal"


def backward_bytes(query: Tensor) -> int:
    """Estimates attention's backward: arguments, result, their gradients and workspace."""
    return 9 * query.nbytes


def in_groups(args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """The result of that call of `scaled_dot_product_attention`. None if it must stay whole."""
    options = dict(zip(_NAMES, args, strict=False)) | kwargs
    given = [options.pop(name, None) for name in _NAMES[:4]]
    tensors = [each for each in given if each is not None]
    if options.get("dropout_p") or any(x.is_nested or x.ndim != 4 for x in tensors):
        return None  # other groups would draw other numbers
    heads = [each.shape[_HEADS] for each in given[:3]]
    # With one head in a group, its result would not show how the kernel lays heads out.
    count = math.gcd(_MOST_GROUPS, *heads, heads[0] // 2 if heads[0] % 2 == 0 else 1)
    if count == 1 or any(x.shape[_HEADS] % count and x.shape[_HEADS] > 1 for x in tensors):
        return None

    def parts(tensor: Tensor | None) -> Any:
        if tensor is None or tensor.shape[_HEADS] == 1:
            return [tensor] * count
        return tensor.chunk(count, _HEADS)

    groups = zip(*map(parts, given), strict=True)
    made = [F.scaled_dot_product_attention(*group, **options) for group in groups]
    # The result is laid out as the kernel's, in which the heads of one token mostly lie together.
    axes = (1, 2) if made[0].transpose(1, 2).is_contiguous() else (1, 1)
    return torch.cat([each.transpose(*axes) for each in made], axes[1]).transpose(*axes)
