"""Which runs of a block are tiled, and why a block never is."""

from torch import nn

from relight.budget.log import BlockLog
from relight.budget.step import Step
from relight.budget.tiling import need_without_tiles
from relight.compat import swapping
from relight.compat.devices import rates_of
from relight.model.history import TileHistory
from relight.model.manager import Manager
from relight.plan.profile import profile_of
from relight.rows.tiles.fusing import Fuser
from relight.values import engines


class TileChoice:
    """For one run of a block. Once a batch is known not to fit, all that follows is tiled."""

    def __init__(
        self, manager: Manager, step: Step, history: TileHistory, log: BlockLog, drops_inputs: bool
    ) -> None:
        self._manager, self._step, self._history, self._log = manager, step, history, log
        # A step that is at the floor only to be careful has its whole budget to fit in.
        self._limit, self._drops_inputs = min(step.budget, step.ledger.ceiling), drops_inputs
        self.block_bytes = log.input_bytes
        self.fuser: Fuser | None = None

    def compiles(self) -> None:
        """A compiled block's backward needs all its rows at once, so its tiles are compiled."""
        from relight.compiled import tiles  # importing torch's compiler takes seconds

        bandwidth = rates_of(self._step.ledger.device.type).bandwidth
        self.fuser = Fuser(tiles.fuse, tiles.SECONDS_PER_CALL * bandwidth)

    def expect(self, work: int, is_linear: bool) -> None:
        """Before its first run."""
        self._history.is_linear = is_linear
        self._history.input_bytes, self._history.work_bytes = self.block_bytes, work

    def may_tile(self, module: nn.Module) -> bool:
        """False where the usual recorder will do: putting calls off costs host time."""
        history, self._kind = self._history, type(module)
        if engines.gathers_by_hand(module) and any(map(engines.may_leave, module.parameters())):
            if self._step.log.number == 1:  # the engine's hooks came before relight knew of it
                return False
            self._refuse("ZeRO-3 gathers its weights one module at a time")
        elif not swapping.works():
            self._refuse("this torch cannot swap one tensor for another")
        if why := self._manager.expectations.never_tiled.get(self._kind):
            self._log.not_tiled, name = why, self._log.name or "the model"
            message = f"tile=True does nothing for {name}, because {why}."
            self._manager.books.left_out(f"not tiled: {why}", message)
            return False
        ratio = self.block_bytes / max(history.input_bytes, 1)
        growths = ratio, ratio if history.is_linear else ratio**2
        least, most = sorted(int(history.work_bytes * each) for each in growths)
        return self._settle(least) or not history.work_bytes or not self._fits(most)

    @property
    def is_tiled(self) -> bool:
        return self._step.log.is_tiled

    def tiles(self, whole_bytes: int) -> bool:
        return self._learn(whole_bytes + self.block_bytes)  # with what the stretch reads

    def recorded(self) -> None:
        log = self._log
        if log.layout is not None and not log.layout.tiled:  # it shows the work between stretches
            self._learn(profile_of(log.layout).backward_peak(staged=True))

    def bypassed(self) -> None:
        self._refuse("code that Python does not see, such as vmap, works in it")

    def _refuse(self, why: str) -> None:
        """For all blocks of its class, so that those to come in this step gain by it."""
        self._manager.expectations.never_tiled[self._kind] = why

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
        return (
            self._need(work) + self._manager.books.lessons.untiled_excess * self.block_bytes
            <= self._limit
        )

    def _need(self, work: int) -> int:
        return need_without_tiles(self._step, self.block_bytes, work, self._drops_inputs)
