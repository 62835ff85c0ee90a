"""Passes without gradients in the middle of training, such as a reference policy's."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from relight.budget.books import Books
from relight.budget.ledger import Ledger
from relight.compat import guard

_MUCH_LARGER = 1.15
_thread = threading.local()  # .is_inside: of a pass, which covers those of the model's parts


def run(books: Books, device: torch.device, items: int, forward: Callable[[], Any]) -> Any:
    """Makes room for `forward`, on so many elements, and notes its peak for the step's verdict."""
    if getattr(_thread, "is_inside", False):
        return forward()
    debt = guard.owe(partial(setattr, _thread, "is_inside", False))
    _thread.is_inside = True
    try:
        return _run(books, device, items, forward)
    finally:
        guard.repay(debt)


def _run(books: Books, device: torch.device, items: int, forward: Callable[[], Any]) -> Any:
    then, nbytes = books.lessons.largest_pass
    nbytes, step = nbytes * items // max(then, 1), books.steps.get(device)
    held = 0
    if step is not None and not step.ledger.backward_seen and step.ledger.waiting:
        step.ledger.evict(nbytes, step.limit)
        if step.log.entries and not step.blocks_to_come():
            step.pass_begins()
        held = step.ledger.counted
    if items > _MUCH_LARGER * then:
        empty = Ledger(device)  # counts nothing, so its gauge sees all that the pass takes
        gauge = empty.gauge
        gauge.begin_step(0, ())
        debt = guard.owe(gauge.pause)
        gauge.resume()
        try:
            result = forward()
        finally:
            guard.repay(debt)
        _, nbytes = gauge.read(0)
        books.lessons.largest_pass = items, nbytes
    else:
        result = forward()
    books.logbook.pass_peak = max(books.logbook.pass_peak, held + nbytes)
    return result
