"""Tries each private behaviour of torch that the numbers rest on, once, on a few bytes.

No probe runs a backward: that would start autograd's threads, after which a process cannot fork.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import torch
from torch import Tensor

from relight import _torch
from relight.errors import warn
from relight.tape import ambient, recorder
from relight.tape.storages import witness_of
from relight.tape.tape import Host, Tape


def _ones() -> Tensor:
    return torch.ones(4, dtype=torch.float32, device="cpu")


def _copy_on_write() -> bool:
    tensor = _ones()
    address, twin = _torch.data_address(tensor), _torch.lazy_clone(tensor)
    (tensor + 1).add_(tensor)
    survives_reads = _torch.is_copy_on_write(tensor)
    tensor.data.add_(1)
    is_separate = not _torch.is_copy_on_write(tensor) and torch.equal(twin, _ones())
    is_in_place = twin.data_ptr() == address and not _torch.is_copy_on_write(twin)
    return survives_reads and is_separate and is_in_place


def _version_counters() -> bool:
    tensor = _ones()
    witness, version = witness_of(tensor), tensor._version
    tensor[:1].add_(1)
    return version != tensor._version == witness._version and not witness.numel()


def _storage_identity() -> bool:
    tensor = _ones()
    storage, alias = tensor.untyped_storage(), tensor[1:]
    return alias.untyped_storage() is storage and _torch.storage_users(storage) == 2


def _saved_tensor_hooks() -> bool:
    def unpack(_: object) -> Tensor:
        return 2 * _ones()

    _torch.push_saved_hooks(lambda _: None, unpack)
    try:
        hooks, node = _torch.top_saved_hooks(), _ones().requires_grad_().sin().grad_fn
    finally:
        _torch.pop_saved_hooks()
    saved: Tensor = getattr(node, "_saved_self")  # noqa: B009
    return hooks is not None and hooks[1] is unpack and torch.equal(saved, unpack(None))


def _settings() -> bool:
    before = ambient.all_settings()
    with ambient.Switchboard() as switchboard:
        switchboard.set((False,))
        is_set = not torch.is_grad_enabled()
    return is_set and ambient.all_settings() == before


def _function_interception() -> bool:
    seen = []

    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, tensor: Tensor) -> Tensor:
            assert recorder.current.recorder is not None
            storages = recorder.current.recorder.writer.storages
            seen.append((storages.context == "Probe", bool(storages.exposed)))
            return tensor.clone()

    def block() -> None:
        saved = _ones().requires_grad_().exp()
        Probe.apply(saved)
        _torch.apply_function(Probe, saved)  # as an alias would

    recorder.intercept()
    recorder.record(Host(), torch.device("cpu"), block)
    return seen == [(True, False), (False, True)]


def _recording_and_replay() -> bool:
    tapes: list[Tape] = []

    class Noting(Host):
        def recorded(self, tape: Tape) -> None:
            tapes.append(tape)

    tensor = _ones().requires_grad_()
    result = recorder.record(Noting(), tensor.device, lambda: tensor.exp().sin())
    names = [node.name for node in tapes[0].layout.graph.nodes]
    return names == ["exp", "sin"] and torch.equal(result.grad_fn._saved_self, tensor.exp())


_PROBES: dict[str, Callable[[], bool]] = {
    "copy-on-write storage": _copy_on_write,
    "version counters": _version_counters,
    "the identity of storages": _storage_identity,
    "saved-tensor hooks": _saved_tensor_hooks,
    "backend switches": _settings,
    "the interception of Functions": _function_interception,
    "recording and replay": _recording_and_replay,
}


def _first_failure() -> str:
    if _torch.missing:
        return f"it has no {_torch.missing[0]}"
    for name, probe in _PROBES.items():
        try:
            if not probe():
                return f"its probe of {name} failed"
        except Exception as error:
            return f"its probe of {name} raised {error!r}"
    return ""


@cache
def _result() -> str:
    # A thread of its own is outside the caller's modes, hooks, autocast and transforms.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(_first_failure).result()


_warned = False


def failure() -> str:
    """Why tapes cannot be trusted on this torch, or nothing. It warns the first time."""
    global _warned
    if (why := _result()) and not _warned:
        _warned = True
        warn(
            f"torch {torch.__version__} is not as relight expects: {why}. So torch's own "
            "non-reentrant checkpointing is used, with no budget and no chunked loss. Upgrade "
            "relight, or install a torch that it was tested with (2.11 to 2.14)."
        )
    return why
