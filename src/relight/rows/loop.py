"""Runs a program a few rows at a time, and sums the gradients of its inputs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from relight.compat import patches, private, settings
from relight.ir.rowwise import Form
from relight.rows.operation import Operation, as_tuple
from relight.rows.program import Program
from relight.rows.rows import Rows, widened
from relight.trace import recorder

Gradients = list[Tensor | None]
Finish = Callable[[Tensor, range], Tensor]  # from the program's output on these rows to a result
Seed = Callable[[Tensor, range], tuple[Tensor, Tensor]]  # to where backward starts, and with what

# From a tile's inputs and each line's other arguments to its output. None if it cannot be compiled.
CompiledTile = Callable[[Sequence[Tensor], list[Sequence[Any]]], Tensor | None]
SLICES = 8  # of the gradient of a loss's matrix, if it is made in another dtype than its sum has


@contextmanager
def unobserved() -> Iterator[None]:
    """Hides work from modes, tapes and saved-tensor hooks, which plain training did another time.

    A checkpoint would expect its second run to save the same tensors again.
    """
    lifted = []
    while (hooks := private.top_saved_hooks()) is not None:
        lifted.append(hooks)
        private.pop_saved_hooks()
    try:
        with recorder.paused(), private.without_torch_function():
            yield
    finally:
        for hooks in reversed(lifted):
            private.push_saved_hooks(*hooks)


def is_plain_backward() -> bool:
    return not (torch.is_grad_enabled() or private.batching_active())


@dataclass
class Loop:
    program: Program
    count: int
    objects: Sequence[Sequence[Any]] = ()  # for each line, those that its Function takes
    finish: Finish | None = None  # a loss's
    compiled: CompiledTile | None = None

    def forward(self, inputs: Sequence[Tensor], take: Callable[[range, Tensor], Any]) -> None:
        inputs = self._cast(inputs)
        for rows in self.program.ranges(self.count):
            take(rows, self._finished(self._run(self._tiles_of(inputs, rows), rows), rows))

    def backward(self, inputs: Sequence[Tensor], wanted: Sequence[bool], of: Tensor) -> Gradients:
        def seed(output: Tensor, rows: range) -> tuple[Tensor, Tensor]:
            own = self.program.output_rows.read(of, rows)
            return self._finished(output, rows), self._own(own, is_backward=True)

        if is_plain_backward():
            return self.gradients(inputs, wanted, seed)
        # At once: `create_graph` would keep every tile anyway, and a sum cannot take a batch.
        again, rows = torch.is_grad_enabled(), range(self.program.output_rows.length)
        with unobserved(), private.without_batching(), torch.enable_grad():
            # One input may come from another, and the way through it is not this loop's.
            aliases = [each.view_as(each) for each in inputs]
            result = self._finished(self._run(self._tiles_of(aliases, rows), rows), rows)
        sources = [alias for alias, is_wanted in zip(aliases, wanted, strict=True) if is_wanted]
        found = iter(torch.autograd.grad(result, sources, of, None, again, allow_unused=True))
        return [next(found) if is_wanted else None for is_wanted in wanted]

    def gradients(self, inputs: Sequence[Tensor], wanted: Sequence[bool], seed: Seed) -> Gradients:
        sums = _Sums(self, inputs)
        with unobserved():
            given, rows = [each.detach() for each in self._cast(inputs)], range(0)

            def train(slot: int, leaf: Tensor) -> Tensor:
                """Once for all tiles, if it is a weight."""
                leaf.requires_grad_()
                leaf.register_post_accumulate_grad_hook(lambda x: sums.collect(slot, rows, x))
                return leaf

            for rows in self.program.ranges(self.count):
                tiles = self._tiles_of(given, rows, is_backward=True)
                for slot, tile in enumerate(tiles):
                    if wanted[slot] and not tile.requires_grad:
                        tiles[slot] = train(slot, tile if tile._base is None else tile.detach())
                with torch.enable_grad():
                    torch.autograd.backward(*seed(self._run(tiles, rows, sums), rows))
                del tiles, tile
            del given
            totals = sums.totals.pop  # one by one, so that few exist in two dtypes
            return [
                totals(i).to(x.dtype) if i in sums.totals else None for i, x in enumerate(inputs)
            ]

    def _cast(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        casts = self.program.casts
        return [x.to(casts[slot]) if slot in casts else x for slot, x in enumerate(inputs)]

    def _finished(self, output: Tensor, rows: range) -> Tensor:
        return self.finish(output, rows) if self.finish else output

    def _tiles_of(
        self, inputs: Sequence[Tensor], rows: range, is_backward: bool = False
    ) -> list[Tensor]:
        pairs = zip(self.program.inputs, inputs, strict=True)
        return [x if own is None else self._own(own.read(x, rows), is_backward) for own, x in pairs]

    def _own(self, tile: Tensor, is_backward: bool) -> Tensor:
        """Copies a tile for raw or compiled code, which may need it dense and takes a pointer.

        Replay must find the code that forward ran, so only backward gives it other strides.
        """
        needs_copy = self.compiled and (not is_backward or private.is_copy_on_write(tile))
        return tile.clone() if self.program.is_raw or needs_copy else tile

    def _others(self, at: int, tiles: Sequence[Tensor], tile: range) -> Sequence[Any]:
        """A line's last arguments: a Function's objects, or where the groups end in this tile."""
        if (line := self.program.lines[at]).operation.rule.form is not Form.GROUPED:
            return self.objects[at] if self.objects else ()
        inner = line.rows.inner
        return [(tiles[line.reads[2]] - tile.start * inner).clamp(0, len(tile) * inner)]

    def _run(self, tiles: Sequence[Tensor], tile: range, sums: "_Sums | None" = None) -> Tensor:
        """Runs the program on one tile, each call under its own settings."""
        program, slots, grad = self.program, dict(enumerate(tiles)), torch.is_grad_enabled()
        others = [self._others(at, tiles, tile) for at in range(len(program.lines))]
        with settings.LOCK, settings.Switcher() as switcher:
            for at, line in enumerate(program.lines):
                operation, _, reads, makes = line
                switcher.set((grad and operation.settings[0], *operation.settings[1:]))
                if self.compiled and not at and (made := self.compiled(tiles, others)) is not None:
                    return made
                tensors = [*map(slots.__getitem__, line.own_reads), *others[at]]
                is_read = self.finish is not None or line not in program.unread
                matrix = reads[operation.factors[1]] if operation.has_one_matrix else None
                if sums and matrix is not None and (slots[matrix].requires_grad or not is_read):
                    add = partial(sums.add_product, matrix, operation.name == "linear")
                    slots[makes[0]] = _product(operation, tensors, is_read, add)
                else:
                    slots.update(zip(makes, as_tuple(program.templates[at](*tensors)), strict=True))
                for slot in program.frees[at]:
                    del slots[slot]
        return slots[program.output]


class _Sums:
    """Each tile's share is added as it arrives, so that no tile holds those of all weights."""

    def __init__(self, loop: Loop, inputs: Sequence[Tensor]) -> None:
        self.totals: dict[int, Tensor] = {}
        self._rows, self._inputs, self._is_loss = loop.program.inputs, inputs, bool(loop.finish)

    def _total(self, slot: int) -> Tensor:
        if slot not in self.totals:
            like, own = self._inputs[slot], self._rows[slot]
            dtype = widened(like.dtype)
            self.totals[slot] = (
                own.gradient_for(like) if own else torch.zeros_like(like, dtype=dtype)
            )
        return self.totals[slot]

    def collect(self, slot: int, rows: range, leaf: Tensor) -> None:
        part, leaf.grad = leaf.grad, None
        own, like = self._rows[slot], self._inputs[slot]
        if part is not None and type(own) is Rows and part.shape == like.shape:  # the only tile
            self.totals[slot] = part
        elif part is not None and own:
            own.write(self._total(slot), rows, part)
        elif part is not None:
            self._total(slot).add_(part)

    def add_product(self, slot: int, is_linear: bool, rows: Tensor, gradient: Tensor) -> None:
        """Adds a tile's weight gradient in place, since a head is too large for a temporary."""
        total = self._total(slot)
        left, right = (gradient.T, rows) if is_linear else (rows.T, gradient)
        if total.dtype is gradient.dtype:
            total.addmm_(left, right)
            return
        slices = SLICES if self._is_loss else 1
        for part, own in zip(total.chunk(slices), left.chunk(slices), strict=True):
            part += own @ right


def _product(operation: Operation, tensors: list[Tensor], is_read: bool, add: Any) -> Tensor:
    tensors = [each.to(operation.results[0].dtype) for each in tensors]  # as autocast would
    left, right = (tensors[place] for place in operation.factors)
    bias = [each for place, each in enumerate(tensors) if place not in operation.factors]
    matrix = right.t() if operation.name == "linear" else right
    compute = partial(operation.template, *tensors) if is_read else None
    product: Tensor = patches.unpatched_apply(_Product)(compute, add, left, matrix, *bias)
    return product


class _Product(torch.autograd.Function):
    """`rows @ matrix + bias`, whose matrix's gradient goes to `add`. Zeros, with no `compute`."""

    @staticmethod
    def forward(ctx: Any, compute: Any, add: Any, rows: Any, matrix: Any, *bias: Tensor) -> Any:
        ctx.save_for_backward(rows if matrix.requires_grad else None, matrix)
        ctx.set_materialize_grads(False)
        ctx.add, ctx.bias_sizes = add, [each.shape for each in bias]
        return compute() if compute else rows.new_zeros(()).expand(*rows.shape[:-1], matrix.size(1))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return (None,) * len(ctx.needs_input_grad)
        (rows, matrix), (_, _, of_rows, _, *of_bias) = ctx.saved_tensors, ctx.needs_input_grad
        flat = gradient.reshape(-1, gradient.shape[-1])
        with torch.autocast(flat.device.type, enabled=False):
            if rows is not None:
                ctx.add(rows.reshape(-1, rows.shape[-1]), flat)
            for_rows = (flat @ matrix.t()).unflatten(0, gradient.shape[:-1]) if of_rows else None
        pairs = zip(ctx.bias_sizes, of_bias, strict=True)
        for_bias = [gradient.sum_to_size(size) if is_wanted else None for size, is_wanted in pairs]
        return None, None, for_rows, None, *for_bias
