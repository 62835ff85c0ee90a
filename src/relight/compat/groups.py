"""Noticing that a process has talked to other ranks, whatever code did it.

A backend numbers the collectives that it runs. Only private names lead to those numbers, and to
the list of all groups.
"""

import itertools
from typing import Any

import torch
from torch import Tensor

from relight.compat.patching import announce, once

_distributed: Any = torch.distributed
_ever_more = itertools.count()
_sends = [0]  # and receives, which NCCL does not number


def _has_ranks() -> bool:
    return bool(_distributed.is_available() and _distributed.is_initialized())


def world_size() -> int:
    return int(_distributed.get_world_size()) if _has_ranks() else 1


def count() -> int:
    """A number that moves whenever this process communicates."""
    if not _has_ranks():
        return 0
    _count_sends()
    groups = list(_distributed.distributed_c10d._world.pg_map.items())
    real = [group for group, (backend, _) in groups if backend != "fake" and group.size() > 1]
    return _sends[0] + sum(map(_count_in, real))


def _count_in(group: Any) -> int:
    try:
        backends = map(group._get_backend, group._device_types)
        return sum([each._get_sequence_number_for_group() for each in backends])
    except (AttributeError, RuntimeError):  # it numbers nothing, so it may always have communicated
        return next(_ever_more)


@once
def _count_sends() -> None:
    def count_one(_: object) -> None:
        _sends[0] += 1

    for name in ("send", "recv", "recv_anysource"):
        announce(_distributed.ProcessGroup, name, count_one)


def has_other_ranks(item: Any) -> bool:
    """Whether it is a group or a mesh of several."""
    if not _distributed.is_available():
        return False
    kinds = _distributed.ProcessGroup, _distributed.DeviceMesh
    return issubclass(type(item), kinds) and item.size() > 1


def is_work(item: Any) -> bool:
    """Whether it is the handle of a collective that may still be running."""
    return _distributed.is_available() and issubclass(type(item), _distributed.Work)


def wait_for(tensor: Tensor) -> None:
    """Waits for a functional collective that writes `tensor`. On a GPU only the stream waits."""
    torch.ops._c10d_functional.wait_tensor(tensor.detach())
