"""`relight plan`: what a training step will take, by taping tensors that have no data."""

from collections.abc import Callable

import torch

from relight.budget.policy import CUDA_SHARE
from relight.forecast.answer import Answer, Question
from relight.forecast.estimates import Estimator
from relight.forecast.model import Skeleton, load_config
from relight.plan.frontier import Point

__all__ = ["Question", "forecast"]

_MOST_TOKENS, _MOST_ROWS = 2**22, 2**16


def forecast(question: Question) -> Answer:
    import transformers

    transformers.logging.set_verbosity_error()
    config = load_config(question.model)
    skeleton = Skeleton(config, getattr(torch, question.dtype), question.lora, question.device)
    estimator = Estimator(skeleton, question.quantize)
    shapes = skeleton.trace(question.batch, question.tokens)
    plain = Point(estimator.plain_peak(shapes), 0.0)
    floor, *points = estimator.frontier(shapes)
    points = [floor, *(each for each in points if each.peak_bytes < plain.peak_bytes), plain]
    answer = Answer(
        question,
        *estimator.fixed,
        plain_peak_bytes=plain.peak_bytes,
        floor_peak_bytes=points[0].peak_bytes,
        frontier=points,
        position_limit=getattr(config.get_text_config(), "max_position_embeddings", None),
    )
    micro_batch = question.batch
    if question.memory is not None:
        room = int(CUDA_SHARE * question.memory) - sum(estimator.fixed)

        def fits(batch: int, tokens: int) -> bool:
            return room > 0 and estimator.floor(skeleton.trace(batch, tokens)).peak_bytes <= room

        answer.budget_bytes = max(room, 0)
        answer.fits = answer.floor_peak_bytes <= room
        within = [point.extra_compute for point in points if point.peak_bytes <= room]
        answer.extra_compute = min(within, default=None)
        answer.longest_sequence = _largest(
            lambda tokens: fits(question.batch, tokens), question.tokens, _MOST_TOKENS
        )
        answer.largest_micro_batch = micro_batch = _largest(
            lambda batch: fits(batch, question.tokens), question.batch, _MOST_ROWS
        )
    if (total := question.effective_batch) and micro_batch:
        size = max(n for n in range(1, min(total, micro_batch) + 1) if total % n == 0)
        answer.micro_batch, answer.accumulation_steps = size, total // size
    return answer


def _largest(fits: Callable[[int], bool], guess: int, most: int) -> int:
    """The largest count that fits, to within 1%. 0 if none does."""
    low, high = 0, guess
    while fits(high):
        if high >= most:
            return high
        low, high = high, 4 * high
    while high - low > max(1, low // 100):
        middle = (low + high) // 2
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low
