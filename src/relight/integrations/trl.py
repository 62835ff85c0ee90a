"""TRL's offloading, and its fused head. Checked against TRL 1.20.

The head takes its loss in tiles of logits. A tile has up to 4096 tokens by 32768 words, and so is
the floor of many a step. With `chunk_loss=True` the budget chooses its width.
"""

import inspect
import sys
import threading
from dataclasses import replace
from typing import Any
from weakref import ReferenceType, ref

import torch

from relight.budget.loss_room import LossRoom
from relight.budget.step import Step
from relight.compat import private
from relight.model.manager import Manager
from relight.trace import recorder

_OFFLOADING = "trl.models.activation_offloading"
_NAME = "ChunkedLogProbFunction"
# Of a tile, in float32, where no Triton kernel works on it in place.
_USUAL_COPIES, _MOST_COPIES = 8, 11
_TOKENS, _WORDS = 4096, 32768  # of a tile
_ALIGNMENT = 8  # of a tile's width, for tensor cores


class _LastModel(threading.local):
    manager: ReferenceType[Manager] | None = None


_thread = _LastModel()


def model_runs(manager: Manager) -> None:
    """TRL calls the decoder, and then reads the head's weight without calling the head."""
    _thread.manager = ref(manager)
    hooks = private.top_saved_hooks()
    # Its hooks never see what a tape holds, so the tapes must offload by themselves.
    if (
        hooks
        and getattr(hooks[0], "__module__", "") == _OFFLOADING
        and manager.options.offload is None
    ):
        manager.account.configure(replace(manager.options, offload=True))


def usual_tile_bytes(tokens: int, words: int, on_gpu: bool) -> int:
    return 4 * min(tokens, _TOKENS) * min(words, _WORDS) * (1 if on_gpu else _USUAL_COPIES)


def _waiting_step(device: torch.device) -> Step | None:
    manager = _thread.manager() if _thread.manager else None
    step: Step | None = manager.books.steps.get(device) if manager else None
    if step is None or step.number != step.ledger.step or step.ledger.backward_seen:
        return None
    return step


def _with_narrower_tiles(function: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    if not function.__module__.startswith("trl."):
        return args
    given = dict(zip(list(inspect.signature(function.forward).parameters)[1:], args, strict=False))
    if not given.keys() >= {"hidden", "weight", "chunk_size"}:
        return args
    hidden, weight = given["hidden"], given["weight"]
    if (step := _waiting_step(hidden.device)) is None or not (hidden.numel() and weight.numel()):
        return args
    tokens = min(
        len(hidden), getattr(sys.modules[function.__module__], "TOKEN_CHUNK_SIZE", _TOKENS)
    )
    words = len(weight)
    tile = 4 * tokens * min(words, given["chunk_size"])
    if not step.books.options.chunk_loss:
        step.log.logits_bytes = max(
            step.log.logits_bytes, tile * (1 if hidden.is_cuda else 3)
        )  # so that the advice is right
        return args
    step.log.own_tiles_bytes = tile * (1 if hidden.is_cuda else _USUAL_COPIES)
    trained = [each for each in (hidden, weight) if each.requires_grad and torch.is_grad_enabled()]
    count = LossRoom(step, hidden).chunks(
        rows=words,
        row_bytes=4 * tokens * (1 if hidden.is_cuda else _MOST_COPIES),
        fixed_bytes=sum(4 * each.numel() for each in trained),
        weight_bytes=hidden.nbytes,  # what every tile reads again
    )
    width = _ALIGNMENT * max(1, -(-words // count) // _ALIGNMENT)
    given["chunk_size"] = min(given["chunk_size"], width)
    return (*given.values(), *args[len(given) :])


recorder.rewrites[_NAME] = _with_narrower_tiles
