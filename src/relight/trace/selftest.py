"""Whether tapes can be trusted on this torch: its probes, and a tape of two calls."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor

from relight.compat import patches, private
from relight.compat.probes import PROBES, ones
from relight.errors import warn
from relight.replay.tape import Tape
from relight.trace import recorder
from relight.trace.request import Request


def _function_interception(device: torch.device) -> bool:
    seen = []

    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, tensor: Tensor) -> Tensor:
            assert recorder.current.recorder is not None
            tracker = recorder.current.recorder.writer.tracker
            seen.append((tracker.blamed == "Probe", bool(tracker.exposed)))
            return tensor.clone()

    def block() -> None:
        saved = ones(device).requires_grad_().exp()
        Probe.apply(saved)
        patches.unpatched_apply(Probe)(saved)  # as an alias would

    recorder.intercept()
    recorder.record(Request(), device, block)
    return seen == [(True, False), (False, True)]


def _recording_and_replay(device: torch.device) -> bool:
    tapes: list[Tape] = []

    class Noting(Request):
        def recorded(self, tape: Tape, example: object) -> None:
            tapes.append(tape)

    tensor = ones(device).requires_grad_()
    result = recorder.record(Noting(), tensor.device, lambda: tensor.exp().sin())
    names = [node.name for node in tapes.pop().layout.graph.nodes]
    return names == ["exp", "sin"] and torch.equal(result.grad_fn._saved_self, tensor.exp())


def _first_failure(device: torch.device) -> str:
    if private.missing:
        return f"it has no {private.missing[0]}"
    own = {
        "the interception of Functions": _function_interception,
        "recording and replay": _recording_and_replay,
    }
    for name, probe in (PROBES | own).items():
        try:
            with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
                has_passed = probe(device)
            if not has_passed:
                return f"its probe of {name} failed"
        except Exception as error:
            return f"its probe of {name} raised {error!r}"
    return ""


@cache
def _result(device: torch.device) -> str:
    # A thread of its own is outside the caller's modes, hooks, autocast and transforms.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(_first_failure, device).result()


_warned = False
_lock = threading.RLock()
_CPU = torch.device("cpu")


def failure(device: torch.device = _CPU) -> str:
    """Why tapes cannot be trusted on this torch and device, or nothing. It warns the first time."""
    global _warned
    with _lock:
        why = _result(device if device.type == "cuda" else _CPU)
    if why and not _warned:
        _warned = True
        warn(
            f"torch {torch.__version__} is not as relight expects: {why}. So torch's own "
            "non-reentrant checkpointing is used, with no budget and no chunked loss. Upgrade "
            "relight, or install a torch that it was tested with (2.11 to 2.14)."
        )
    return why
