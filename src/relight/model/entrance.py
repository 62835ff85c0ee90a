"""The one way into a block: a model's own, a script's call of torch's checkpoint, or ours."""

from typing import Any

from relight.compat.guard import guarded
from relight.model.fallbacks import stock_checkpoint
from relight.model.modes import Mode, Situation, choose_mode
from relight.trace import recorder


class Visit:
    """One call of a block."""

    def __init__(self, function: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs

    def situation(self) -> Situation:
        raise NotImplementedError

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def run_inside(self) -> Any:
        return self.run()

    def run_frozen(self, why: str) -> Any:
        return self.run()

    def run_plainly(self) -> Any:
        return self.run()

    def run_taped(self) -> Any:
        raise NotImplementedError

    def falls_back(self, why: str) -> None:
        """Notes that a block which should have a tape is about to run without one."""


def enter(visit: Visit) -> Any:
    is_inside = recorder.current.recorder is not None
    decision = choose_mode(Situation(is_inside=True) if is_inside else visit.situation())
    match decision.mode:
        case Mode.TAPED:
            return guarded(visit.run_taped)
        case Mode.PLAIN:
            return visit.run_plainly()
        case Mode.INSIDE:
            return visit.run_inside()
        case Mode.FROZEN:
            return visit.run_frozen(decision.why)
    visit.falls_back(decision.why)
    if decision.mode is Mode.STOCK:
        return stock_checkpoint(visit.function, visit.args, visit.kwargs)
    return visit.run()
