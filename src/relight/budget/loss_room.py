"""How many chunks the loss takes, and its lines on the ledger."""

from torch import Tensor

from relight.budget import messages, policy
from relight.budget.books import Books
from relight.budget.gauge import can_follow
from relight.budget.intervals import LOSS, OUTSIDE_BLOCKS
from relight.budget.ledger import ledger_of
from relight.budget.step import Step
from relight.compat import private
from relight.compat.devices import rates_of
from relight.plan.profile import profile_of
from relight.sizes import format_size

LOSS_BYTES_PER_LOGIT = 12  # backward holds the log-softmax and two gradients, all in float32
_CALLS_PER_CHUNK = 40
_INPUTS_IN_A_BLOCK = 32


class Room:
    """Sizes a loss without gradients: a chunk takes about what a block's own work does."""

    def __init__(self, books: Books, hidden: Tensor) -> None:
        self.books, self.input_bytes, self._device = books, hidden.nbytes, hidden.device
        self._may_chunk = books.options.chunk_loss

    def may_chunk(self, *sizes: int) -> bool:
        """Whether a loss with tensors of these sizes is chunked: if asked, or to survive."""
        if not self._may_chunk and ledger_of(self._device).cannot_hold(*sizes):
            self.books.warner.once("chunks", messages.last_resort("loss is chunked", "chunk_loss"))
            self._may_chunk = True
        return self._may_chunk

    def chunks(self, rows: int, row_bytes: int, fixed_bytes: int, weight_bytes: int) -> int:
        budget = self.books.options.budget
        budget = budget if isinstance(budget, int) else self.books.logbook.last.budget
        room = _INPUTS_IN_A_BLOCK * self.input_bytes
        least = policy.least_chunk_bytes(rows, row_bytes, min(room, budget or room))
        return -(-rows * row_bytes // least)

    def hold(self, tensor: Tensor) -> None:
        """Counts `tensor` against the budget until backward."""

    def fits_whole(self, logits: int) -> bool:
        return False

    def goes_whole(self, logits: int, itemsize: int, cause: str) -> None:
        """Makes room for logits that are about to be computed in full, as `cause` needs."""


class LossRoom(Room):
    """What one call of the head asks of the budget."""

    def __init__(self, step: Step, hidden: Tensor) -> None:
        super().__init__(step.books, hidden)
        self.step = step

    def chunks(self, rows: int, row_bytes: int, fixed_bytes: int, weight_bytes: int) -> int:
        step, log = self.step, self.step.log
        if not self._is_late():
            step.intervals.arrive(LOSS, "chunks", self.input_bytes)
        speeds = rates_of(step.ledger.device.type)
        seconds = 2 * weight_bytes / speeds.bandwidth + _CALLS_PER_CHUNK * speeds.per_call
        block_peak, rebuild = 0, 0.0
        if log.entries and (last := log.entries[-1]).layout:
            profile = profile_of(last.layout)
            block_peak = profile.least_forward_peak
            rebuild = profile.forward_seconds / max(last.input_bytes, 1) if step.limit else 0.0
        least = policy.least_chunk_bytes(rows, row_bytes, block_peak)
        options = list(policy.loss_chunks(rows, row_bytes, fixed_bytes, least, seconds, rebuild))
        count, need, _ = step.ledger.first_that_fits(options, step.limit)
        if self._is_late():
            return count
        log.loss_chunks = count
        log.larger_heads = [(each.dearest, int(each.need)) for each in options]
        step.make_room(need)
        log.head_bytes = max(log.head_bytes, int(need))
        log.least_head_bytes = min(fixed_bytes + least, int(need))
        log.least_chunk_bytes = max(0, log.least_head_bytes - fixed_bytes)
        return log.loss_chunks

    def hold(self, tensor: Tensor) -> None:
        self.step.ledger.count_storage(tensor)

    def fits_whole(self, logits: int) -> bool:
        """Whether a loss over this many whole logits would push nothing out."""
        return self.step.memory.fits(policy.WHOLE_COPIES * 4 * logits)

    def goes_whole(self, logits: int, itemsize: int, cause: str) -> None:
        step = self.step
        if self._is_late():
            return
        need = logits * (itemsize + LOSS_BYTES_PER_LOGIT)
        if step.books.options.chunk_loss and not self.fits_whole(logits):
            step.books.left_out(
                "head",
                f"chunk_loss=True cannot chunk this loss: {cause} needs the whole logits, which "
                f"take {format_size(need)} with their gradients. The budget makes room for them.",
            )
        step.intervals.arrive(OUTSIDE_BLOCKS, "the head", self.input_bytes)
        step.make_room(0 if can_follow() else need)

    def _is_late(self) -> bool:
        """Whether the step is over, as when a loop reads the logits for its metrics."""
        return self.step.ledger.backward_seen and private.backward_id() < 0
