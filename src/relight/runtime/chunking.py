"""How many chunks the loss takes, and its lines on the ledger."""

from torch import Tensor

from relight import _torch
from relight.plan.costs import speeds_of
from relight.plan.profile import Profile, profile_of
from relight.runtime import whole_loss
from relight.runtime.manager import Manager
from relight.sizes import format_size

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

    def fits_whole(self, logits: int) -> bool:
        return self.account.ledger.used + 4 * _WHOLE_COPIES * logits <= self.account.limit

    def goes_whole(self, logits: int, itemsize: int, cause: str) -> None:
        account = self.account
        if account.ledger.backward_seen or _torch.backward_id() >= 0:
            return  # the step is over
        need = whole_loss.head_bytes(logits, itemsize)
        if not self.fits_whole(logits):
            account.manager.warn_once(
                "head",
                f"chunk_loss=True cannot chunk this loss: {cause} needs the whole logits, which "
                f"take {format_size(need)} with their gradients. The budget makes room for them.",
            )
        account.journal.head_bytes = max(account.journal.head_bytes, need)
        account.make_room(need)
