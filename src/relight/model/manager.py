"""One manager for each enabled model, and the course of its steps."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any
from weakref import ReferenceType

import torch
from torch import Tensor, nn

from relight.budget.account import Account, Options
from relight.budget.auto import AutoBudget
from relight.budget.device import share_of, too_large
from relight.budget.ledger import Ledger, ledger_of
from relight.budget.log import StepLog
from relight.budget.step import Step
from relight.cache import Cache
from relight.compat import private
from relight.ir.layout import Layout
from relight.model.compiling import Compiler
from relight.plan.profile import profile_of
from relight.replay import audit
from relight.sizes import share_in
from relight.trace import selftest
from relight.values.kinds import is_dense


@dataclass(slots=True)
class PlainRun:
    """The rest of one forward, which has been booked to run plainly."""

    step: Step
    layout: Layout
    shape: torch.Size
    input_bytes: int
    line: ReferenceType[Any]  # on the ledger
    blocks_left: int

    def covers(self, last_layout: Layout | None, hidden: Tensor | None) -> bool:
        ledger = self.step.ledger
        return (
            self.blocks_left > 0
            and last_layout is not None
            and last_layout.graph is self.layout.graph
            and hidden is not None
            and hidden.shape == self.shape
            and self.step.number == ledger.step
            and not ledger.backward_seen
            and private.top_saved_hooks() is None
        )

    def end(self) -> None:
        """A block of another kind has come, and books for itself."""
        self.step.ledger.refund(self.line, self.blocks_left * profile_of(self.layout).plain_bytes)


class Manager(Account):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.paused = False  # by transformers' own switch
        self.failure = selftest.failure()
        self.priced_for = ""  # the type of device that `relight plan` answers for
        self.layouts: Cache[Layout] = Cache(256)
        self.call_modules: Cache[Sequence[str]] = Cache(256)  # by kind of block and graph
        self.shared_weights: set[int] | None = set()  # see `Request`
        self.compiler = Compiler(self.warn_once)
        self.never_tiled: dict[type, str] = {}  # why, by the class of the block
        self.user_backend = ""  # of the last `torch.compile` around the model
        self.plain_run: PlainRun | None = None
        self.on_step: Callable[[], None] | None = None
        self._first: object = None
        self._places: dict[int, int] = {}  # of the weights, when the first step began
        self._auto: AutoBudget | None = None
        self._saved: dict[str, Any] = {}

    def saved_state(self) -> dict[str, Any]:
        """Plain settings, in one object, so that all wrappers of a copy share one manager."""
        self._saved.clear()
        self._saved.update(asdict(self.options), paused=self.paused, block_count=self.block_count)
        return self._saved

    def configure(self, options: Options) -> None:
        if options != self.options:
            before, self.options = self.options, options
            self.plain_run = None
            self.latest.clear()
            if replace(before, budget=options.budget) != options:
                self.corrections.clear()
                self.untiled_excess = 0.0
                self.compiler = Compiler(self.warn_once)
            self.steps_to_follow = 2
            self.warned.discard("over")
            self.warned.discard("floor")
        self.paused = False
        if options.offload and not torch.cuda.is_available():
            self.warn_once(
                "offload", "offload=True does nothing on a CPU, where memory is the host's."
            )

    def step(self, device: torch.device, caller: object) -> Step:
        """The step that `caller`, such as a wrapper, is about to run in."""
        step: Step | None = self.latest.get(device)
        # A forward that waits keeps its ledger, since DataParallel runs each in a new thread.
        waits = step is not None and not step.ledger.backward_seen and step.ledger.waiting
        ledger = step.ledger if step and waits else ledger_of(device)
        self._first = self._first or caller
        if ledger.enter_forward(first=caller == self._first):
            ledger.gauge.begin_step(
                ledger.counted, self.parameters() if device.type == "cuda" else ()
            )
        if step is None or step.number != ledger.step:
            if step is None or step.log is self.log:
                self.log = StepLog(self.steps + 1)
                self.steps += 1
                self.steps_to_follow -= self.steps > 1 and self.steps_to_follow > 0
            if audit.is_due(self.steps):
                self._resident = None  # the model may have moved
                self._find_shared_weights()
            is_first = self.steps == 1
            self._places = {id(p): _place_of(p) for p in self.parameters()} if is_first else {}
            step = self.latest[device] = Step(self, ledger, self._budget(ledger))
            self.log.budget = step.budget
            if self.on_step:
                self.on_step()
        return step

    def look_for_swaps(self, block: nn.Module) -> None:
        """A weight that came only for this block may have taken an earlier block's place."""
        if self._places:
            places = ((self._places.get(id(p)), _place_of(p)) for p in block.parameters())
            self.weights_move |= any(then and then != now for then, now in places)

    def _budget(self, ledger: Ledger) -> int:
        budget = self.options.budget
        self._auto = self._auto or AutoBudget(self.parameters)
        if budget == "auto":
            return self._auto.budget(ledger.device, ledger.used)
        if (share := share_in(budget)) is not None:
            claimed = self._auto.still_to_come(ledger.device) - ledger.used
            return share_of(ledger.device, share, claimed)
        if self.steps_to_follow:  # as after every change of the settings
            self.warn_if_too_large(ledger.device)
        return budget if isinstance(budget, int) else 0

    def limit_for_tiles(self, step: Step) -> float:
        """A step that is at the floor only to be careful has its whole budget to fit in."""
        ledger, budget = step.ledger, step.budget
        if self.options.budget == "auto" and not budget and self._auto:
            budget = self._auto.room(ledger.device, ledger.used)
        return min(budget, ledger.ceiling)

    def warn_if_too_large(self, device: torch.device) -> None:
        budget = self.options.budget
        if isinstance(budget, int) and (message := too_large(budget, device)):
            self.warn_once(f"larger than the device: {budget}", message)

    def _find_shared_weights(self) -> None:
        leaves = [each for each in list(self.modules) if next(each.children(), None) is None]
        self.shared_weights = {id(p) for each in leaves for p in each.parameters()}


def _place_of(weight: Tensor) -> int:
    with private.without_torch_function():
        return private.data_address(weight) if is_dense(weight) else 0
