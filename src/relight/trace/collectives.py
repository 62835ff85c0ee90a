"""Collectives on a tape.

Ranks have different plans, so no plan may decide which ones run again. Every rank replays all that
came before the block's last saved tensor, as stock checkpointing does: once in each backward, in
forward's order, and before anything else of the block.
"""

from collections.abc import Callable
from typing import Any

from relight.compat import groups
from relight.ir.records import SENT
from relight.trace.saves import SavingTracker
from relight.values.kinds import tensors_in
from relight.values.store import SavedStorage


def finished(func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A tape must know a result's bytes when the call returns."""
    result = func(*args, **kwargs)
    if groups.is_work(result):
        result.wait()
    wait_for_all(result)
    return result


def wait_for_all(result: Any) -> None:
    for tensor in tensors_in(result):
        groups.wait_for(tensor)


def book(tracker: SavingTracker, saves: tuple[tuple[int, int], ...]) -> tuple[tuple[int, int], ...]:
    """Makes the tape want those that are to be replayed. Gives `saves` with them."""
    calls, saved = tracker.calls, {value for _, value in saves}
    last = tracker.last_save
    for place, (call, made) in enumerate(zip(calls, tracker.tape.invocations, strict=True)):
        if made.saves or any(make.value in saved for make in call.makes):
            last = max(last, place + 1)
    sent = [call.makes[-1].value for call in calls[:last] if call.makes[-1].origin is SENT]
    for value in sent:
        tracker.tape.collectives.append(wanted := SavedStorage())
        tracker.store.add_saved(value, wanted)
    return (*saves, *[(len(calls), value) for value in sent])
