"""After a step's backward: its peak, whether its budget held, and what to say if not."""

from relight.budget import messages, policy
from relight.budget.books import Books, Gradients
from relight.budget.gauge import can_follow
from relight.budget.intervals import BACKWARD, FORWARD, OUTSIDE_BLOCKS, Intervals
from relight.budget.ledger import Ledger
from relight.compat.devices import device_of
from relight.sizes import format_size


class Verdict:
    def __init__(self, books: Books, ledger: Ledger, intervals: Intervals, budget: int) -> None:
        self._budget, log = budget, books.logbook.last
        self._books, self._ledger, self._intervals, self._log = books, ledger, intervals, log
        self._is_card = device_of(ledger.device).is_card

    def give(self) -> None:
        """Judges the step against its budget. A further backward in the step repeats this."""
        books, ledger, log, intervals = self._books, self._ledger, self._log, self._intervals
        gauge, known = ledger.gauge, intervals.known
        if gauge.follows:
            books.inventory.look_again()  # an engine may have swapped the weights
            intervals.end_early()
        elif self._is_card:
            gauge.leave_out_gradients(books.inventory.trained(), ledger)
            intervals.note_high(gauge.read(ledger.counted)[1])
        highest = self._beyond_gradients()
        log.peak = int(min(log.peak, max(highest, gauge.most_by_counters())))
        if intervals.is_whole and can_follow():
            log.measured = highest
        if log.is_careful:
            log.peak = max(log.peak, highest)
            if (fullest := log.fullest()) and policy.is_set_outside(highest, fullest.beside or 0):
                known.unavoidable = max(known.unavoidable, highest)
        peak, like = log.measured, books.logbook.last_measured
        if peak is None:
            is_over = 0 < self._budget < log.peak
            peak = max(highest, is_over and ((log.repeats(like) and like.measured) or log.peak))
        room = max(gauge.gradient_bytes, intervals.gradient_room) * intervals.makes_gradients
        aside, books.logbook.pass_peak = books.logbook.pass_peak - room, 0
        if aside > max(peak, log.measured or log.peak):
            peak = log.pass_peak = aside
            log.measured = log.measured and aside
        books.logbook.close(log, peak)
        self._judge(peak)

    def _beyond_gradients(self) -> int:
        """Gives the peak without gradients. All count as there, if the step made and kept them."""
        books, intervals, gauge = self._books, self._intervals, self._ledger.gauge
        if not intervals.makes_gradients:
            return intervals.highest
        have_stayed = all(each() is not None for each in gauge.gradients)
        if intervals.is_whole:
            nbytes, weights = gauge.gradient_bytes * have_stayed, len(books.inventory.trained())
            books.lessons.gradients[gauge.device] = Gradients(nbytes, weights, gauge.gradients[:])
        if not have_stayed:
            return intervals.highest
        if not (intervals.is_whole or self._is_card):
            return max(0, intervals.highest - intervals.gradient_room)
        gradients = max(gauge.gradient_bytes, intervals.gradient_room)
        return max(0, intervals.highest_with_gradients - gradients)

    def _judge(self, peak: int) -> None:
        books, log, intervals, budget = self._books, self._log, self._intervals, self._budget
        # Above the limit, everything that could go has gone, so that is the floor.
        limit = 0 if log.is_careful else policy.limit_of(budget, self._ledger.ceiling)
        is_at_floor = log.peak > limit and not self._ledger.plain_bytes
        log.floor = int(log.peak / policy.MARGIN) if is_at_floor else 0
        if peak <= budget:
            return
        if budget and not log.is_over:
            log.is_over = True
            books.logbook.steps_over += 1
        # Even the ledger's own count did not fit, so somebody else holds what they save.
        books.lessons.plain_blocks_stay |= bool(self._ledger.plain_bytes) and log.peak > budget
        if log.pass_peak:
            if budget:
                over = f"a step went over its budget of {format_size(budget)}."
                books.warner.once("pass", f"{over} {messages.about_pass(log, books.options)}")
            return
        if log.floor and intervals.highest_at.phase in (FORWARD, BACKWARD):
            log.peak_in_blocks = peak
        if log.floor and books.options.budget not in ("min", "auto"):
            if not books.warner.has_said("floor"):  # the advice takes a plan of its own
                advice = messages.advice(log, books.options, self._is_card)
                books.warner.once("floor", messages.below_floor(budget, log, advice))
        elif budget and not log.floor and peak * policy.MARGIN > budget:  # more than rounding
            books.warner.once("over", messages.went_over(budget, peak, self._place()))

    def _place(self) -> str:
        """Names the interval in which the step's peak lay."""
        phase, name, *_ = self._intervals.highest_at
        name = name or "the model"
        if phase == OUTSIDE_BLOCKS:
            return f"the work after {name}, outside the blocks, such as the loss"
        return f"the {phase} of {name}" if phase in (FORWARD, BACKWARD) else "the loss"
