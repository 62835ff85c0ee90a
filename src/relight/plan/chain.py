"""Which block inputs may be dropped, to be rebuilt by replaying the blocks before them.

Each dropped input is rebuilt once, so only their number costs time. While a run of blocks is in
backward, memory holds that run's inputs and the first input of every earlier run. Runs of
length c, c - 1, c - 2, ... therefore never hold more than c, which is about the root of 2n. This
is the schedule of Griewank and Walther's "revolve" for one repetition.
"""

from functools import lru_cache
from math import isqrt


def fewest_inputs(blocks: int) -> int:
    """The least c with c + (c - 1) + ... + 1 >= blocks."""
    return (isqrt(max(8 * blocks - 7, 1)) + 1) // 2


@lru_cache(maxsize=64)
def droppable(blocks: int) -> frozenset[int]:
    """Places in a chain of `blocks` whose input may go. More would not lower the peak."""
    length = fewest_inputs(blocks)
    enough, places, start = blocks - length, list[int](), 0
    while start < blocks:
        places += range(start + 1, start + length)
        start, length = start + length, length - 1
    return frozenset(places[:enough])
