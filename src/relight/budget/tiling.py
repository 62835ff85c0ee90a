"""Tiles as the rung below the floor: whether a batch needs them."""

from relight.budget import policy
from relight.budget.step import Step

_INPUTS_THAT_STAY = 3  # the model's own, the present one, and one on its way


def need_without_tiles(step: Step, input_bytes: int, work: int, drops_inputs: bool) -> int:
    """The step's floor, if a block's backward takes `work` beyond the inputs that are held."""
    entries, books = step.log.entries, step.books
    earlier = entries[-step.blocks_run :][1:-1]
    drops_inputs &= not earlier or any(entry.chained for entry in earlier)
    inputs = policy.inputs_at_the_floor(max(books.block_count, 1), drops_inputs)
    inputs *= max(books.lessons.most_forwards, step.forwards())
    pins = sum(entry.pinned_bytes for entry in entries)
    if step.offloads and step.ledger.shipping.could_take(books.block_count * input_bytes + pins):
        inputs, pins = min(inputs, _INPUTS_THAT_STAY), 0
    # A mask is unseen before the first block, and a pin after it.
    return inputs * input_bytes + max(pins, step.intervals.most_unseen(input_bytes)) + work
