"""How many chunks the loss takes, and its lines on the ledger."""

from contextlib import AbstractContextManager

from torch import Tensor

from relight.plan.costs import speeds_of
from relight.plan.profile import Profile, profile_of
from relight.runtime import part
from relight.runtime.manager import Manager

_CALLS_PER_CHUNK = 40
_FEWEST_CHUNKS, _MOST_CHUNKS = 4, 256
_TRIFLE = 2**18  # bytes of logits, on which a chunk's calls cost more than its memory could
_WHOLE_COPIES = 8  # more than any loss makes of unchunked logits
_LAST_RESORT = 2


def least_chunk_bytes(rows: int, row_bytes: int, last_block: Profile | None) -> int:
    """The last block's backward takes memory anyway, so chunks far smaller gain nothing."""
    enough = last_block.least_forward_peak // 2 if last_block else 0
    count = 1
    while (nbytes := -(-rows // count) * row_bytes) > enough and count < min(rows, _MOST_CHUNKS):
        count *= 2
    return nbytes


class LossRoom:
    """The `loss.chunks.Room` of one head call."""

    def __init__(self, manager: Manager, hidden: Tensor, caller: object) -> None:
        self.account = manager.account(hidden.device, caller)
        manager.head_ratio = 0.0

    def is_needless(self, logits_bytes: int) -> bool:
        """Whether the logits are a trifle, for which there is ample room."""
        need = self.account.ledger.used + _WHOLE_COPIES * logits_bytes
        return logits_bytes <= _TRIFLE and need <= self.account.limit / 2

    def chunks(self, rows: int, row_bytes: int, fixed_bytes: int, weight_bytes: int) -> int:
        """Fewer chunks stream the head's weights less often, but push out kept tensors."""
        account, ledger = self.account, self.account.ledger
        speeds = speeds_of(ledger.device.type)
        chunk_seconds = 2 * weight_bytes / speeds.bandwidth + _CALLS_PER_CHUNK * speeds.per_call
        last = next((entry for entry in account.journal.entries[-1:] if entry.layout), None)
        profile = profile_of(last.layout) if last and last.layout else None
        least = least_chunk_bytes(rows, row_bytes, profile)
        # Past that point, smaller chunks are still preferred to dropping a block's input.
        rebuild = 0.0
        if last and profile and account.limit:
            rebuild = _LAST_RESORT * profile.forward_seconds / max(last.input_bytes, 1)
        count = _FEWEST_CHUNKS if rows * row_bytes > _TRIFLE else 1
        while True:
            nbytes = -(-rows // count) * row_bytes
            worth = count * chunk_seconds / (nbytes / 2)  # what doubling costs per byte freed
            if count >= min(rows, _MOST_CHUNKS) or (nbytes <= least and worth > rebuild):
                break
            if ledger.evict(fixed_bytes + nbytes, account.limit, dearest=worth):
                break
            count *= 2
        account.make_room(fixed_bytes + nbytes)
        account.journal.loss_chunks = count
        account.journal.head_bytes = max(account.journal.head_bytes, fixed_bytes + nbytes)
        account.journal.least_head_bytes = fixed_bytes + min(least, nbytes)
        return count

    def hold(self, tensor: Tensor) -> None:
        self.account.ledger.count_storage(tensor)

    def unwatched(self) -> AbstractContextManager[None]:
        return part.unwatched()
