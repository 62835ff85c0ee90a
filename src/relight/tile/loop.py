"""Runs a program tile by tile, as one node of the graph that saves only its inputs."""

from collections.abc import Container, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from relight.compat import patches, private, settings
from relight.tile.operation import Operation
from relight.tile.program import Line, Program
from relight.tile.rows import order_of

Gradients = Sequence[Tensor | None]


def run_in_tiles(program: Program, *inputs: Tensor) -> tuple[Tensor, ...]:
    outputs: tuple[Tensor, ...] = patches.apply_function(_Tiled, program, *inputs)
    return outputs


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, program: Program, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.program = program
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        device = next(each.device for each in inputs if each.ndim)
        outlines = [program.outlines[slot] for slot in program.outputs]
        outputs = [
            torch.empty_strided(size, stride, dtype=dtype, device=device)
            for size, stride, dtype, _ in outlines
        ]
        with private.without_torch_function():
            for rows in program.ranges() if device.type != "meta" else ():
                _forward_of_tile(program, inputs, outputs, rows)
        pairs = zip(outputs, outlines, strict=True)
        ctx.mark_non_differentiable(*[x for x, outline in pairs if not outline.requires_grad])
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        inputs, program, wanted = ctx.saved_tensors, ctx.program, ctx.needs_input_grad[1:]
        if all(each is None for each in gradients):
            return (None,) * (1 + len(inputs))
        # Somebody else's hooks would hold, or count, what each tile saves for a moment.
        own_hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
        with private.without_torch_function():
            if torch.is_grad_enabled() or private.batching_active():
                return None, *_backward_at_once(program, inputs, wanted, gradients)
            with own_hooks if private.top_saved_hooks() else nullcontext():
                return None, *_backward_in_tiles(program, inputs, wanted, gradients)


def _tiles_of(program: Program, inputs: Sequence[Tensor], rows: range) -> list[Tensor]:
    pairs = zip(program.inputs, inputs, strict=True)
    return [whole if own is None else own.read(whole, rows) for own, whole in pairs]


def _run(
    program: Program, tiles: Sequence[Tensor], tile: range, unread: Container[Line] = ()
) -> list[Tensor]:
    """On these rows, in the present grad mode, and otherwise under each call's own settings."""
    slots, grad = dict(enumerate(tiles)), torch.is_grad_enabled()
    with settings.LOCK, settings.Switcher() as switcher:
        for line, frees in zip(program.lines, program.frees, strict=True):
            operation, rows, reads, makes = line
            switcher.set((grad, *operation.settings[1:]))
            tensors = [slots[slot] for slot in reads]
            if line in unread:
                size = rows.size_of_tile(operation.results[0].size, len(tile))
                slots[makes[0]] = _unread_product(operation, tensors, size)
            else:
                slots.update(zip(makes, operation.on_tile(tensors, rows, tile), strict=True))
            for slot in frees:
                del slots[slot]
    return [slots[slot] for slot in program.outputs]


def _forward_of_tile(
    program: Program, inputs: Sequence[Tensor], outputs: Sequence[Tensor], rows: range
) -> None:
    results = _run(program, _tiles_of(program, inputs, rows), rows)
    for slot, whole, tile in zip(program.outputs, outputs, results, strict=True):
        program.rows[slot].write(whole, rows, tile)


def _backward_in_tiles(
    program: Program, inputs: Sequence[Tensor], wanted: Sequence[bool], gradients: Gradients
) -> Gradients:
    totals: list[Tensor | None] = [None] * len(inputs)

    def collect(slot: int, rows: range, leaf: Tensor) -> None:
        """As each arrives, so that a tile never holds the gradients of all weights."""
        part, leaf.grad, total = leaf.grad, None, totals[slot]
        if part is None:
            return
        if (own := program.inputs[slot]) is not None:
            if total is None:
                size, stride, dtype, _ = program.outlines[slot]
                total = torch.empty_permuted(
                    size, order_of(stride), dtype=dtype, device=part.device
                )
            own.write(total, rows, part)
        elif total is None:
            total = part.to(torch.promote_types(part.dtype, torch.float32))
        else:
            total.add_(part)
        totals[slot] = total

    for rows in program.ranges():
        tiles = [each.detach() for each in _tiles_of(program, inputs, rows)]
        for slot, tile in enumerate(tiles):
            if wanted[slot]:
                tile.requires_grad_().register_post_accumulate_grad_hook(
                    partial(collect, slot, rows)
                )
        with torch.enable_grad():
            results = _run(program, tiles, rows, program.unread)
        roots, seeds = [], []
        for slot, result, gradient in zip(program.outputs, results, gradients, strict=True):
            if gradient is not None and result.requires_grad:
                roots.append(result)
                seeds.append(program.rows[slot].read(gradient, rows))
        torch.autograd.backward(roots, seeds)
        del tiles, results, result, roots, seeds
    for slot, total in enumerate(totals):
        totals[slot] = None if total is None else total.to(inputs[slot].dtype)
    return totals


def _backward_at_once(
    program: Program, inputs: Sequence[Tensor], wanted: Sequence[bool], gradients: Gradients
) -> Gradients:
    """For `create_graph`, which would keep every tile anyway, and for a batch of gradients."""
    again = torch.is_grad_enabled()
    with private.without_batching(), torch.enable_grad():
        # One input may come from another, and the way through it is not this node's.
        aliases = [each.view_as(each) for each in inputs]
        results = _run(program, aliases, range(program.length))
    pairs = [(x, g) for x, g in zip(results, gradients, strict=True) if g is not None]
    pairs = [(result, gradient) for result, gradient in pairs if result.requires_grad]
    sources = [alias for alias, is_wanted in zip(aliases, wanted, strict=True) if is_wanted]
    roots, seeds = [x for x, _ in pairs], [g for _, g in pairs]
    found = iter(torch.autograd.grad(roots, sources, seeds, create_graph=again, allow_unused=True))
    return [next(found) if is_wanted else None for is_wanted in wanted]


def _unread_product(operation: Operation, tensors: list[Tensor], size: torch.Size) -> Tensor:
    tensors = [each.to(operation.results[0].dtype) for each in tensors]  # as autocast would
    left, right = (tensors[place] for place in operation.factors)
    bias = [each for place, each in enumerate(tensors) if place not in operation.factors]
    matrix = right.t() if operation.name == "linear" else right
    product: Tensor = patches.apply_function(_UnreadProduct, size, left, matrix, *bias)
    return product


class _UnreadProduct(torch.autograd.Function):
    """Has the gradients of `rows @ matrix + bias`, and zeros for its values."""

    @staticmethod
    def forward(ctx: Any, size: torch.Size, rows: Tensor, matrix: Tensor, *bias: Tensor) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[2] else None, matrix)
        ctx.bias_sizes = [each.shape for each in bias]
        return rows.new_zeros(()).expand(size)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (rows, matrix), (_, of_rows, of_matrix, *of_bias) = ctx.saved_tensors, ctx.needs_input_grad
        flat = gradient.reshape(-1, gradient.shape[-1])
        for_rows = (flat @ matrix.t()).unflatten(0, gradient.shape[:-1]) if of_rows else None
        for_matrix = None
        if of_matrix:  # in the matrix's own order, so that autograd need not copy it
            rows = rows.reshape(-1, rows.shape[-1])
            for_matrix = rows.t() @ flat if matrix.is_contiguous() else (flat.t() @ rows).t()
        pairs = zip(ctx.bias_sizes, of_bias, strict=True)
        for_bias = [gradient.sum_to_size(size) if is_wanted else None for size, is_wanted in pairs]
        return None, for_rows, for_matrix, *for_bias
