"""The private parts of FSDP 1 and 2, by which a unit inside a block is gathered for replay."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

_ONE = "torch.distributed.fsdp._runtime_utils"
_TWO = "torch.distributed.fsdp._fully_shard._fsdp_param_group"


def is_loaded() -> bool:
    return _ONE in sys.modules and _TWO in sys.modules


def movers() -> Iterator[tuple[Any, str, Callable[..., None] | None]]:
    """Gives the owner and name of each function of FSDP's that gathers or frees a unit's weights.

    The one that each forward calls comes with a way to gather again, on the same arguments.
    """
    one, group = sys.modules[_ONE], sys.modules[_TWO].FSDPParamGroup
    yield one, "_unshard", None
    yield one, "_reshard", _gather_flat
    yield group, "unshard", None
    yield group, "wait_for_unshard", _gather_group
    yield group, "reshard", None


def _gather_flat(state: Any, handle: Any, *_: Any) -> None:
    """As FSDP1 prefetches, so that the unit's own backward finds nothing left to gather."""
    before = handle._training_state
    if not handle._prefetched:
        handle._training_state = type(before).BACKWARD_PRE
        sys.modules[_ONE]._unshard(state, handle, state._unshard_stream, state._pre_unshard_stream)
        handle._training_state, handle._prefetched = before, True
    state._device_handle.current_stream().wait_stream(state._unshard_stream)


def _gather_group(group: Any) -> None:
    states = type(group._training_state)
    # FSDP2 frees an idle unit when backward ends, even if no gradient reaches it.
    if group._training_state is not states.PRE_BACKWARD:
        group._training_state = states.IDLE
    group.unshard(group.unshard_async_op)
    group.wait_for_unshard()
