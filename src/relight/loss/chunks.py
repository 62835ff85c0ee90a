"""Cross-entropy over a deferred head, one chunk of rows at a time.

Each chunk's gradients are taken in forward and only scaled in backward, so the head is neither
kept nor run again. Where that would be wrong, backward runs the chunks again instead: in float16,
whose unscaled gradients underflow, for a second backward, and for gradients of gradients.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from relight import _torch
from relight.loss.head import HeadCall, aliased

_SLICES = 8


@dataclass
class Job:
    head: HeadCall
    rows: Tensor  # for each target, its row of the flattened hidden states
    steps: Sequence[Callable[[Tensor], Tensor]]  # pointwise, between the head and the loss
    width: int
    dtype: torch.dtype  # of the head's result
    target: Tensor
    ignore_index: int
    label_smoothing: float
    mean: bool
    works_in_place: bool  # the logits end up in float32, and autograd has not saved them
    count: int = 1

    def run(
        self, hidden: Tensor, weights: dict[int, Tensor], scale: Tensor | None, graph: bool = False
    ) -> tuple[Tensor, list[Tensor | None]]:
        """The loss, and the gradients of `scale` times it. With no scale, no gradients."""
        inputs = [hidden, *weights.values()]
        wanted = [scale is not None and each.requires_grad for each in inputs]
        gradients: list[Any] = [None] * len(inputs)
        direct = self._direct_weight(weights) if any(wanted[1:]) and not graph else None
        if not graph:
            pairs = zip(weights.items(), wanted[1:], strict=True)
            weights = {k: w.detach().requires_grad_(on and k != direct) for (k, w), on in pairs}
            hidden = hidden.detach()
        else:
            hidden, weights = aliased(hidden, weights)
        flat = hidden.reshape(-1, hidden.shape[-1])
        if wanted[0]:
            gradients[0] = torch.zeros_like(flat)
        if direct is not None:
            buffer = gradients[1 + list(weights).index(direct)] = torch.zeros_like(weights[direct])
        divisor = (self.target != self.ignore_index).sum() if self.mean else 1
        factor = (1 if scale is None else scale) / torch.as_tensor(divisor).clamp(min=1)
        losses = []
        chunks = zip(self.rows.chunk(self.count), self.target.chunk(self.count), strict=True)
        with self.head.bound(weights) as head:
            for indices, target in chunks:
                rows = flat[indices]
                if scale is not None and not rows.requires_grad:
                    rows.requires_grad_()
                logits = head(rows, indices)
                if direct is not None:
                    logits.register_hook(partial(_add_product, buffer, rows.detach()))
                for step in self.steps:
                    logits = step(logits)
                if self.works_in_place and not graph and logits.dtype is torch.float32:
                    root, (loss, seed) = (
                        logits,
                        self._loss_in_place(logits.detach(), target, factor),
                    )
                else:
                    root = self._loss(logits, target)
                    loss, seed = root.detach(), factor.to(root.dtype)
                del logits
                losses.append(loss)
                if scale is not None:
                    self._add(gradients, indices, root, seed, [rows, *weights.values()], graph)
                del root, seed
        if gradients[0] is not None:
            gradients[0] = gradients[0].view(hidden.shape)
        total = torch.stack(losses).sum(dtype=torch.promote_types(losses[0].dtype, torch.float32))
        return (total / divisor).to(losses[0].dtype), gradients

    def _loss(self, logits: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(
            logits,
            target,
            ignore_index=self.ignore_index,
            label_smoothing=self.label_smoothing,
            reduction="sum",
        )

    def _loss_in_place(
        self, logits: Tensor, target: Tensor, factor: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The loss, and its gradient where the logits were. Autograd would make two more copies."""
        counts = (target != self.ignore_index)[:, None]
        target = target[:, None].where(counts, 0)
        picked = logits.sub_(logits.amax(-1, keepdim=True)).gather(-1, target)
        total = logits.exp_().sum(-1, keepdim=True)
        share = (counts * factor).to(logits.dtype)
        logits.mul_(share / total).scatter_add_(-1, target, -share)
        return (total.log() - picked).where(counts, 0).sum(), logits

    @staticmethod
    def _add(
        totals: list[Any],
        indices: Tensor,
        root: Tensor,
        seed: Tensor,
        inputs: list[Tensor],
        graph: bool,
    ) -> None:
        places = [place for place, each in enumerate(inputs) if each.requires_grad]
        found = torch.autograd.grad(
            root, [inputs[place] for place in places], seed, create_graph=graph, allow_unused=True
        )
        for place, gradient in zip(places, found, strict=True):
            if place == 0 and totals[0] is not None:
                totals[0].index_put_((indices,), gradient)  # slices and views repeat no row
            elif place and gradient is not None:
                totals[place] = gradient if totals[place] is None else totals[place] + gradient

    def _direct_weight(self, weights: dict[int, Tensor]) -> int | None:
        """A plain linear head's weight, whose gradient can be added into one buffer in place."""
        if not self.head.is_bare_linear:
            return None
        matrices = [key for key, each in weights.items() if each.ndim == 2 and each.requires_grad]
        return matrices[0] if matrices else None


def _add_product(buffer: Tensor, rows: Tensor, gradient: Tensor) -> None:
    with torch.autocast(buffer.device.type, enabled=False):
        if gradient.dtype == buffer.dtype:
            buffer.addmm_(gradient.T, rows.to(buffer.dtype))
        else:  # under autocast: in slices, so that no temporary has the size of the weight
            rows = rows.to(gradient.dtype)
            for part, columns in zip(buffer.chunk(_SLICES), gradient.T.chunk(_SLICES), strict=True):
                part += columns @ rows


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: Job, keys: list[int], hidden: Tensor, *weights: Tensor) -> Tensor:
        scale = None if job.dtype is torch.float16 else hidden.new_ones((), dtype=torch.float32)
        loss, gradients = job.run(hidden, dict(zip(keys, weights, strict=True)), scale)
        for gradient in gradients:
            if gradient is not None:
                job.head.room.hold(gradient)
        ctx.job, ctx.keys, ctx.gradients = job, keys, None if scale is None else gradients
        ctx.save_for_backward(hidden, *weights)
        return loss

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        hidden, *weights = ctx.saved_tensors
        job, gradients, ctx.gradients = ctx.job, ctx.gradients, None
        if not _torch.backward_keeps_graph():
            ctx.job = None  # the loss outlives its backward, and must not hold the hidden states
        if gradients is None or torch.is_grad_enabled():
            by_key = dict(zip(ctx.keys, weights, strict=True))
            _, gradients = job.run(hidden, by_key, scale, graph=torch.is_grad_enabled())
            return None, None, *gradients
        return None, None, *[None if each is None else each.mul_(scale) for each in gradients]


def row_bytes(width: int, dtype: torch.dtype, in_place: bool) -> int:
    """The peak per row of a chunk, for a head that gives `dtype`."""
    cast = 0 if dtype is torch.float32 else dtype.itemsize
    # Otherwise: what a soft cap saves, the log-softmax, and the gradients on both sides of it.
    return width * (cast + max(4, dtype.itemsize) * (1 if in_place else 4))


def chunked_cross_entropy(job: Job) -> Tensor:
    head, weights = job.head, job.head.weights()
    parameters = [weights.get(id(each), each) for each in head.module.parameters()]
    gradients = sum(each.nbytes for each in (head.hidden, *weights.values()) if each.requires_grad)
    gathered = sum(each.nbytes for each in weights.values()) if head.sharded else 0
    casts = sum(w.numel() * job.dtype.itemsize for w in parameters if w.dtype is not job.dtype)
    job.count = head.room.chunks(
        rows=len(job.rows),
        row_bytes=row_bytes(job.width, job.dtype, job.works_in_place),
        fixed_bytes=gradients + gathered + casts + 3 * casts // _SLICES,  # see _add_product
        weight_bytes=sum(each.nbytes for each in parameters),
    )
    loss: Tensor = _ChunkedLoss.apply(job, list(weights), head.hidden, *weights.values())
    return loss
