"""What the recorder is asked to do with one run of a block. The defaults keep nothing."""

import math
from collections.abc import Set
from enum import Enum
from typing import Any

from relight.replay.tape import Tape


class Casts(Enum):
    """What becomes of autocast's copies of trainable weights."""

    HELD = "autocast makes them, and autograd holds them as in plain training"
    REPLAYED = "autocast makes them, and holds them until its context ends"
    OWN = "the block makes them, and nobody holds them"


class Request:
    name = "a checkpointed function"
    expects: Any = None  # an `Example`, whose trace is followed whatever the shapes
    audits = False  # fingerprint values in forward, and compare them in replay
    like_audits = 0  # of a long tape: how many like it have been audited in this step
    labels = False  # note which module makes each call; only in an audit
    looks_closely = False  # check saved values before they are freed; set once that was needed
    listens_below = False  # record calls from C++ too, as TorchScript's; set once there were any
    trusts_weights = False  # an engine takes the weights away, and brings the same ones back
    replays_collectives = True  # every rank has this block on a tape
    chains = False  # stay able to rebuild the outputs
    keeps: frozenset[int] | None = frozenset()  # the values to keep; None: whatever is saved
    allowance = 0  # at most this many bytes of them
    input_bytes = 0  # of the block's hidden state, if that is known
    discrete_bytes: float = math.inf  # a larger discrete choice is replayed, not pinned
    casts = Casts.REPLAYED
    shared_weights: Set[int] = frozenset()  # by id; these are cast by autocast in any case
    priced_for = ""  # the type of device, if not the one that it runs on
    is_warming_up = False  # so that to compile what its replay needs is worth a wait
    has_failed = False  # so its tape is only the beginning of one

    def locate(self) -> str:
        """Names the module within the block that makes the present call."""
        return ""

    def recorded(self, tape: Tape, example: Any) -> None:
        """Takes the finished tape, and gives it an owner."""

    def make_room(self, nbytes: int) -> None:
        """Frees memory for an audit, which is about to need `nbytes` for a moment."""

    def out_of_memory(self, error: BaseException, freed: bool) -> bool:
        """Whether memory was freed, here or by the caller, so that a call is worth another try."""
        return freed
