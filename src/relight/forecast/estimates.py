"""The bytes of a training step, from a skeleton's tapes and weights."""

from typing import Any, NamedTuple

from torch import nn

from relight.budget.policy import least_chunk_bytes
from relight.forecast.model import Shapes, Skeleton
from relight.loss.chunks import row_bytes
from relight.plan import frontier

# Per weight: 4-bit has a float32 scale for every 64, and 8-bit one for every row.
_QUANTIZED_BYTES = {"4bit": 0.5 + 4 / 64, "8bit": 1.0}
_ADAM_STATES = 2


class Fixed(NamedTuple):
    weights_bytes: int
    gradients_bytes: int
    optimizer_bytes: int


class Estimator:
    def __init__(self, skeleton: Skeleton, quantize: str | None) -> None:
        self.skeleton = skeleton
        parameters = list(skeleton.model.parameters())
        matrices: list[Any] = [
            module.weight
            for block in skeleton.blocks
            for module in block.modules()
            if isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"
        ]
        packed = [each for each in matrices if quantize and not each.requires_grad]
        per_weight = _QUANTIZED_BYTES.get(quantize or "", 0)
        saved = sum(each.nbytes - int(each.numel() * per_weight) for each in packed)
        gradients = sum(each.nbytes for each in parameters if each.requires_grad)
        weights = sum(each.nbytes for each in parameters) - saved
        self.fixed = Fixed(weights, gradients, _ADAM_STATES * gradients)
        # A quantised layer unpacks its weight for each product.
        self._unpacked = max((each.nbytes for each in packed), default=0)
        head, embedding = skeleton.head.weight, skeleton.embedding.weight
        self._head_gradient = head.nbytes * head.requires_grad
        self._embedding_gradient = embedding.nbytes * embedding.requires_grad
        # A tied head's gradient waits for the embedding's, all through backward.
        self._waiting = self._head_gradient * (head is embedding)
        self._width = head.shape[0]

    def plain_peak(self, shapes: Shapes) -> int:
        last, logits = shapes.links[-1].profile, 4 * shapes.rows * self._width
        held = sum(link.profile.saved_bytes + link.input_bytes for link in shapes.links)
        held += shapes.links[0].pinned_bytes + self._unpacked
        head = max(3 * logits, logits + self._head_gradient) + 3 * shapes.hidden_bytes
        block = last.backward_peak(last.wanted) - last.saved_bytes + self._waiting
        return max(held + max(head, block), self._embedding_gradient + 2 * self._waiting)

    def _chunked_head(self, shapes: Shapes) -> int:
        per_row = row_bytes(self._width, self.skeleton.dtype, in_place=True)
        chunk = least_chunk_bytes(shapes.rows, per_row, shapes.links[-1].profile.least_forward_peak)
        return chunk + self._head_gradient + shapes.hidden_bytes

    def _finish(self, point: frontier.Point) -> frontier.Point:
        at_the_end = self._embedding_gradient + 2 * self._waiting
        peak = max(point.peak_bytes + self._waiting + self._unpacked, at_the_end)
        return point._replace(peak_bytes=peak)

    def floor(self, shapes: Shapes) -> frontier.Point:
        return self._finish(
            frontier.floor(shapes.links, self._chunked_head(shapes) - self._waiting)
        )

    def frontier(self, shapes: Shapes) -> list[frontier.Point]:
        points = frontier.frontier(shapes.links, self._chunked_head(shapes) - self._waiting)
        return [self._finish(point) for point in points]
