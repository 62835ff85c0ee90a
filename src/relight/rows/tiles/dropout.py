"""Dropout in a stretch: its mask is drawn at once, as plain training draws it, and held as bits.

To draw it whole would take the very memory that tiles save. So it is drawn in pieces, on a device
that has been seen to draw the same that way.
"""

from functools import cache, lru_cache
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from relight.compat import generators
from relight.ir import rules
from relight.ir.op import Op, Summary

_BITS = 8  # in a byte of the mask
_PIECE_ON_A_CPU = 2**14
_TURNS_ON_A_GPU = 16  # elements for each thread: a piece must end where all threads end a turn
_TENSORS_IN_A_PIECE = 3  # the ones, the mask and the result
_CALLS_FOR_A_PIECE = 6


def _piece_on(device: torch.device) -> int:
    if device.type != "cuda":
        return _PIECE_ON_A_CPU
    card = torch.cuda.get_device_properties(device)
    threads: int = card.multi_processor_count * card.max_threads_per_multi_processor
    return _TURNS_ON_A_GPU * threads


def _shifts(device: torch.device) -> Tensor:
    return torch.arange(_BITS, dtype=torch.uint8, device=device)


def _draw_piece(count: int, p: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    stays = F.dropout(torch.ones(count, dtype=dtype, device=device), p).bool().view(torch.uint8)
    return (stays.view(-1, _BITS) << _shifts(device)).sum(-1, dtype=torch.uint8)


def draw(size: torch.Size, p: float, dtype: torch.dtype, *, device: torch.device) -> Tensor:
    """The mask of a contiguous tensor, with its last axis packed."""
    mask = torch.empty((*size[:-1], size[-1] // _BITS), dtype=torch.uint8, device=device)
    for part in mask.view(-1).split(_piece_on(device) // _BITS):
        part.copy_(_draw_piece(_BITS * len(part), p, dtype, device))
    return mask


def can_draw_for(values: Tensor) -> bool:
    """Whether this tensor's mask can be drawn in pieces. Alignment chooses a GPU's kernel."""
    is_plain = values.is_contiguous() and not values.storage_offset() and not values.is_meta
    is_even = values.ndim > 1 and values.numel() > 0 and values.shape[-1] % _BITS == 0
    is_fit = is_plain and is_even and values.is_floating_point()
    return is_fit and _draws_alike_in_pieces(values.dtype, values.device)


@cache
def _draws_alike_in_pieces(dtype: torch.dtype, device: torch.device) -> bool:
    """The same mask, and the same state of the generator after it."""
    count = 2 * _piece_on(device) + 3 * _BITS
    sources = generators.generators_for((), {"device": device})

    def outcome(way: Any, size: Any) -> tuple[Tensor, generators.Draws]:
        return way(size, 0.5, dtype, device=device), generators.states_of(sources)

    start = generators.states_of(sources)
    whole, end = generators.rewound(start, outcome, _draw_piece, count)
    joined, other_end = generators.rewound(start, outcome, draw, [count])
    return end == other_end and torch.equal(whole, joined)


@lru_cache(maxsize=256)  # traces compare ops by identity
def op_of_drawing(size: torch.Size, dtype: torch.dtype, device: torch.device) -> Op:
    count, each = prod(size), _TENSORS_IN_A_PIECE * dtype.itemsize
    piece = min(count, _piece_on(device))
    facts = Summary(
        -(-count // piece),
        moved_bytes=2 * each * count,
        calls=_CALLS_FOR_A_PIECE,
        scratch_bytes=each * piece,
    )
    return Op("dropout", pure=True, summary=facts)


def _masked(values: Tensor, mask: Tensor, p: float) -> Tensor:
    stays = (mask.unsqueeze(-1) >> _shifts(mask.device)).bitwise_and_(1).flatten(-2)
    if values.is_cpu:  # whose kernel rounds the factor to the dtype first
        return values * stays.to(values.dtype).div_(1 - p)
    return values * stays * (1 / (1 - p))


class Dropout(torch.autograd.Function):
    """With a mask that has been drawn."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, mask: Tensor, p: float) -> Tensor:
        ctx.save_for_backward(mask)
        ctx.p = p
        return _masked(values, mask, p)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _masked(gradient, ctx.saved_tensors[0], ctx.p), None, None


rules.register(Dropout, rules.Rule(rows=(0, 1)))
