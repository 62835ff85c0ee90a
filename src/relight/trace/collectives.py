"""Collectives on a tape.

Ranks have different plans, so no plan may decide which ones run again. Every rank replays all that
came before the block's last saved tensor, as stock checkpointing does: once in each backward, in
forward's order, and before anything else of the block.
"""

from collections.abc import Callable, Iterable
from typing import Any
from weakref import ref

from relight.compat import groups
from relight.ir.records import Make
from relight.trace.saves import Pending, SavingTracker
from relight.trace.tracker import Tracked
from relight.values.kinds import tensors_in
from relight.values.store import SavedStorage


def finished(func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Makes a collective call and waits for it, since a tape must know its result's bytes."""
    result = func(*args, **kwargs)
    if groups.is_work(result):
        result.wait()
    wait_for_all(result)
    return result


def wait_for_all(result: Any) -> None:
    for tensor in tensors_in(result):
        groups.wait_for(tensor)


def note(tracker: SavingTracker, pending: Pending, written: Iterable[Tracked]) -> Make:
    """Notes that a recorded call has communicated, and gives the value that stands for that."""
    make = tracker.communicated()
    held = [*[saved for saved, _ in pending], *[each.saved for each in written]]
    tracker.late_saves += [(len(tracker.sent), ref(each)) for each in held if each]
    return make


def book(tracker: SavingTracker, saves: tuple[tuple[int, int], ...]) -> tuple[tuple[int, int], ...]:
    """Marks the collectives that backward must replay as saved, and adds them to `saves`."""
    # A tensor whose graph is gone does not count: it may come from the logging of one rank.
    tracker.saved_inputs.clear()
    count = max((before for before, saved in tracker.late_saves if saved()), default=0)
    sent = sorted(tracker.sent)[:count]
    for value in sent:
        tracker.tape.collectives.append(wanted := SavedStorage())
        tracker.store.add_saved(value, wanted)
    return (*saves, *[(len(tracker.calls), value) for value in sent])
