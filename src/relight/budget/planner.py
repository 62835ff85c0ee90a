"""The planner: how much the block that runs next may hold, and whether it needs a tape.

A step can hold what fits on the device, and what the link takes away while its blocks run. Each
block gets its share of what is left of that. It takes the highest rung within its share, so what
it leaves goes to the later ones, whose memory backward frees first. The last blocks run plainly,
if that saves more time per byte than the rungs which it displaces. Where they can be offloaded,
they are spread out instead, so that the link always has something to carry.

These are estimates. Where they are too hopeful, the ledger takes the memory back.
"""

import bisect
import math
from typing import NamedTuple

from relight.budget import policy
from relight.budget.step import Step
from relight.plan.profile import Profile

_AHEAD = 1.5  # plain blocks that backward must have room to fetch, for those to be spread out
_LEFT_BEHIND = 8  # times less than the limit stays on the device as trifles, from all blocks
_FILLED = 0.85  # of the host's room can be used: slabs are never filled to the brim
_TRIFLE = 0.002  # of the free memory
_AMPLE, _AMPLE_IF_FIXED, _AMPLE_IF_IRREGULAR = 1.5, 4, 8  # times what is expected


class Course(NamedTuple):
    """One block's place in the step before."""

    alike: int = 1  # how many had its kind and its size
    place: int = 0  # among those
    rest: float = 0.0  # what it and the later blocks of its forward held plainly, in what it did
    work: float = 0.0  # the most that one of their backwards took on top, in the same
    last: str = ""  # the name of that forward's last block
    skipped: float = 0.0  # of the rest, for blocks that did not run, but may this time


class Outlook(NamedTuple):
    """What is expected of a block."""

    name: str
    profile: Profile  # for this batch
    input_bytes: int
    pinned_bytes: int
    course: Course
    most_plain_bytes: float | None  # that it can hold with no tape. None if it needs one


class Plan(NamedTuple):
    rung: int | None  # None to run plainly
    plain_bytes: int = 0
    work: int = 0  # of its backward, beyond what it holds
    is_ample: bool = False  # so like blocks need not look again
    is_tight: bool = False  # on the card itself, so that an allocation may fail


def plan_for(step: Step, outlook: Outlook) -> Plan:
    """Chooses how the next block runs, and starts offloading what will not fit."""
    (name, profile, input_bytes, pinned, course, most_plain), ledger = outlook, step.ledger
    shipping, intervals, limit = ledger.shipping, step.intervals, step.limit
    own = course.rest or 1 + step.blocks_to_come()  # blocks in this forward, of this one's size
    blocks = own + step.later_blocks()
    plain: float = profile.made_bytes + pinned
    fixed = input_bytes + pinned + profile.held_casts
    work = int(max(profile.backward_work, course.work * plain))
    gradients = step.gradients_after(course.last)
    least_chunks, larger_chunks = _for_chunks(step, input_bytes)
    late = intervals.late_bytes(name, input_bytes) + least_chunks
    beside = intervals.beside_a_backward(input_bytes)
    in_backward = work + gradients
    if step.offloads:  # to make room only when backward begins would mean waiting for the link
        in_backward += max(0, (beside or 0) - ledger.unseen)
    on_top = max(late, in_backward) + input_bytes * step.offloads
    room = limit - ledger.used - on_top + shipping.leaving()
    brief, long = [(blocks - 1) * each * step.offloads for each in profile.link_seconds]
    # What comes back must have room beside the backward before it, or the device waits.
    ahead = max(0, limit - in_backward - input_bytes - plain)
    free, more = [min(shipping.free_within(each), (blocks - 1) * ahead) for each in (brief, long)]
    capacity = room + free if limit else 0
    # A taped block takes longer where the host is the limit, and so lets more travel.
    bonus = (more - free) / blocks if limit else 0
    shipping.wishes(blocks * (plain if limit else fixed) - room, long)

    count = spare = 0.0
    can_leave = step.offloads and not step.books.lessons.plain_blocks_stay
    can_leave = can_leave and shipping.could_take(ledger.counted + blocks * plain)
    if most_plain and limit and beside is not None:
        if not can_leave:  # so no estimate may be too low
            plain, spare = most_plain, max(beside + input_bytes, larger_chunks)
            first = name if blocks * plain <= capacity - spare else course.last  # of the plain ones
            most = _most_that_cannot_leave(
                step, outlook._replace(name=first), blocks, work, on_top + spare
            )
        least = fixed + profile.rung_bytes[profile.rung_beside_plain] - bonus
        count = _plain_ones(capacity - spare, blocks, plain, least)
        count = count if can_leave else min(count, most // plain)
        if can_leave and ahead < _AHEAD * plain:
            count, can_leave = min(count, max(0, room) // plain), False
    if is_plain := count >= blocks - 0.01:
        held, rung = blocks * plain, None
    # One is kept for the last block, whose replay would come on top of all that is held.
    elif can_leave and count > 1 and (is_plain := step.takes_turn((count - 1) / (blocks - 1))):
        held, rung = capacity + bonus * (blocks - count), None
    else:
        count = 0 if blocks > own else min(int(count), int(own) - 1)
        is_hopeful = not (count or step.offloads)
        taped = own - count - course.skipped * is_hopeful
        share = (capacity - count * plain - spare * bool(count)) / taped - fixed + bonus
        rung = _rung_for(step, profile, share, is_hopeful) if limit else 0
        travels = _rung_worth_waiting_for(step, profile, blocks, fixed) if limit else 0
        most = blocks * (fixed + profile.rung_bytes[-1]) + count * plain
        rung, fixed = max(rung, travels), fixed + profile.rung_bytes[travels]
        held = max(min(capacity + bonus * (blocks - count), most), blocks * fixed)
    if step.offloads:
        # What every block leaves behind must not take the room that backward fetches into.
        trifle = (limit or math.inf) / (_LEFT_BEHIND * step.block_count)
        shipping.send_ahead(held - room, profile.link_seconds[not is_plain], trifle)
    margin = _AMPLE if can_leave else _AMPLE_IF_FIXED
    is_ample = count >= blocks - 0.01 and step.memory.fits(margin * (held + on_top + gradients))
    return Plan(rung, int(plain), work, is_ample, is_plain and step.is_tight(held + on_top))


def _rung_for(step: Step, profile: Profile, share: float, is_hopeful: bool) -> int:
    """Chooses the rung for a block's share. A hopeful one is higher, for the ledger to trim."""
    rungs, top = profile.rung_bytes, len(profile.rungs) - 1
    if is_hopeful and not step.blocks_to_come():  # its backward comes next, and needs all anyway
        return top
    rung = min(max(0, bisect.bisect_right(rungs, share) - 1) + is_hopeful, top)
    # Time that the link is idle is lost to later blocks, so coarse rungs take turns.
    if step.offloads and profile.layout.is_compiled and rung < top and share > rungs[rung]:
        rung += step.takes_turn((share - rungs[rung]) / (rungs[rung + 1] - rungs[rung]))
    # Earlier blocks may hold what is worth less, as before a forward that nobody expected.
    while is_hopeful and rung < top and profile.rungs[rung + 1].price > step.ledger.cheapest():
        rung += 1
    return rung


def _rung_worth_waiting_for(step: Step, profile: Profile, blocks: float, fixed: int) -> int:
    """Finds the highest rung that takes longer to replay than to send and fetch."""
    shipping, rung = step.ledger.shipping, 0
    # The inputs come first, also those that have not left yet.
    room = _FILLED * shipping.room() - step.ledger.counted - blocks * fixed if step.offloads else 0
    for above in profile.rungs[1:]:
        if above.price <= 2 * shipping.price() or above.nbytes > room:
            break
        rung += 1
    return rung


def _plain_ones(capacity: float, blocks: float, plain: float, least: float) -> float:
    """Counts the plain blocks that fit in `capacity`, if each of the others holds `least`."""
    if blocks * plain <= capacity:
        return blocks
    return max(0, (capacity - blocks * least) // (plain - least)) if plain > least else 0


def _most_that_cannot_leave(
    step: Step, outlook: Outlook, blocks: float, work: int, on_top: float
) -> float:
    """Gives the bytes that plain blocks may still take, where they cannot be offloaded."""
    name, _, input_bytes, _, _, plain = outlook
    limit, held = step.limit, step.ledger.plain_bytes
    if step.books.options.budget == "auto" and step.device.is_card:
        return max(0, _TRIFLE * limit - held)  # stock would have left that memory for a surprise
    if step.books.lessons.is_irregular:
        is_ample = step.memory.fits(_AMPLE_IF_IRREGULAR * (blocks * (plain or 0) + on_top))
        return limit if is_ample else 0
    # Another forward must fit at its floor, and gradients come as backward frees the blocks.
    least = least_need(step, name, input_bytes, work + (plain or 0))
    least += least_need(step, "", input_bytes, 0)
    if (plain or 0) + step.gradients_after(name) + on_top + least > limit + held:
        return 0
    least += step.intervals.most_unseen(input_bytes)
    return max(0, policy.most_plain_bytes(least, limit) - held)


def least_need(step: Step, name: str, input_bytes: int, work: float) -> float:
    """Estimates the floor of a forward and its backward. `work` is that of one block."""
    inputs = policy.inputs_at_the_floor(step.block_count, drops_inputs=True)
    return inputs * input_bytes + max(work, step.intervals.late_bytes(name, input_bytes))


def _for_chunks(step: Step, input_bytes: int) -> tuple[int, int]:
    """The least that a chunked loss takes, and what larger chunks were worth on top of that.

    It books for itself, so the gauge has found nothing of it.
    """
    last = step.books.logbook.before
    if not (last.least_head_bytes and (then := last.entries and last.entries[-1].input_bytes)):
        return 0, 0
    growing = min(last.least_chunk_bytes + then, last.least_head_bytes)  # with the input's gradient
    more = (last.head_bytes - last.least_head_bytes) * min(input_bytes, then) // then
    return last.least_head_bytes + growing * (input_bytes - then) // then, more
