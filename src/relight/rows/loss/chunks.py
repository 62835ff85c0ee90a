"""A loss over lazy logits, one chunk of rows at a time.

A cross-entropy that is summed takes each chunk's gradients in forward and only scales them in
backward, so the head is neither kept nor run again. Where that would be wrong, backward runs the
chunks again instead: for a result per row, in float16, whose unscaled gradients underflow, for a
second backward, and for gradients of gradients.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
import torch.nn.functional as F
from torch import Tensor

from relight.compat import private, settings
from relight.compat.guard import guarded
from relight.rows.loss.head import HeadCall, Operand, Product, unobserved

Formula = Callable[[dict[Product, Tensor]], Tensor]  # from the products' results to the logits
Finish = Callable[[Tensor, slice], Tensor]  # from the logits of these rows to their result

_SLICES = 8


@dataclass
class SummedCrossEntropy:
    target: Tensor
    ignore_index: int
    label_smoothing: float

    def __call__(self, logits: Tensor, rows: slice) -> Tensor:
        return F.cross_entropy(
            logits,
            self.target[rows],
            ignore_index=self.ignore_index,
            label_smoothing=self.label_smoothing,
            reduction="sum",
        )

    def _counted(self, rows: slice) -> tuple[Tensor, Tensor]:
        counts = (self.target[rows] != self.ignore_index)[:, None]
        return self.target[rows, None].where(counts, 0), counts

    def fused(self, kernel: Any, logits: Tensor, rows: slice, factor: Tensor) -> Tensor | None:
        loss: Tensor | None = kernel(logits, *self._counted(rows), factor)
        return loss

    def in_place(self, logits: Tensor, rows: slice, factor: Tensor) -> tuple[Tensor, Tensor]:
        """The loss, and its gradient where the logits were. Autograd would make two more copies."""
        target, counts = self._counted(rows)
        picked = logits.sub_(logits.amax(-1, keepdim=True)).gather(-1, target)
        total = logits.exp_().sum(-1, keepdim=True)
        share = (counts * factor).to(logits.dtype)
        logits.mul_(share / total).scatter_add_(-1, target, -share)
        return (total.log() - picked).where(counts, 0).sum(), logits


@dataclass
class Job:
    head: HeadCall
    products: list[Product]
    formula: Formula
    rows: Tensor  # for each row of the logits, its row of the flattened hidden states
    width: int
    finish: Finish
    steps: int  # of the formula, that autograd saves something for
    divisor: Tensor | None = None  # of a summed loss. None: a result for each row
    works_in_place: bool = False  # the logits end up in float32, and autograd has not saved them
    is_bare: bool = False  # they are the one product's result, and at most cast to float32
    state: settings.Settings = field(default_factory=settings.all_settings)
    count: int = 1

    def run(
        self, scale: Tensor | None, graph: bool = False, batched: bool = False
    ) -> tuple[Tensor, list[Any]]:
        """The result, and for each product's edges the gradients of `scale` times it, if any."""
        with _unbatched(), torch.set_grad_enabled(graph or batched):
            sums = [_Gradients(each, scale is not None, graph or batched) for each in self.products]
        if scale is not None and self.divisor is not None:
            scale = scale / self.divisor.clamp(min=1)
        results, size = [], -(-len(self.rows) // self.count)
        with settings.Switcher() as switcher, unobserved():
            for start in range(0, len(self.rows), size):
                rows = slice(start, start + size)
                results.append(self._chunk(rows, sums, scale, graph, switcher))
        gradients = [gradient for each in sums for gradient in each.totals]
        if self.divisor is None:
            return torch.cat(results), gradients
        dtype = results[0].dtype
        total = torch.stack(results).sum(dtype=torch.promote_types(dtype, torch.float32))
        return (total / self.divisor).to(dtype), gradients

    def _chunk(
        self,
        rows: slice,
        sums: list["_Gradients"],
        scale: Tensor | None,
        graph: bool,
        switcher: settings.Switcher,
    ) -> Tensor:
        indices = self.rows[rows]
        with _unbatched():
            results = {each.product: each.product_of(indices, switcher) for each in sums}
        switcher.set(self.state)
        is_in_place = self.works_in_place and scale is not None and not sums[0].graph
        entropy = (
            self.finish if is_in_place and isinstance(self.finish, SummedCrossEntropy) else None
        )
        result, root = None, results[self.products[0]]
        if entropy and scale is not None and self.is_bare and self.head.kernel:
            result = entropy.fused(self.head.kernel, seed := root.detach(), rows, scale)
        if result is None:
            root = self.formula(results)
            del results
            if scale is None:
                return self.finish(root, rows).detach()
            if entropy:
                result, seed = entropy.in_place(root.detach(), rows, scale)
            else:
                root = self.finish(root, rows)
                result, seed = root.detach(), (scale if self.divisor is not None else scale[rows])
        inputs = [tensor for each in sums for tensor in each.asked.values()]
        options = {"create_graph": graph, "allow_unused": True}
        with torch.autocast(root.device.type, enabled=False):  # as around an ordinary backward
            found = iter(torch.autograd.grad(root, inputs, seed.to(root.dtype), **options))
        for each in sums:
            each.add(indices, [next(found) for _ in each.asked])
        return result


def _unbatched() -> Any:
    return private.without_batching() if private.batching_active() else nullcontext()


class _Gradients:
    """Of one product's hidden states, weight and bias, summed over the chunks."""

    def __init__(self, product: Product, wanted: bool, graph: bool) -> None:
        self.product, self.graph = product, graph
        self.wanted = [wanted and each.requires_grad for each in product.edges]
        self.inputs = product.in_graph() if graph else product.values()
        self.totals: list[Any] = [None] * len(self.inputs)
        self.asked: dict[int, Tensor] = {}  # by place, what autograd gives a chunk's gradient of
        if self.wanted[0]:
            first, is_sum = self.inputs[0], type(product) is Operand and not graph
            dtype = torch.promote_types(first.dtype, torch.float32) if is_sum else first.dtype
            self.totals[0] = first.new_zeros(first.shape, dtype=dtype)
        if any(self.wanted[1:2]) and not graph:
            self.totals[1] = torch.zeros_like(self.inputs[1])

    def _own(self, indices: Tensor) -> Tensor:
        return indices if self.product.places is None else self.product.places[indices]

    def product_of(self, indices: Tensor, switcher: settings.Switcher) -> Tensor:
        hidden, *weights = self.inputs
        with torch.set_grad_enabled(self.graph):
            rows = _rows_of(hidden, self._own(indices))
        if any(self.wanted) and not rows.requires_grad:
            rows.requires_grad_()
        if not self.graph:
            weights[1:] = [each.detach().requires_grad_(self.wanted[2]) for each in weights[1:]]
        inputs = [rows, *weights]
        self.asked = {place: each for place, each in enumerate(inputs) if each.requires_grad}
        result = self.product.compute(inputs, switcher)
        if (
            any(self.wanted[1:2]) and not self.graph
        ):  # added in place, with no temporary of its size
            result.register_hook(partial(_add_product, self.totals[1], rows.detach()))
        return result

    def add(self, indices: Tensor, found: list[Tensor | None]) -> None:
        asked, self.asked, indices = self.asked, {}, self._own(indices)
        for place, gradient in zip(asked, found, strict=True):
            if gradient is None or not self.wanted[place]:
                continue
            total = self.totals[place]
            if place == 0 and self.graph:  # not in place, since the gradient may be batched
                flat = total.reshape(-1, total.shape[-1]).index_add(0, indices, gradient)
                self.totals[0] = flat.reshape(total.shape)
            elif place == 0 and type(self.product) is Operand:
                total.view(-1, total.shape[-1]).index_add_(0, indices, gradient.to(total.dtype))
            elif place == 0:  # slices, views and masks repeat no row
                total.view(-1, total.shape[-1]).index_put_((indices,), gradient)
            else:
                wide = gradient.to(torch.promote_types(gradient.dtype, torch.float32))
                self.totals[place] = wide if total is None else total + wide


def _rows_of(tensor: Tensor, indices: Tensor) -> Tensor:
    """With no copy of the whole, which may be a slice of a teacher's logits."""
    if tensor.is_contiguous():
        return tensor.view(-1, tensor.shape[-1])[indices]
    places = []
    for length in tensor.shape[-2::-1]:
        places.append(indices % length)
        indices = indices // length
    return tensor[tuple(places[::-1])]


def _add_product(buffer: Tensor, rows: Tensor, gradient: Tensor) -> None:
    with torch.autocast(buffer.device.type, enabled=False):
        if gradient.dtype == buffer.dtype:
            buffer.addmm_(gradient.T, rows.to(buffer.dtype))
        else:  # under autocast: in slices, so that no temporary has the size of the weight
            rows = rows.to(gradient.dtype)
            for part, columns in zip(buffer.chunk(_SLICES), gradient.T.chunk(_SLICES), strict=True):
                part += columns @ rows


class _Chunked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: Job, logits: Tensor | None, *edges: Tensor) -> Tensor:
        """`logits` get no gradient, but an engine's nodes on them must run."""
        is_half = any(each.dtype is torch.float16 for each in job.products)
        is_early = job.divisor is not None and not is_half
        result, gradients = guarded(
            job.run, edges[0].new_ones((), dtype=torch.float32) if is_early else None
        )
        for gradient in gradients:
            if gradient is not None:
                job.head.room.hold(gradient)
        ctx.job, ctx.gradients = job, gradients if is_early else None
        return result

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        job, gradients, ctx.gradients = ctx.job, ctx.gradients, None
        if job is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time. Specify retain_graph=True "
                "in the first backward."
            )
        job.head.backward_has_run = True
        if not private.backward_keeps_graph():
            private.after_backward(partial(_let_go, WeakSet(job.products)))
            ctx.job = None  # the loss outlives its backward, and must not hold the hidden states
        is_batched = private.batching_active()  # then no buffer can take a result in place
        if gradients is None or torch.is_grad_enabled():
            _choose_count(job)
            return None, None, *guarded(job.run, scale, torch.is_grad_enabled(), is_batched)[1]
        scaled = torch.mul if is_batched else Tensor.mul_
        return None, None, *[None if each is None else scaled(each, scale) for each in gradients]


def _let_go(products: WeakSet[Product]) -> None:
    for product in products:
        product.let_go()


def row_bytes(width: int, dtype: torch.dtype, in_place: bool) -> int:
    """The peak per row of a chunk, for a head that gives `dtype`."""
    cast = 0 if dtype is torch.float32 else dtype.itemsize
    # Otherwise: what a soft cap saves, the log-softmax, and the gradients on both sides of it.
    return width * (cast + max(4, dtype.itemsize) * (1 if in_place else 4))


def _choose_count(job: Job) -> None:
    edges = [edge for each in job.products for edge in each.edges]
    weights = [(weight, each.dtype) for each in job.products for weight in each.edges[1:]]
    casts = sum(w.numel() * dtype.itemsize for w, dtype in weights if w.dtype is not dtype)
    gradients = sum(each.nbytes for each in edges if each.requires_grad)
    # An adapter's product, its scaled copy and the sum exist beside the head's own.
    wide = [x for x in job.products[1:] if len(x.edges) > 1 or x.edges[0].shape[-1] > 1]
    others = 3 * sum(job.width * each.dtype.itemsize for each in wide)
    others += 4 * job.width * max(0, job.steps - 1)
    job.count = job.head.room.chunks(
        rows=len(job.rows),
        row_bytes=row_bytes(job.width, job.products[0].dtype, job.works_in_place) + others,
        fixed_bytes=gradients + casts + 3 * casts // _SLICES,  # see _add_product
        weight_bytes=sum(weight.nbytes for weight, _ in weights),
    )


def in_chunks(job: Job, logits: Tensor) -> Tensor:
    _choose_count(job)
    if not (logits.requires_grad and torch.is_grad_enabled()):
        return guarded(job.run, None)[0]
    job.head.went_into_loss = True
    edges = [edge for each in job.products for edge in each.edges]
    result: Tensor = _Chunked.apply(job, logits if job.head.has_engine_nodes else None, *edges)
    return result
