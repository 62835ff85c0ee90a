"""How a block runs: one function, from what is known to a mode."""

from enum import Enum
from typing import NamedTuple

DEVICE_TYPES = ("cpu", "cuda", "meta")


class Mode(Enum):
    INSIDE = "as a part of the block that it is called in"
    STOCK = "under torch's checkpoint"
    BARE = "as it is, and saves no memory"
    FROZEN = "as it is, since nothing in it needs a gradient"
    PLAIN = "as it is, with all that autograd saves on the ledger"
    TAPED = "on a tape"


class Situation(NamedTuple):
    is_inside: bool = False  # of another block
    is_booked: bool = False  # an earlier block has chosen for it to run plainly
    failure: str = ""  # why this torch cannot be trusted with a tape
    obstacle: str = ""  # why nothing can be taped here and now
    device_type: str = "cpu"
    is_frozen: bool = False
    has_room: bool = False  # the planner has chosen for it to run plainly


class Decision(NamedTuple):
    mode: Mode
    why: str = ""


_INSIDE, _TAPED = Decision(Mode.INSIDE), Decision(Mode.TAPED)
PLAIN = Decision(Mode.PLAIN, "there is room, so it runs plainly")


def choose_mode(known: Situation) -> Decision:
    if known.is_inside:
        return _INSIDE
    if known.is_booked:
        return PLAIN
    if known.failure:
        return Decision(Mode.STOCK, known.failure)
    if known.is_frozen:
        return Decision(Mode.FROZEN, "nothing in it needs a gradient")
    if known.obstacle:  # torch's checkpoint would not be safe either
        return Decision(Mode.BARE, f"{known.obstacle}, so it runs plainly and saves no memory")
    if known.device_type not in DEVICE_TYPES:
        why = f"it is on {known.device_type}, so torch's checkpoint runs it twice"
        return Decision(Mode.STOCK, why)
    return PLAIN if known.has_room else _TAPED
