"""One model's budget, and the course of its steps."""

from collections.abc import Callable
from dataclasses import replace

import torch

from relight.budget import memory
from relight.budget.auto import AutoBudget
from relight.budget.books import Books
from relight.budget.gauge import can_follow
from relight.budget.ledger import Ledger, ledger_of
from relight.budget.options import Options
from relight.budget.step import Step
from relight.compat import private
from relight.compat.devices import Card, device_of
from relight.sizes import format_size, share_in

_STEPS_BETWEEN_INVENTORIES = 256
_CANNOT_MEASURE = (
    "this torch does not let relight see what a CPU allocates, so no budget could be held, and "
    "every step runs at the floor. Upgrade relight."
)


class Account:
    def __init__(self, options: Options) -> None:
        self.books = Books(options)
        self.on_step: dict[str, Callable[[], None]] = {}  # by who asked to be told
        self._first: object = None  # the caller that its first step began with
        self._auto: AutoBudget | None = None

    def configure(self, options: Options) -> None:
        books, lessons = self.books, self.books.lessons
        if options != books.options:
            before, books.options = books.options, options
            books.steps.clear()
            if replace(before, budget=options.budget) != options:
                lessons.by_device.clear()
                lessons.largest_pass = 0, 0
            lessons.steps_to_follow = 2
            books.warner.forget("over", "floor")
        if options.offload and not torch.cuda.is_available():
            books.warner.once(
                "offload", "offload=True does nothing on a CPU, where memory is the host's."
            )

    def step(self, device: torch.device, caller: object, items: int = 0) -> Step:
        """The step that `caller`, such as a wrapper, is about to run in, on so many elements."""
        books = self.books
        step: Step | None = books.steps.get(device)
        # A forward that waits keeps its ledger, since DataParallel runs each in a new thread.
        waits = step is not None and not step.ledger.backward_seen and step.ledger.waiting
        ledger = step.ledger if step and waits else ledger_of(device)
        self._first = self._first or caller
        if step is None and private.saved_hooks_allowed() and not private.dispatch_modes():
            device_of(device).set_up()
        if ledger.enter_forward(first=caller == self._first):
            trained = books.inventory.trained() if device_of(device).is_card else ()
            ledger.gauge.begin_step(ledger.counted, trained, goes_on=ledger.has_made_graph)
        if step is None or step.number != ledger.step:
            logbook, lessons = books.logbook, books.lessons
            # Under `device_map`, the first card to run turns it for all.
            is_first = not books.steps or logbook.last.had_backward
            if step.log is logbook.last if step else is_first:
                logbook.turn_page()
                lessons.steps_to_follow -= logbook.steps > 1 and lessons.steps_to_follow > 0
            if lessons.steps_to_follow or logbook.steps % _STEPS_BETWEEN_INVENTORIES == 0:
                books.inventory.look_again()
            step = books.steps[device] = Step(books, ledger, self._budget(ledger), items)
            for tell in self.on_step.values():
                tell()
        return step

    def _budget(self, ledger: Ledger) -> int:
        budget, device = self.books.options.budget, device_of(ledger.device)
        if not (can_follow() or device.is_card) and budget != "min":
            self.books.warner.once("gauge", _CANNOT_MEASURE)
        self._auto = self._auto or AutoBudget(self.books)
        if budget == "auto":
            return self._auto.budget(ledger.device, ledger.used)
        if (share := share_in(budget)) is not None:
            wanted = int(share * device.total_bytes())
            claimed = self._auto.still_to_come(ledger.device) - ledger.used
            free = memory.usable(device) - claimed if device.is_card else wanted
            return max(0, min(wanted, free))
        if self.books.lessons.steps_to_follow:  # as after every change of the settings
            self.warn_if_too_large(ledger.device)
        return budget if isinstance(budget, int) else 0

    def warn_if_too_large(self, place: torch.device) -> None:
        """Warns of a budget in bytes that the device could never give."""
        budget = self.books.options.budget
        if not (isinstance(budget, int) and place.type in ("cpu", "cuda")):
            return
        device = device_of(place)
        total, found = device.total_bytes(), device.counters()
        if budget > total - (found.allocated if found else 0):
            free = device.free_bytes() if isinstance(device, Card) else memory.free_on_host()
            self.books.warner.once(
                f"larger than the device: {budget}",
                f"a budget of {format_size(budget)} is more than {place} can give: it has "
                f"{format_size(total)}, of which {format_size(free)} is free. A budget is not the "
                "card's size, but what a step may take beyond weights, gradients and optimizer "
                "state. Leave it out to use what is free.",
            )
