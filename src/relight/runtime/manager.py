"""The settings and the running state of one enabled model."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from weakref import ReferenceType, WeakSet

import torch
from torch import Tensor, nn

from relight import _torch
from relight.cache import Cache
from relight.errors import add_note, warn
from relight.plan import chain
from relight.runtime.auto import Trainee
from relight.runtime.journal import Journal
from relight.runtime.ledger import Ledger, ledger_of
from relight.sizes import Budget, format_size
from relight.tape import probes
from relight.tape.graph import Graph
from relight.tape.layout import Layout
from relight.tape.tape import Tape

_MARGIN = 0.99  # for scalars, indices and the allocator's rounding


@dataclass(frozen=True)
class Settings:
    budget: Budget = "auto"
    chunk_loss: bool = False
    offload: bool = False


class Account:
    """One model's step on one device."""

    def __init__(self, manager: "Manager", ledger: Ledger, budget: int) -> None:
        self.manager = manager
        self.ledger = ledger
        self.step = ledger.step
        self.budget = budget
        self.journal = manager.journal
        self.blocks_run = 0
        self.audited: Counter[Graph] = Counter()
        self.last_shipped: Any = None
        self.audited_tapes: WeakSet[Tape] = WeakSet()
        self._reviewing = False

    @property
    def limit(self) -> float:
        return _MARGIN * min(self.budget, self.ledger.ceiling)

    def blocks_to_come(self) -> int:
        """In this forward."""
        return -self.blocks_run % self.manager.block_count

    def make_room(self, need: float) -> None:
        self.ledger.make_room(need, self.limit)
        self.journal.peak = max(self.journal.peak, self.ledger.peak)

    def backward_begins(self) -> None:
        self.ledger.backward_seen = True
        if not all(tape.weights_have_stayed() for tape in self.audited_tapes):
            self.manager.weights_move = True
        self.audited_tapes.clear()
        if not self._reviewing and _torch.backward_id() >= 0:
            self._reviewing = True
            _torch.after_backward(self._review)

    def _review(self) -> None:
        journal, budget = self.journal, self.manager.settings.budget
        # Above the limit, everything that could go has gone, so that is the floor.
        over = [need for need in (journal.peak, journal.last_bytes) if need > self.limit]
        journal.floor = int(max(over, default=0) / _MARGIN)
        journal.peak = max(journal.peak, journal.last_bytes)
        if isinstance(budget, int) and journal.peak > budget:
            self.manager.warn_once(
                "floor",
                f"a budget of {format_size(budget)} is below this batch's floor of "
                f"{format_size(journal.floor)}{self._batch()}, so this step runs at the floor. "
                f"{self._advice()} The budget counts what a step takes beyond weights, gradients "
                "and optimizer state.",
            )

    def out_of_memory(self, error: BaseException, freed: bool) -> bool:
        if self.ledger.relieve() or freed:
            self.manager.warn_once(
                "memory",
                "an allocation failed, so optional tensors were dropped and the budget lowered "
                f"to {format_size(self.ledger.ceiling)} for a while. The numbers are the same.",
            )
            return True
        if not any("relight" in note for note in getattr(error, "__notes__", ())):
            weights = sum(p.nbytes for p in self.manager.parameters() if type(p.data) is Tensor)
            add_note(
                error,
                f"relight: even the floor does not fit{self._batch()}. Weights take "
                f"{format_size(weights)}, with gradients and optimizer state on top, and the "
                f"step holds {format_size(self.ledger.used)} that cannot be replayed. "
                f"{self._advice()}",
            )
        return False

    def _batch(self) -> str:
        shape = " x ".join(map(str, self.journal.batch))
        return f" (block inputs of {shape})" if shape else ""

    def _advice(self) -> str:
        journal, settings = self.journal, self.manager.settings
        if not settings.chunk_loss and 2 * journal.head_bytes > journal.peak:
            return f"The logits take {format_size(journal.head_bytes)} of it: try chunk_loss=True."
        offload = self.ledger.device.type == "cuda" and not settings.offload
        return f"Try a smaller or shorter batch{', or offload=True' if offload else ''}."


@dataclass(slots=True)
class PlainRun:
    """The rest of one forward, which has been booked to run plainly."""

    account: Account
    layout: Layout
    shape: torch.Size
    input_bytes: int
    line: ReferenceType[Any]  # on the ledger
    block_bytes: int
    blocks_left: int

    def covers(self, last_layout: Layout | None, hidden: Tensor | None) -> bool:
        ledger = self.account.ledger
        return (
            self.blocks_left > 0
            and last_layout is not None
            and last_layout.graph is self.layout.graph
            and hidden is not None
            and hidden.shape == self.shape
            and self.account.step == ledger.step
            and not ledger.backward_seen
            and _torch.top_saved_hooks() is None
        )

    def end(self) -> None:
        """A block of another kind has come, and books for itself."""
        self.account.ledger.refund(self.line, self.blocks_left * self.block_bytes)


class Manager:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.paused = False  # by transformers' own switch
        self.block_count = 0
        self._reset()

    def _reset(self) -> None:
        self.modules: WeakSet[nn.Module] = WeakSet()  # every one that is wrapped
        self.layouts: Cache[Layout] = Cache(256)
        self.journal = Journal()
        self.failure = probes.failure()
        self.weights_move = False  # between forward and backward, as when blocks are swapped
        self.head_ratio = 0.0  # memory that the head needs, per byte of its input
        self.plain_run: PlainRun | None = None
        self.warned: set[str] = set()
        self.trainee: Trainee | None = None
        self.on_step: Callable[[], None] | None = None
        self._first: object = None
        self._accounts: dict[torch.device, Account] = {}
        self._resident: WeakSet[torch.UntypedStorage] | None = None

    def __getstate__(self) -> dict[str, Any]:
        names = "settings", "paused", "block_count"
        return {name: vars(self)[name] for name in names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reset()

    def configure(self, settings: Settings) -> None:
        if settings != self.settings:
            self.settings = settings
            self.plain_run = None
            self._accounts.clear()
            self.warned.discard("floor")
        self.paused = False
        if settings.offload and not torch.cuda.is_available():
            self.warn_once(
                "offload", "offload=True does nothing on a CPU, where memory is the host's."
            )

    def parameters(self) -> Iterator[Tensor]:
        return iter(
            {id(p): p for module in list(self.modules) for p in module.parameters()}.values()
        )

    def is_resident(self, storage: torch.UntypedStorage) -> bool:
        """Buffers are part of the model, not of the step."""
        if self._resident is None:
            buffers = [each for module in list(self.modules) for each in module.buffers()]
            self._resident = WeakSet(
                b.untyped_storage() for b in buffers if b.layout is torch.strided
            )
        return storage in self._resident

    def account(self, device: torch.device, caller: object) -> Account:
        """The account of the step that `caller`, a block or a part, is about to run in."""
        ledger = ledger_of(device)
        self._first = self._first or caller
        ledger.enter_forward(first=caller is self._first)
        account = self._accounts.get(device)
        if account is None or account.step != ledger.step:
            if account is None or account.journal is self.journal:
                self.journal = Journal()
            if ledger.step & (ledger.step - 1) == 0:
                self._resident = None  # the model may have moved
            account = self._accounts[device] = Account(self, ledger, self._budget(ledger))
            self.journal.budget = account.budget
            if self.on_step:
                self.on_step()
        return account

    def _budget(self, ledger: Ledger) -> int:
        budget = self.settings.budget
        if self.trainee is None:
            self.trainee = Trainee(self.parameters)
        if budget == "auto":
            return self.trainee.budget(ledger.device, ledger.used)
        return 0 if budget == "min" else budget

    def block_begins(self, account: Account) -> None:
        if account.blocks_run == self.block_count and self.settings.budget == "auto":
            # With several forwards, autograd holds a second copy of the gradients.
            assert self.trainee is not None
            second = self.trainee.gradient_bytes(account.ledger.device)
            account.budget = max(0, account.budget - second)
        account.blocks_run += 1

    def may_drop_input(self, depth: int) -> bool:
        return depth % self.block_count in chain.droppable(self.block_count)

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self.warned:
            self.warned.add(topic)
            warn(message)
