"""A loss over lazy logits: a loop that ends in a small result for each row, or in their sum.

A cross-entropy that is summed takes each chunk's gradients in forward and only scales them in
backward, so the head is neither kept nor run again. Where that would be wrong, backward runs the
chunks again instead: for a result per row, in float16, whose unscaled gradients underflow, for a
second backward, and for gradients of gradients.
"""

from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
import torch.nn.functional as F
from torch import Tensor

from relight.compat import private, settings
from relight.compat.guard import guarded
from relight.ir.rowwise import Form, Needs
from relight.rows.lazy import held_by, state_of
from relight.rows.loop import SLICES, Finish, Gradients, Loop, is_plain_backward, unobserved
from relight.rows.loss.noting import lowered
from relight.rows.pending import trained_by
from relight.rows.rows import widened


def row_bytes(width: int, dtype: torch.dtype, in_place: bool) -> int:
    """The peak per row of a chunk, for a head that gives `dtype`."""
    cast = 0 if dtype is torch.float32 else dtype.itemsize
    # Otherwise: what a soft cap saves, the log-softmax, and the gradients on both sides of it.
    return width * (cast + max(4, dtype.itemsize) * (1 if in_place else 4))


class Chunks:
    """`finish` of each of these rows of the logits."""

    works_in_place = False

    def __init__(self, logits: Tensor, finish: Finish, places: Tensor | None = None) -> None:
        state, self._finish = state_of(logits), partial(_under, settings.all_settings(), finish)
        with unobserved():
            every = partial(torch.arange, logits.shape[:-1].numel(), device=logits.device)
            self.program, self.given = lowered(state.value, every() if places is None else places)
        trained = trained_by(state.value) if torch.is_grad_enabled() else []
        self.edges = [each.tensor if each in trained else None for each in self.given]
        self.wanted, self.heads = [each is not None for each in self.edges], state.heads

    def run(self, logits: Tensor) -> Tensor:
        loop = self.loop()
        if not any(self.wanted):
            with torch.no_grad(), unobserved():
                return guarded(self.forward, loop)[0]
        for head in self.heads:
            head.went_into_loss = True
        anchor = logits if any(head.has_engine_nodes for head in self.heads) else None
        result: Tensor = _Chunked.apply(self, loop, anchor, *self.edges)
        return result

    def loop(self) -> Loop:
        """Builds the loop, with as many chunks as the budget asks for now."""
        calls = [line.operation for line in self.program.lines]
        first, *others = products = [each for each in calls if each.rule.form is Form.PRODUCT]
        width, dtype = first.results[0].size[-1], first.results[0].dtype
        weights = [(x, each.results[0].dtype) for each in products for x in each.inputs[1:]]
        casts = sum(x.size.numel() * own.itemsize for x, own in weights if x.dtype is not own)
        # Those of weights are summed in float32, and then rounded.
        narrow = sum(x.size.numel() for x, _ in weights if x.requires_grad and x.dtype.itemsize < 4)
        gradients = 4 * narrow + sum(each.nbytes for each in self.edges if each is not None)
        # An adapter's product, its scaled copy and the sum exist beside the head's own.
        beside = sum(3 * width * each.results[0].dtype.itemsize for each in others)
        saving = sum(each.rule.form is not Form.PRODUCT and each.saves_rows for each in calls)
        beside += 4 * width * (2 * saving if self.works_in_place else max(0, saving - 1))
        count = self.heads[0].room.chunks(
            rows=self.program.output_rows.length,
            row_bytes=row_bytes(width, dtype, self.works_in_place) + beside,
            fixed_bytes=gradients + casts + 3 * casts // SLICES,
            weight_bytes=sum(each.nbytes for each, _ in weights),
        )
        return Loop(self.program, count, finish=self._finish)

    def inputs(self) -> list[Tensor]:
        return [each.checked() for each in self.given]

    def forward(self, loop: Loop) -> tuple[Tensor, Gradients | None]:
        """The result, and the gradients for a gradient of one, if they are taken now."""
        results: list[Tensor] = []
        loop.forward(self.inputs(), lambda _, result: results.append(result))
        return torch.cat(results), None

    def backward(self, gradient: Tensor) -> Gradients:
        with private.without_batching(), torch.enable_grad(), unobserved():
            inputs = self.inputs()
        return self.loop().backward(inputs, self.wanted, gradient)


def _under(state: settings.Settings, finish: Finish, logits: Tensor, rows: range) -> Tensor:
    with settings.Switcher() as switcher:
        switcher.set((torch.is_grad_enabled(), *state[1:]))
        return finish(logits, rows)


class SummedCrossEntropy(Chunks):
    def __init__(self, logits: Tensor, target: Tensor, options: dict[Any, Any], mean: bool) -> None:
        counts, places = target != options["ignore_index"], None
        self._divisor = counts.sum() if mean else torch.ones((), device=target.device)
        self._dtype = F.cross_entropy(target.new_empty(0, 1, dtype=logits.dtype), target[:0]).dtype
        if target.is_cpu:  # elsewhere the host would wait for the whole forward to count them
            # With no label at all, one row stays, so that every weight gets its gradient of zeros.
            places = counts.nonzero()[:, 0] if counts.any() else target.new_zeros(1)
            target, counts = target[places], counts[places]
        self._target, self._counts = target.where(counts, 0)[:, None], counts[:, None]
        each: Any = partial(F.cross_entropy, reduction="none", **options)
        super().__init__(logits, lambda x, rows: each(x, target[rows.start : rows.stop]), places)
        lines = self.program.lines
        if lines[-1].operation.rule.form is Form.CAST and logits.dtype is torch.float32:
            lines = lines[:-1]  # a fused kernel widens them as it reads
        self._bare = replace(self.program, lines=lines)
        is_saved = lines[-1].operation.rule.needs in (Needs.RESULT, Needs.ALL)
        is_usual = self._dtype is torch.float32 and not options["label_smoothing"]
        self.works_in_place = is_usual and not is_saved

    def forward(self, loop: Loop) -> tuple[Tensor, Gradients | None]:
        is_half = any(x.operation.results[0].dtype is torch.float16 for x in self.program.lines)
        is_early = any(self.wanted) and not is_half
        losses, gradients = self._with_gradients(loop, 1.0) if is_early else super().forward(loop)
        return (losses.sum(dtype=widened(self._dtype)) / self._divisor).to(self._dtype), gradients

    def backward(self, gradient: Tensor) -> Gradients:
        if is_plain_backward():
            return self._with_gradients(self.loop(), gradient)[1]
        return super().backward((gradient / self._divisor.clamp(min=1)).expand(len(self._target)))

    def _with_gradients(self, loop: Loop, scale: Tensor | float) -> tuple[Tensor, Gradients]:
        share, losses = scale / self._divisor.clamp(min=1).to(widened(self._dtype)), list[Tensor]()

        def seed(logits: Tensor, rows: range) -> tuple[Tensor, Tensor]:
            if self.works_in_place:
                losses.append(self._overwrite(logits.detach(), slice(rows.start, rows.stop), share))
                return logits, logits.detach()
            losses.append((loss := self._finish(logits, rows).sum(dtype=share.dtype)).detach())
            return loss, share

        with settings.Switcher() as switcher:
            switcher.set((False, None, None))  # no autocast, as around an ordinary backward
            loop = replace(loop, program=self._bare) if self.works_in_place else loop
            gradients = loop.gradients(self.inputs(), self.wanted, seed)
        return torch.stack(losses), gradients

    def _overwrite(self, logits: Tensor, rows: slice, share: Tensor) -> Tensor:
        """The loss. Its gradient replaces the logits: autograd would make two more copies."""
        target, counts, kernel = self._target[rows], self._counts[rows], self.heads[0].kernel
        loss: Tensor | None = kernel and kernel(logits, target, counts, share)
        return overwrite_in_steps(logits, target, counts, share) if loss is None else loss


def overwrite_in_steps(logits: Tensor, target: Tensor, counts: Tensor, share: Tensor) -> Tensor:
    wide, shares = logits.float(), counts * share
    picked = wide.sub_(wide.amax(-1, keepdim=True)).gather(-1, target)
    total = wide.exp_().sum(-1, keepdim=True)
    logits.copy_(wide.mul_(shares / total).scatter_add_(-1, target, -shares))
    return (total.log() - picked).where(counts, 0).sum()


class _Chunked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: Chunks, loop: Loop, logits: Any, *edges: Tensor | None) -> Tensor:
        """`logits` get no gradient, but an engine's nodes behind them must run."""
        with unobserved():
            result, ctx.gradients = guarded(job.forward, loop)
        for gradient in [each for each in ctx.gradients or () if each is not None]:
            job.heads[0].room.hold(gradient)
        ctx.held = job
        return result

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        job, gradients, ctx.gradients = held_by(ctx), ctx.gradients, None
        for head in job.heads:
            head.backward_has_run = True
        if ctx.held is None:
            private.after_backward(partial(_let_go, WeakSet(job.given)))
        if gradients is None or torch.is_grad_enabled():
            return None, None, None, *guarded(job.backward, scale)
        scaled = torch.mul if private.batching_active() else Tensor.mul_
        return None, None, None, *[None if x is None else scaled(x, scale) for x in gradients]


def _let_go(given: WeakSet[Any]) -> None:
    """Releases the inputs after the last backward, so an update need not copy the weight."""
    for each in given:
        each.witness.unshare(sums=False)
