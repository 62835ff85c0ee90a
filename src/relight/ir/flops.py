"""How many FLOPs a call takes, from the sizes of its tensor arguments and of its first result.

They are those of torch's `FlopCounterMode`, except that causal attention counts half: its kernels
skip what the mask hides. That module is imported late, since it imports Triton.
"""

from collections.abc import Sequence
from math import prod, sqrt
from typing import Any

import torch

Sizes = Sequence[torch.Size]
Constants = dict[str, Any]  # what a formula must know of a call besides its sizes


def product(inputs: Sizes, result: torch.Size) -> float:
    return 2.0 * prod(result) * prod(inputs[0][-1:])


def product_of_the_rest(inputs: Sizes, result: torch.Size) -> float:
    """Counts a product whose first argument is a bias, or the right factor."""
    return product(inputs[1:], result)


def summed_products(inputs: Sizes, result: torch.Size) -> float:
    return inputs[1][0] * product_of_the_rest(inputs, result)


def tensordot(inputs: Sizes, result: torch.Size) -> float:
    """The contracted axes are those that both factors have, and the result has not."""
    return 2.0 * sqrt(prod(inputs[0]) * prod(inputs[1]) * prod(result))


def bilinear(inputs: Sizes, result: torch.Size) -> float:
    _, left, right = inputs[2]
    return 2.0 * prod(result) * (left + 1) * right


def einsum(inputs: Sizes, result: torch.Size, equation: str = "") -> float:
    """Contracted from left to right. Without a shared axis to sum, a pair is only multiplied."""
    if not equation:
        return product(inputs, result) if inputs[1:] else 0.0
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = [_axes(term, size) for term, size in zip(left.split(","), inputs, strict=True)]
    kept = set(right) if arrow else {axis for axis in left if left.count(axis) == 1} | {"."}
    total, held = 0.0, terms[0]
    for place, term in enumerate(terms[1:], 2):
        both = held | term
        needed = {a for a in both if a[0] in kept or any(a in later for later in terms[place:])}
        summed = held.keys() & term.keys() - needed
        total += 2.0 * prod(both[axis] for axis in needed | summed) * bool(summed)
        held = {axis: both[axis] for axis in needed}
    return total


def _axes(term: str, size: torch.Size) -> dict[str, int]:
    """Gives the lengths of an einsum term's axes, by name, but for those that are broadcast."""
    before, _, after = term.partition("...")
    unnamed = [f".{n}" for n in reversed(range(len(size) - len(before) - len(after)))]
    return {a: n for a, n in zip([*before, *unnamed, *after], size, strict=True) if n != 1}


def equation_of(args: Sequence[Any], _: dict[str, Any]) -> Constants:
    return {"equation": args[0]} if args and type(args[0]) is str else {}


def convolution(inputs: Sizes, result: torch.Size, transposed: bool = False) -> float:
    from torch.utils.flop_counter import conv_flop_count

    batch = [1] * (len(inputs[1]) - len(result))
    return conv_flop_count([*batch, *inputs[0]], [*inputs[1]], [*batch, *result], transposed)


def transposition_of(args: Sequence[Any], kwargs: dict[str, Any]) -> Constants:
    return {"transposed": bool(args[6] if args[6:] else kwargs.get("transposed"))}


def recurrence(inputs: Sizes, _: torch.Size) -> float:
    """Every token meets every matrix once. The states have three axes."""
    return 2.0 * prod(inputs[0][:-1]) * sum(prod(size) for size in inputs[1:] if len(size) == 2)


def cell(inputs: Sizes, result: torch.Size) -> float:
    return recurrence([inputs[0], *[size for size in inputs if len(size) == 2][-2:]], result)


def attention(inputs: Sizes, result: torch.Size, causal: bool = False) -> float:
    """Counts attention whose tensors have heads before tokens."""
    *heads, queries, value_width = result
    return _attention(prod(heads), queries, inputs[1][-2], inputs[0][-1], value_width, causal)


def flash_attention(
    inputs: Sizes, result: torch.Size, causal: bool = False, tensors: int = 3, varlen: bool = False
) -> float:
    """Counts attention with tokens before heads, and its inputs packed into so many `tensors`.

    The lengths of a `varlen` batch are data, so its sequences are taken to be equally long.
    """
    keys = inputs[min(1, tensors - 1)][0 if varlen else 1]
    keys //= max(1, inputs[tensors][0] - 1) if varlen else 1
    return _attention(1, prod(result[:-1]), keys, inputs[0][-1], result[-1], causal)


def multi_head_attention(inputs: Sizes, result: torch.Size) -> float:
    """Four projections, and attention over all heads at once."""
    width = result[-1]
    projections = 2.0 * width * sum(map(prod, (*inputs[:3], result)))
    return projections + _attention(1, prod(result[:-1]), inputs[1][0], width, width, False)


def _attention(
    heads: int, queries: int, keys: int, width: int, value_width: int, causal: bool
) -> float:
    from torch.utils.flop_counter import sdpa_flop_count

    count: Any = sdpa_flop_count
    sizes = (queries, width), (keys, width), (keys, value_width)
    return float(count(*[(1, heads, *size) for size in sizes])) / (2 if causal else 1)


def causality_of(args: Sequence[Any], kwargs: dict[str, Any]) -> Constants:
    """Finds whether attention is causal: the first flag after the rate of dropout says so."""
    rate = next((place for place, each in enumerate(args) if type(each) in (float, int)), len(args))
    first = next((each for each in args[rate:] if type(each) is bool), False)
    return {"causal": bool(kwargs.get("is_causal", first))}
