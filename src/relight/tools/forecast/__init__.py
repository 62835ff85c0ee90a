"""`relight plan`: what a training step will take, by taping tensors that have no data."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

from relight.budget.offload import HOST_SHARES
from relight.sizes import format_size
from relight.tools.forecast.answer import Answer, Stock
from relight.tools.forecast.command import command_for
from relight.tools.forecast.config import ModelError, load_config
from relight.tools.forecast.estimates import Estimator, Speed
from relight.tools.forecast.model import Skeleton
from relight.tools.forecast.question import Question
from relight.tools.forecast.room import room_on
from relight.tools.forecast.state import cache_bytes, fused_expert_bytes, state_of, update_bytes

__all__ = ["ModelError", "Question", "forecast"]

_MOST_TOKENS, _MOST_ROWS = 2**22, 2**16


def forecast(question: Question) -> Answer:
    import transformers

    transformers.logging.set_verbosity_error()
    config = load_config(question.model)
    skeleton = Skeleton(config, question)
    is_causal = skeleton.head is not None and not config.is_encoder_decoder
    if question.method != "sft" and not is_causal:
        raise ModelError(f"--method {question.method} needs a causal language model")
    estimator, state = Estimator(skeleton, question), state_of(skeleton, question)
    shapes = skeleton.trace(question.batch, question.tokens)
    plain, (floor, *points) = estimator.plain(shapes), estimator.frontier(shapes)
    if question.tiles:
        tiled = estimator.frontier(skeleton.trace(question.batch, question.tokens, tile=True))
        below = [each for each in tiled if each.peak_bytes < floor.peak_bytes]
        points = [*below[1:], floor, *points]
        floor = below[0] if below else floor
    within = (each for each in points if floor.peak_bytes < each.peak_bytes < plain.peak_bytes)
    answer = Answer(
        question,
        *state,
        plain_peak_bytes=plain.peak_bytes,
        floor_peak_bytes=floor.peak_bytes,
        frontier=[floor, *within, plain],
        position_limit=getattr(config.get_text_config(), "max_position_embeddings", None),
        stock=Stock(*estimator.stock(shapes)),
        stock_in_trl=Stock(*estimator.stock_in_trl(shapes)) if is_causal else None,
        counts_tokens=not skeleton.takes_images,
        notes=_notes(skeleton, question),
    )
    if question.memory is not None:
        _fit(answer, estimator, sum(state))
    if (speed := estimator.seconds(shapes)) is not None:
        _add_speed(answer, speed)
    if question.offloads:
        _add_host_memory(answer, skeleton)
    micro_batch = question.batch if question.memory is None else answer.largest_micro_batch
    if question.effective_batch and micro_batch:
        total = question.effective_batch // question.gpus
        size = max(n for n in range(1, min(total, micro_batch) + 1) if total % n == 0)
        answer.micro_batch, answer.accumulation_steps = size, total // size
    if answer.fits is not False:
        answer.command = command_for(
            question, answer.budget_bytes, floor.peak_bytes, skeleton.chunks_loss
        )
    return answer


def _fit(answer: Answer, estimator: Estimator, state_bytes: int) -> None:
    question, skeleton = answer.question, estimator.skeleton
    room = room_on(question, state_bytes, update_bytes(skeleton, question))

    @cache
    def peaks(batch: int, tokens: int) -> tuple[int, ...]:
        shapes = skeleton.trace(batch, tokens)
        least = skeleton.trace(batch, tokens, tile=True) if question.tiles else shapes
        floor = min(estimator.floor(each).peak_bytes for each in (shapes, least))
        return floor, estimator.stock(shapes).peak_bytes, estimator.stock_in_trl(shapes).peak_bytes

    def limits(side: int, most: int) -> tuple[int | None, int]:
        def fits(batch: int, tokens: int) -> bool:
            cache = cache_bytes(skeleton, replace(question, batch=batch, tokens=tokens))
            return most > 0 and max(cache, peaks(batch, tokens)[side]) <= most

        longest = partial(_largest, partial(fits, question.batch), question.tokens, _MOST_TOKENS)
        return (
            longest() if answer.counts_tokens else None,
            _largest(lambda batch: fits(batch, question.tokens), question.batch, _MOST_ROWS),
        )

    answer.context_bytes, answer.budget_bytes = room.context, room.budget
    answer.fits = answer.floor_peak_bytes <= room.budget
    answer.extra_compute = answer.extra_at(room.budget) if answer.fits else None
    answer.longest_sequence, answer.largest_micro_batch = limits(0, room.budget)
    for side, stock in enumerate((answer.stock, answer.stock_in_trl), 1):
        if stock is not None:
            stock.fits = stock.peak_bytes <= room.for_stock
            stock.longest_sequence, stock.largest_micro_batch = limits(side, room.for_stock)


def _add_speed(answer: Answer, speed: Speed) -> None:
    """Adds one device's tokens a second. Extra time follows the FLOPs that are made again."""
    asked, (plain, taped, stock, travelling) = answer.question, speed
    count = asked.rows * asked.batch * (asked.tokens if answer.counts_tokens else 1)
    for each in filter(None, (answer.stock, answer.stock_in_trl)):
        each.tokens_per_second = round(count / stock)
    if answer.fits and answer.budget_bytes:
        has_room = answer.budget_bytes > 2 * answer.floor_peak_bytes  # to fetch into
        extra = answer.extra_at(answer.budget_bytes + travelling * has_room)
        share = extra / (answer.stock.extra_compute or 1)
        answer.tokens_per_second = round(count / (plain + share * (taped - plain)))


def _add_host_memory(answer: Answer, skeleton: Skeleton) -> None:
    def pinned(tokens: int) -> int:
        links = skeleton.trace(answer.question.batch, tokens).links
        return sum(each.input_bytes for each in links)

    answer.host_bytes = pinned(answer.question.tokens)
    longest, share = answer.longest_sequence, HOST_SHARES[answer.question.offload or None]
    more = f", and {format_size(pinned(longest))} at {longest} tokens" if longest else ""
    answer.notes.append(
        f"At the floor, offloading takes {format_size(answer.host_bytes)} of host memory for each "
        f"device{more}. It uses at most {share:.0%} of what is free."
    )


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


def _notes(skeleton: Skeleton, question: Question) -> list[str]:
    notes = []
    if question.tile and not question.tiles:
        notes.append("--tile is left out of these figures: 8-bit layers stay whole.")
    if question.quantize and (experts := fused_expert_bytes(skeleton)):
        notes.append(
            f"The experts stay unquantised, {format_size(experts)} in all: they are stacked in "
            "plain tensors, and bitsandbytes quantises only linear layers."
        )
    if skeleton.config.is_encoder_decoder and not hasattr(skeleton.config, "num_mel_bins"):
        notes.append("The encoder and the decoder each get that many tokens.")
    if skeleton.is_widened:
        notes.append(
            "All that is not quantised is float32, as prepare_model_for_kbit_training has it."
        )
    if question.shard == "fsdp" and not question.accumulates:
        whole = state_of(skeleton, replace(question, effective_batch=_MOST_TOKENS)).gradients_bytes
        notes.append(
            f"With accumulation, Trainer holds the gradients unsharded: {format_size(whole)}."
        )
    if cached := cache_bytes(skeleton, question):
        notes.append(
            "--tokens counts prompt and completion. Between steps, generating takes a cache of "
            f"{format_size(cached)}. No reference model is counted, as with beta=0, and no vLLM."
        )
    if skeleton.has_quadratic_attention and question.device == "cuda":
        notes.append(
            "On this card and in this dtype, attention has no fused kernel for this model, so its "
            "memory grows with the square of the length."
        )
    if skeleton.head is None:
        notes.append("The model is planned with a small head, as for classification.")
    elif not skeleton.chunks_loss:
        notes.append("This model adds a bias to its logits, so its loss cannot be chunked.")
    if size := skeleton.image_size:
        notes.append(f"Each sample has one image of {size} x {size}, whose tokens are among those.")
    elif skeleton.has_tower:
        notes.append(
            "The vision tower's weights are counted, but not its activations, which depend on the "
            "images. Count the images' tokens in --tokens."
        )
    embedding = skeleton.embedding
    if question.optimizer == "adamw-8bit" and embedding and embedding.weight.requires_grad:
        more = format_size(6 * embedding.weight.numel())
        notes.append(f"transformers' Trainer keeps the embedding's state in float32: {more} more.")
    return notes
