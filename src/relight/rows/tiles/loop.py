"""Runs a program tile by tile, as one node of the graph that saves only its inputs."""

from collections.abc import Container, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from relight.compat import generators, patches, private, settings
from relight.errors import ReplayError
from relight.rows.tiles.operation import Operation
from relight.rows.tiles.program import TileCall, TileProgram
from relight.rows.tiles.rows import order_of

Gradients = Sequence[Tensor | None]
Objects = Sequence[Sequence[Any]]  # for each line, what its Function takes besides tensors

_DRAWS = (
    "relight: a kernel that is declared with rows= has drawn random numbers in a tile, which its "
    "backward could not draw again. Declare it without rows=."
)


def run_in_tiles(program: TileProgram, objects: Objects, *inputs: Tensor) -> Tensor:
    output: Tensor = patches.unpatched_apply(_Tiled)(program, objects, *inputs)
    return output


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, program: TileProgram, objects: Objects, *inputs: Tensor) -> Tensor:
        ctx.program, ctx.objects = program, objects
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        device = next(each.device for each in inputs if each.ndim)
        size, stride, dtype, _ = program.outlines[program.output]
        output = torch.empty_strided(size, stride, dtype=dtype, device=device)
        with private.without_torch_function(), settings.LOCK:
            before = (
                generators.states_of(generators.generators_for(inputs, {}))
                if program.has_kernel
                else ()
            )
            for rows in program.ranges() if device.type != "meta" else ():
                tiles = _tiles_of(program, inputs, rows)
                program.rows[program.output].write(
                    output, rows, _run(program, objects, tiles, rows)
                )
            if generators.moved(before):
                raise ReplayError(_DRAWS)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        inputs, program, wanted = ctx.saved_tensors, ctx.program, ctx.needs_input_grad[2:]
        if gradient is None:
            return (None,) * (2 + len(inputs))
        # Somebody else's hooks would hold, or count, what each tile saves for a moment.
        own_hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
        with private.without_torch_function():
            if torch.is_grad_enabled() or private.batching_active():
                return (
                    None,
                    None,
                    *_backward_at_once(program, ctx.objects, inputs, wanted, gradient),
                )
            with own_hooks if private.top_saved_hooks() else nullcontext():
                return (
                    None,
                    None,
                    *_backward_in_tiles(program, ctx.objects, inputs, wanted, gradient),
                )


def _tiles_of(program: TileProgram, inputs: Sequence[Tensor], rows: range) -> list[Tensor]:
    pairs = zip(program.inputs, inputs, strict=True)
    return [
        whole if own is None else _without_gaps(program, own.read(whole, rows))
        for own, whole in pairs
    ]


def _without_gaps(program: TileProgram, tile: Tensor) -> Tensor:
    """Some rows of each sample lie apart, and a raw kernel may count on there being no gaps."""
    return tile.clone() if program.has_kernel and not tile.is_contiguous() else tile


def _run(
    program: TileProgram,
    objects: Objects,
    tiles: Sequence[Tensor],
    tile: range,
    unread: Container[TileCall] = (),
) -> Tensor:
    """On these rows, in the present grad mode, and otherwise under each call's own settings."""
    slots, grad = dict(enumerate(tiles)), torch.is_grad_enabled()
    with settings.LOCK, settings.Switcher() as switcher:
        for line, frees, others in zip(program.lines, program.frees, objects, strict=True):
            operation, rows, reads, makes = line
            switcher.set((grad, *operation.settings[1:]))
            tensors = [*[slots[slot] for slot in reads], *others]
            if line in unread:
                size = rows.size_of_tile(operation.results[0].size, len(tile))
                slots[makes[0]] = _unread_product(operation, tensors, size)
            else:
                slots.update(zip(makes, operation.on_tile(tensors, rows, tile), strict=True))
            for slot in frees:
                del slots[slot]
    return slots[program.output]


def _backward_in_tiles(
    program: TileProgram,
    objects: Objects,
    inputs: Sequence[Tensor],
    wanted: Sequence[bool],
    gradient: Tensor,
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
            total = part.to(torch.promote_types(part.dtype, torch.float32), copy=True)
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
            result = _run(program, objects, tiles, rows, program.unread)
        own = _without_gaps(program, program.rows[program.output].read(gradient, rows))
        torch.autograd.backward(result, own)
        del tiles, result, own
    for slot, total in enumerate(totals):
        totals[slot] = None if total is None else total.to(inputs[slot].dtype)
    return totals


def _backward_at_once(
    program: TileProgram,
    objects: Objects,
    inputs: Sequence[Tensor],
    wanted: Sequence[bool],
    gradient: Tensor,
) -> Gradients:
    """For `create_graph`, which would keep every tile anyway, and for a batch of gradients."""
    again = torch.is_grad_enabled()
    with private.without_batching(), torch.enable_grad():
        # One input may come from another, and the way through it is not this node's.
        aliases = [each.view_as(each) for each in inputs]
        result = _run(program, objects, aliases, range(program.length))
    sources = [alias for alias, is_wanted in zip(aliases, wanted, strict=True) if is_wanted]
    found = iter(torch.autograd.grad(result, sources, gradient, create_graph=again))
    return [next(found) if is_wanted else None for is_wanted in wanted]


def _unread_product(operation: Operation, tensors: list[Tensor], size: torch.Size) -> Tensor:
    tensors = [each.to(operation.results[0].dtype) for each in tensors]  # as autocast would
    left, right = (tensors[place] for place in operation.factors)
    bias = [each for place, each in enumerate(tensors) if place not in operation.factors]
    matrix = right.t() if operation.name == "linear" else right
    product: Tensor = patches.unpatched_apply(_UnreadProduct)(size, left, matrix, *bias)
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
