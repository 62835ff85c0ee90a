"""Decisions about memory that need no state: numbers in, a decision out.

A decision that may push out kept values is a list of options, best first. The ledger takes the
first for which it can make room at the option's price.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from relight.plan import chain

MARGIN = 0.99  # of the budget is planned with; the rest is for scalars, indices and rounding
CUDA_SHARE = 0.9  # of the free memory; the rest is for workspaces and collectives
WHOLE_COPIES = 8  # more than any loss makes of unchunked logits

_CAST_SHARE = 0.125
_UNKNOWN_BLOCK = 64  # working memory per byte of input, for a block that has never run
_MOSTLY = 0.8
_PLAIN_SHARE = 2 / 3
_FEWEST_CHUNKS, _MOST_CHUNKS = 4, 256
_TRIFLE = 2**18  # bytes of logits, on which a chunk's calls cost more than its memory could
_LAST_RESORT = 2


class Memory(NamedTuple):
    used: int
    limit: float  # 0 at the floor

    def fits(self, need: float, share: float = 1.0) -> bool:
        return self.used + need <= share * self.limit


class Option(NamedTuple):
    choice: int
    need: float  # bytes
    dearest: float = math.inf  # the highest price, in seconds per byte, of what may go for it


def limit_of(budget: int, ceiling: float, gradient_room: int = 0) -> float:
    return min(MARGIN * budget + gradient_room, MARGIN * ceiling)


def is_set_outside(peak: int, beside_a_block: int) -> bool:
    """Whether work outside the blocks sets the peak, so that more replay saves nothing."""
    return beside_a_block > _MOSTLY * peak


def holds_casts(nbytes: int, least: float, budget: float, gradient_room: int) -> bool:
    """Whether autocast's copies of the weights may stay, in a step that needs `least` besides."""
    return budget > 0 and nbytes <= gradient_room + min(_CAST_SHARE * budget, budget - least)


def most_plain_bytes(least: float, limit: float) -> float:
    """Gives the most that plain blocks may take, leaving room for an unexpected forward."""
    return min(_PLAIN_SHARE * limit, limit - least)


def first_run_need(input_bytes: int) -> int:
    return _UNKNOWN_BLOCK * input_bytes


def rungs_to_aim_at(
    peaks: Sequence[int], prices: Sequence[float], growth: float
) -> Iterator[Option]:
    """Lists rungs from the top down. Each may evict only what is worth no more than it."""
    return (Option(at, growth * peaks[at], prices[at]) for at in reversed(range(len(peaks))))


def whole_or_staged(whole: int, staged: int, extra_seconds: float) -> list[Option]:
    """Lists the options of replaying a block whole (False) or in stages (True)."""
    if staged >= whole:
        return [Option(False, whole)]
    return [Option(False, whole, extra_seconds / (whole - staged)), Option(True, staged, 0)]


def inputs_at_the_floor(blocks: int, drops_inputs: bool) -> int:
    return chain.fewest_inputs(blocks) if drops_inputs else blocks


def leaves_logits_whole(memory: Memory, logits_bytes: int) -> bool:
    """Whether they are a trifle, for which there is ample room."""
    return logits_bytes <= _TRIFLE and memory.fits(WHOLE_COPIES * logits_bytes, 0.5)


def keeps_logits_without_gradients(logits_bytes: int, cost_of_lazy_ones: int) -> bool:
    return logits_bytes <= max(_TRIFLE, cost_of_lazy_ones)


def least_chunk_bytes(rows: int, row_bytes: int, block_peak: int) -> int:
    """Gives a chunk's least useful size, since the last block's backward takes memory too."""
    count, enough = 1, block_peak // 2
    while (nbytes := -(-rows // count) * row_bytes) > enough and count < min(rows, _MOST_CHUNKS):
        count *= 2
    return nbytes


def loss_chunks(
    rows: int, row_bytes: int, fixed_bytes: int, least: int, chunk_seconds: float, rebuild: float
) -> Iterator[Option]:
    """Chooses the number of chunks. Fewer read the head less often, but evict kept values.

    Below `least` bytes, smaller chunks are still preferred to dropping a block's input, which
    costs `rebuild` seconds per byte.
    """
    count = _FEWEST_CHUNKS if rows * row_bytes > _TRIFLE else 1
    while True:
        nbytes = -(-rows // count) * row_bytes
        worth = count * chunk_seconds / (nbytes / 2)  # what doubling costs per byte freed
        yield Option(count, fixed_bytes + nbytes, worth)
        if count >= min(rows, _MOST_CHUNKS) or (nbytes <= least and worth > _LAST_RESORT * rebuild):
            return
        count *= 2
