"""One model's step on one device, and what it says when memory does not suffice."""

from collections import Counter
from weakref import ReferenceType, WeakSet

from torch import Tensor

from relight.budget import policy
from relight.budget.account import Account
from relight.budget.ledger import Ledger
from relight.budget.policy import Memory
from relight.compat import private
from relight.errors import add_note
from relight.execute.tape import Tape
from relight.ir.graph import Graph
from relight.sizes import format_size


class Step:
    """One model's step on one device."""

    def __init__(self, account: Account, ledger: Ledger, budget: int) -> None:
        self.account = account
        self.ledger = ledger
        self.number = ledger.step
        self.budget = budget
        self.log = account.log
        self.blocks_run = 0
        self.audited: Counter[Graph] = Counter()
        self.last_offloaded: ReferenceType[Tape] | None = None
        self.audited_tapes: WeakSet[Tape] = WeakSet()
        self._reviewing = False

    @property
    def limit(self) -> float:
        return policy.limit_of(self.budget, self.ledger.ceiling)

    @property
    def memory(self) -> Memory:
        return Memory(self.ledger.used, self.limit)

    def blocks_to_come(self) -> int:
        """In this forward."""
        return -self.blocks_run % self.account.block_count

    def make_room(self, need: float) -> None:
        self.ledger.make_room(need, self.limit)
        self.log.peak = max(self.log.peak, self.ledger.peak)

    def backward_begins(self) -> None:
        self.ledger.backward_seen = True
        if not all(tape.weights_have_stayed() for tape in self.audited_tapes):
            self.account.weights_move = True
        self.audited_tapes.clear()
        if not self._reviewing and private.backward_id() >= 0:
            self._reviewing = True
            private.after_backward(self._review)

    def _review(self) -> None:
        log, budget = self.log, self.account.options.budget
        # Above the limit, everything that could go has gone, so that is the floor.
        over = [need for need in (log.peak, log.last_bytes) if need > self.limit]
        log.floor = int(max(over, default=0) / policy.MARGIN)
        log.peak = max(log.peak, log.last_bytes)
        if isinstance(budget, int) and log.peak > budget:
            self.account.warn_once(
                "floor",
                f"a budget of {format_size(budget)} is below this batch's floor of "
                f"{format_size(log.floor)}{self._batch()}, so this step runs at the floor. "
                f"{self._advice()} The budget counts what a step takes beyond weights, gradients "
                "and optimizer state.",
            )

    def out_of_memory(self, error: BaseException, freed: bool) -> bool:
        if self.ledger.relieve() or freed:
            self.account.warn_once(
                "memory",
                "an allocation failed, so optional tensors were dropped and the budget lowered "
                f"to {format_size(self.ledger.ceiling)} for a while. The numbers are the same.",
            )
            return True
        if not any("relight" in note for note in getattr(error, "__notes__", ())):
            weights = sum(p.nbytes for p in self.account.parameters() if type(p.data) is Tensor)
            add_note(
                error,
                f"relight: even the floor does not fit{self._batch()}. Weights take "
                f"{format_size(weights)}, with gradients and optimizer state on top, and the "
                f"step holds {format_size(self.ledger.used)} that cannot be replayed. "
                f"{self._advice()}",
            )
        return False

    def _batch(self) -> str:
        shape = " x ".join(map(str, self.log.batch))
        return f" (block inputs of {shape})" if shape else ""

    def _advice(self) -> str:
        log, options = self.log, self.account.options
        if not options.chunk_loss and 2 * log.head_bytes > log.peak:
            return f"The logits take {format_size(log.head_bytes)} of it: try chunk_loss=True."
        offload = self.ledger.device.type == "cuda" and not options.offload
        return f"Try a smaller or shorter batch{', or offload=True' if offload else ''}."
