"""The one change that would help a step most."""

from relight.budget.messages import about_pass, advice, cause_outside
from relight.model.manager import Manager
from relight.plan import frontier
from relight.sizes import format_size, rounded_up
from relight.tools.report.figures import Figures

_WORTH_SAYING = 0.2  # of the peak
_WORTH_RAISING = 1.15
_NO_EXTRA = 0.005


def best_change(figures: Figures, manager: Manager) -> str:
    log, options, (peak, extra) = figures.log, manager.options, figures.point
    if fallback := next((each for each in figures.entries if each.is_fallback), None):
        return f"Remove what keeps {fallback.name or 'the model'} off the tape: {fallback.untaped}."
    if not figures.links:
        return ""
    if log.pass_peak > log.budget:
        return about_pass(log, options)
    if log.is_careful and log.budget > peak:
        return (
            "Run more steps: one on a batch unlike those before runs at the floor, to measure it."
        )
    if options.budget == "auto" and not log.budget:
        return 'Free some memory: "auto" has found none to spend, and stays at the floor.'

    if cause := cause_outside(log):
        return cause
    is_short = extra > _NO_EXTRA
    if is_short and (freed := _freed_by_chunks(figures, manager)) > _WORTH_SAYING * peak:
        return f"Try chunk_loss=True (--chunk-loss): it would free about {format_size(freed)}."
    if is_short and (pins := sum(x.own_pinned_bytes for x in figures.links)) > _WORTH_SAYING * peak:
        return (
            f"Look at what is pinned, {format_size(pins)} in all: relight.replayable() lets a "
            "Function or operator run again."
        )
    if log.floor and peak > log.budget > 0:
        return f"The budget is below the floor. {advice(log, options, is_gpu=False)}"
    return _larger_budget(figures) if is_short else _room_to_spare(figures)


def _freed_by_chunks(figures: Figures, manager: Manager) -> int:
    log = figures.log
    if manager.options.chunk_loss or log.loss_chunks or not log.logits_bytes:
        return 0
    # A trainer that makes no whole logits has chunked its loss by itself.
    rest = log.head_bytes - min(log.head_bytes, 3 * log.logits_bytes)
    with_whole, with_chunks = (
        frontier.floor(figures.links, each + log.beside_head) for each in (log.head_bytes, rest)
    )
    return with_whole.peak_bytes - with_chunks.peak_bytes


def _larger_budget(figures: Figures) -> str:
    peak, extra = figures.point
    least = _WORTH_RAISING * max(peak, figures.log.budget)
    better = [each for each in figures.curve if each.extra_compute <= extra / 2]
    if not better:
        return ""
    half = better[0]._replace(peak_bytes=max(better[0].peak_bytes, int(least)))
    return (
        f"If there is room, try a budget of {rounded_up(half.peak_bytes)}: the extra compute would "
        f"fall to about {half.extra_compute:.0%}."
    )


def _room_to_spare(figures: Figures) -> str:
    spare = figures.log.budget - figures.point.peak_bytes
    if spare < figures.point.peak_bytes:
        return "Nothing to change: a larger budget would save next to no compute."
    return f"Try a larger or longer batch: {format_size(spare)} of the budget is unused."
