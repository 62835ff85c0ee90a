"""How many chunks the loss takes, and its lines on the ledger."""

from contextlib import AbstractContextManager

from torch import Tensor

from relight.plan.costs import speeds_of
from relight.plan.profile import profile_of
from relight.runtime import part
from relight.runtime.manager import Manager

_CALLS_PER_CHUNK = 40
_MOST_CHUNKS = 256


class LossRoom:
    """The `loss.chunks.Room` of one head call."""

    def __init__(self, manager: Manager, hidden: Tensor, caller: object) -> None:
        self.account = manager.account(hidden.device, caller)
        manager.head_ratio = 0.0

    def chunks(self, rows: int, row_bytes: int, fixed_bytes: int, weight_bytes: int) -> int:
        """Fewer chunks stream the head's weights less often, but push out kept tensors."""
        account, ledger = self.account, self.account.ledger
        speeds = speeds_of(ledger.device.type)
        chunk_seconds = 2 * weight_bytes / speeds.bandwidth + _CALLS_PER_CHUNK * speeds.per_call
        # The last block's backward will take this much anyway, so smaller chunks gain nothing.
        layouts = [entry.layout for entry in account.journal.entries[-1:] if entry.layout]
        free = sum(profile_of(layout).least_forward_peak for layout in layouts) // 2
        count = 1
        while True:
            nbytes = -(-rows // count) * row_bytes
            if nbytes <= free or count >= min(rows, _MOST_CHUNKS):
                break
            worth = count * chunk_seconds / (nbytes / 2)  # what doubling costs per byte freed
            if ledger.evict(fixed_bytes + nbytes, account.limit, dearest=worth):
                break
            count *= 2
        account.make_room(fixed_bytes + nbytes, least=fixed_bytes + min(nbytes, free))
        account.journal.loss_chunks = count
        account.journal.head_bytes = max(account.journal.head_bytes, fixed_bytes + nbytes)
        return count

    def hold(self, tensor: Tensor) -> None:
        self.account.ledger.count_storage(tensor)

    def unwatched(self) -> AbstractContextManager[None]:
        return part.unwatched()
