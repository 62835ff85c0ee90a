"""What a step takes beyond its state, from a skeleton's tapes."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from relight.budget.loss_room import LOSS_BYTES_PER_LOGIT
from relight.budget.policy import least_chunk_bytes
from relight.compat.devices import Rates
from relight.integrations import trl
from relight.plan import frontier, peers, seconds
from relight.plan.frontier import Link, Point
from relight.rows.loss.chunks import row_bytes
from relight.tools.forecast.model import Shapes, Skeleton
from relight.tools.forecast.question import Question
from relight.tools.forecast.state import SHARDS_WEIGHTS, packed_weights

_NORM_BYTES = 6 * 4  # for each element, in the backward of a norm that is written out in float32
_BYTES_MOVED_PER_LOGIT = 40
_MOST_SINGLE_FLOPS, _SECONDS_PER_CALL = 5e13, 1.8e-5
# The host's work outside the blocks, and that with a chunked loss for a frozen or a trained head.
_CALLS_OUTSIDE, _CALLS_WITH_CHUNKS = 150, (350, 550)
_TAPED_HOST = 1.2  # relight's host time with every block replayed, over stock's
# How often a step moves the bytes of a quantised layer, a float32 head and a gradient.
_UNPACKING_PASSES, _CAST_PASSES, _GRADIENT_PASSES = 1.3, 1.5, 3
_CHUNKED_PASSES = 34  # over the head's gradient, to which each of four chunks adds in float32
_LINK_RATE = 2e10  # bytes a second, over PCIe 4


class Speed(NamedTuple):
    """A step's seconds."""

    plain: float  # with the chunked loss, as relight runs it in ample memory
    taped: float  # with every block replayed
    stock: float
    travelling_bytes: int  # that can go to the host during forward, and cost no time


class Estimator:
    def __init__(self, skeleton: Skeleton, question: Question) -> None:
        self.skeleton = skeleton
        # A quantised layer unpacks its weight for each product.
        packed = packed_weights(skeleton, question.quantize)
        self._unpacked = max((each.nbytes for each in packed), default=0)
        self._packed_bytes = sum(each.nbytes for each in packed)
        self._trained_bytes = sum(map(_gradient_bytes, skeleton.model.parameters()))
        self._packed_in_a_block = len(packed) // len(skeleton.blocks)
        head, embedding = (x.weight if x else None for x in (skeleton.head, skeleton.embedding))
        self._head_gradient, self._embedding_gradient = map(_gradient_bytes, (head, embedding))
        # A tied head's gradient waits for the embedding's, all through backward.
        self._waiting = self._head_gradient * (head is embedding)
        self._width = 0 if head is None else head.shape[0]
        is_fused = any(isinstance(x, nn.LayerNorm | nn.RMSNorm) for x in skeleton.model.modules())
        self._last_norm = 0 if head is None or is_fused else _NORM_BYTES * head.shape[1]
        self._on_gpu = question.device == "cuda"
        self._head_cast = head.nbytes if head is not None and skeleton.is_widened else 0
        self._offloads, self._question = question.offloads, question
        # Rebuilding a block's input takes the weights of the block before, which are not gathered.
        self._drops_inputs = question.shard not in SHARDS_WEIGHTS

    def plain(self, shapes: Shapes) -> Point:
        return self._finish(peers.plain(self._links(shapes), self._whole_head(shapes)))

    def stock(self, shapes: Shapes) -> Point:
        return self._finish(peers.stock(self._links(shapes), self._whole_head(shapes)))

    def stock_in_trl(self, shapes: Shapes) -> Point:
        """TRL's trainers take the loss in tiles."""
        tile = trl.usual_tile_bytes(shapes.rows, self._width, self._on_gpu)
        head = (
            tile + self._head_gradient + self._head_cast + 2 * shapes.hidden_bytes - self._waiting
        )
        return self._finish(peers.stock(self._links(shapes), head))

    def floor(self, shapes: Shapes) -> Point:
        given = self._links(shapes), self._chunked_head(shapes)
        floor = frontier.floor(*given)
        return self._finish(
            min(floor, frontier.offloaded_floor(*given)) if self._offloads else floor
        )

    def frontier(self, shapes: Shapes) -> list[Point]:
        points = frontier.frontier(self._links(shapes), self._chunked_head(shapes))
        return [self.floor(shapes), *map(self._finish, points[1:])]

    def seconds(self, shapes: Shapes) -> Speed | None:
        """Estimates a step's seconds, or gives None unless a card is named."""
        if (speeds := self._question.speeds) is None:
            return None
        is_old, (flops, bandwidth) = self._question.is_old_card, speeds
        single = flops / 5 if is_old else min(flops / 3, _MOST_SINGLE_FLOPS)
        half = single if is_old and self.skeleton.dtype is torch.bfloat16 else flops
        rates = Rates(half, single, bandwidth, _SECONDS_PER_CALL, runs_ahead=True)
        blocks = [each for each in shapes.layouts if each.calls]
        plain, stock, _ = seconds.total(
            seconds.of_block(each, None, rates, more_raw=self._packed_in_a_block) for each in blocks
        )
        unpacking = _UNPACKING_PASSES * self._packed_bytes / bandwidth
        adding = _GRADIENT_PASSES * self._trained_bytes / bandwidth
        plain = plain.with_kernels(unpacking, unpacking + adding)
        stock = stock.with_kernels(unpacking, 2 * unpacking + adding)
        logits, products = shapes.rows * self._width, 2 + bool(self._head_gradient)
        width = self.skeleton.head.weight.shape[1] if self.skeleton.head else 0
        moved = logits * _BYTES_MOVED_PER_LOGIT + _CAST_PASSES * self._head_cast
        whole = 2 * products * width * logits / half + moved / bandwidth
        loss = whole, _CALLS_OUTSIDE * rates.per_call
        chunked = (
            whole + _CHUNKED_PASSES * self._head_gradient / bandwidth,
            _CALLS_WITH_CHUNKS[bool(self._head_gradient)] * rates.per_call,
        )
        own = chunked if self.skeleton.chunks_loss else loss
        return Speed(
            plain.step_seconds(rates, *own),
            stock.scaled(host=_TAPED_HOST).step_seconds(rates, *own),
            stock.step_seconds(rates, *loss),
            int(plain.forward * _LINK_RATE) * self._offloads,
        )

    def _links(self, shapes: Shapes) -> list[Link]:
        return [
            each._replace(chained=each.chained and self._drops_inputs, beside=self._unpacked)
            for each in shapes.links
        ]

    def _whole_head(self, shapes: Shapes) -> int:
        logits = shapes.rows * self._width
        most = max(LOSS_BYTES_PER_LOGIT * logits, 4 * logits + self._head_gradient)
        return most + self._head_cast + 2 * shapes.hidden_bytes - self._waiting

    def _chunked_head(self, shapes: Shapes) -> int:
        if not self.skeleton.chunks_loss:
            return self._whole_head(shapes)
        per_row = row_bytes(self._width, self.skeleton.dtype, in_place=True)
        chunk = least_chunk_bytes(shapes.rows, per_row, shapes.links[-1].profile.least_forward_peak)
        # The chunks' gradients are summed in float32, and then rounded.
        summed = 2 * self._head_gradient * (self.skeleton.dtype.itemsize < 4)
        loss = chunk + self._head_gradient + summed + self._head_cast
        loss += shapes.hidden_bytes - self._waiting
        is_tiled = shapes.layouts[-1].summaries  # and so is the last norm
        return max(loss, shapes.rows * self._last_norm * (not is_tiled) - 2 * shapes.hidden_bytes)

    def _finish(self, point: Point) -> Point:
        at_the_end = self._embedding_gradient + 2 * self._waiting
        peak = max(point.peak_bytes + self._waiting, at_the_end)
        return point._replace(peak_bytes=peak)


def _gradient_bytes(weight: Tensor | None) -> int:
    return 0 if weight is None else weight.nbytes * weight.requires_grad
