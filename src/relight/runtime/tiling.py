"""Which runs of a block are tiled, and why a block never is."""

from torch import nn

from relight.budget.log import BlockLog
from relight.budget.step import Step
from relight.budget.tiling import need_without_tiles
from relight.compat import swapping
from relight.plan.profile import profile_of
from relight.runtime.model import Manager
from relight.store import engines
from relight.tile.recorder import PUTS_CALLS_OFF


class TileHistory:
    """What one block has learnt of its work without tiles, on the largest input that showed it."""

    def __init__(self) -> None:
        self.input_bytes = self.work_bytes = 0
        self.refusal = ""


class TileChoice:
    """For one run of a block. Once a batch is known not to fit, all that follows is tiled."""

    def __init__(
        self, manager: Manager, step: Step, history: TileHistory, log: BlockLog, drops_inputs: bool
    ) -> None:
        self._manager, self._step, self._history, self._log = manager, step, history, log
        self._limit, self._drops_inputs = manager.limit_for_tiles(step), drops_inputs
        self.block_bytes = log.input_bytes

    def may_tile(self, module: nn.Module, last: BlockLog) -> bool:
        """False where the usual recorder will do: putting calls off costs host time."""
        history = self._history
        all_pins = last.pinned_bytes * self._manager.block_count / max(last.input_bytes, 1)
        work = history.work_bytes / max(history.input_bytes, 1)
        if last.runs_once == PUTS_CALLS_OFF and all_pins > work:
            history.refusal = "it has to run a second time, to give up its pins"
        elif engines.gathers_by_hand(module):
            history.refusal = "ZeRO-3 gathers its weights one module at a time"
        elif not swapping.works():
            history.refusal = "this torch cannot swap one tensor for another"
        if why := history.refusal:
            self._log.not_tiled, name = why, self._log.name or "the model"
            message = f"tile=True does nothing for {name}, because {why}."
            self._manager.warn_once(f"not tiled: {why}", message)
            return False
        ratio = self.block_bytes / max(history.input_bytes, 1)
        least, most = sorted(int(history.work_bytes * each) for each in (ratio, ratio**2))
        return self._settle(least) or not history.work_bytes or not self._fits(most)

    def tiles(self, whole_bytes: int) -> bool:
        return self._learn(whole_bytes + self.block_bytes)  # with what the stretch reads

    def recorded(self) -> None:
        """A whole tape shows the work between its stretches too."""
        if (layout := self._log.layout) is not None and not layout.tiled:
            self._learn(profile_of(layout).backward_peak(staged=True))

    def bypassed(self) -> None:
        self._history.refusal = "code that Python does not see, such as vmap, works in it"

    def _learn(self, work: int) -> bool:
        history = self._history
        known = max((history.input_bytes, history.work_bytes), (self.block_bytes, work))
        history.input_bytes, history.work_bytes = known
        return self._settle(work)

    def _settle(self, work: int) -> bool:
        """Whether the step is tiled from here on."""
        log = self._step.log
        log.is_tiled = log.is_tiled or not self._fits(work)
        if not log.is_tiled:
            log.untiled_need = max(log.untiled_need, self._need(work))
        return log.is_tiled

    def _fits(self, work: int) -> bool:
        return self._need(work) + self._manager.untiled_excess * self.block_bytes <= self._limit

    def _need(self, work: int) -> int:
        return need_without_tiles(self._step, self.block_bytes, work, self._drops_inputs)
