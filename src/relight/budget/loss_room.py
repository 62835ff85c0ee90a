"""How many chunks the loss takes, and its lines on the ledger."""

from torch import Tensor

from relight.budget import policy, whole_loss
from relight.budget.step import Step
from relight.compat import private
from relight.plan.costs import speeds_of
from relight.plan.profile import profile_of
from relight.sizes import format_size

_CALLS_PER_CHUNK = 40


class LossRoom:
    """What one call of the head asks of the budget."""

    def __init__(self, step: Step) -> None:
        self.step = step
        step.account.head_ratio = 0.0

    def chunks(self, rows: int, row_bytes: int, fixed_bytes: int, weight_bytes: int) -> int:
        step, log = self.step, self.step.log
        speeds = speeds_of(step.ledger.device.type)
        seconds = 2 * weight_bytes / speeds.bandwidth + _CALLS_PER_CHUNK * speeds.per_call
        block_peak, rebuild = 0, 0.0
        if log.entries and (last := log.entries[-1]).layout:
            profile = profile_of(last.layout)
            block_peak = profile.least_forward_peak
            rebuild = profile.forward_seconds / max(last.input_bytes, 1) if step.limit else 0.0
        least = policy.least_chunk_bytes(rows, row_bytes, block_peak)
        options = policy.loss_chunks(rows, row_bytes, fixed_bytes, least, seconds, rebuild)
        log.loss_chunks, need, _ = step.ledger.first_that_fits(options, step.limit)
        step.make_room(need)
        log.head_bytes = max(log.head_bytes, int(need))
        log.least_head_bytes = min(fixed_bytes + least, int(need))
        return log.loss_chunks

    def hold(self, tensor: Tensor) -> None:
        self.step.ledger.count_storage(tensor)

    def fits_whole(self, logits: int) -> bool:
        """Whether a loss over this many whole logits would push nothing out."""
        return policy.any_loss_fits(self.step.memory, 4 * logits)

    def goes_whole(self, logits: int, itemsize: int, cause: str) -> None:
        """The logits are about to be computed in full, because `cause` needs them."""
        step = self.step
        if step.ledger.backward_seen or private.backward_id() >= 0:
            return  # the step is over
        need = whole_loss.head_bytes(logits, itemsize)
        if not self.fits_whole(logits):
            step.account.warn_once(
                "head",
                f"chunk_loss=True cannot chunk this loss: {cause} needs the whole logits, which "
                f"take {format_size(need)} with their gradients. The budget makes room for them.",
            )
        step.log.head_bytes = max(step.log.head_bytes, need)
        step.make_room(need)
