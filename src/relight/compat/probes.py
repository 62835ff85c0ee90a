"""Tries each private behaviour of torch that the numbers rest on, on a few bytes.

No probe runs a backward: that would start autograd's threads, after which a process cannot fork.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from relight.compat import private, settings
from relight.compat.private import version_counter


def ones(device: torch.device) -> Tensor:
    return torch.ones(4, dtype=torch.float32, device=device)


def _copy_on_write(device: torch.device) -> bool:
    tensor = ones(device)
    address, twin = private.data_address(tensor), private.lazy_clone(tensor)
    (tensor + 1).add_(tensor)
    survives_reads = private.is_copy_on_write(tensor)
    tensor.data.add_(1)
    is_separate = not private.is_copy_on_write(tensor) and torch.equal(twin, ones(device))
    is_in_place = twin.data_ptr() == address and not private.is_copy_on_write(twin)
    return survives_reads and is_separate and is_in_place


def _version_counters(device: torch.device) -> bool:
    tensor = ones(device)
    counter, version = version_counter(tensor), tensor._version
    tensor[:1].add_(1)
    return version != tensor._version == counter._version and not counter.numel()


def _storage_identity(device: torch.device) -> bool:
    tensor = ones(device)
    storage, alias = tensor.untyped_storage(), tensor[1:]
    return alias.untyped_storage() is storage and private.storage_users(storage) == 2


def _saved_tensor_hooks(device: torch.device) -> bool:
    def unpack(_: object) -> Tensor:
        return 2 * ones(device)

    private.push_saved_hooks(lambda _: None, unpack)
    try:
        hooks, node = private.top_saved_hooks(), ones(device).requires_grad_().sin().grad_fn
    finally:
        private.pop_saved_hooks()
    saved: Tensor = getattr(node, "_saved_self")  # noqa: B009
    return hooks is not None and hooks[1] is unpack and torch.equal(saved, unpack(None))


def _settings(_: torch.device) -> bool:
    before = settings.all_settings()
    with settings.Switcher() as switcher:
        switcher.set((False,))
        is_set = not torch.is_grad_enabled()
    return is_set and settings.all_settings() == before


PROBES: dict[str, Callable[[torch.device], bool]] = {
    "copy-on-write storage": _copy_on_write,
    "version counters": _version_counters,
    "the identity of storages": _storage_identity,
    "saved-tensor hooks": _saved_tensor_hooks,
    "backend switches": _settings,
}
