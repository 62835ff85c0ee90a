"""One watched forward and backward, as the model is set up or plainly."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from relight.compat import patches, private
from relight.integrations.switches import raised_stock_flags
from relight.integrations.transformers import is_pretrained_model
from relight.model.compiling import eagerly
from relight.model.forward import wrappers_in
from relight.tools.check.snapshot import restored
from relight.trace import recorder
from relight.values.kinds import bytes_of, is_dense

LossFunction = Callable[[Any], Tensor]


@dataclass
class Run:
    loss: Tensor | None = None
    has_graph: bool = False
    error: Exception | None = None  # from backward
    gradients: dict[str, Tensor] = field(default_factory=dict)  # in the order that they arrived
    buffers: dict[str, Tensor] = field(default_factory=dict)
    calls: Counter[str] = field(default_factory=Counter)
    finite: list[tuple[str, torch.dtype, Tensor]] = field(default_factory=list)
    held: int = 0  # bytes, after forward
    logits_bytes: int = 0
    stock_checkpoints: int = 0

    def dtypes(self) -> set[torch.dtype]:
        return {dtype for _, dtype, _ in self.finite}


def run_step(
    model: nn.Module,
    loss_fn: LossFunction,
    owners: Sequence[Any],
    left_out: Sequence[Any],
    plainly: bool,
    uncached: Sequence[Any] = (),
) -> Run:
    """Runs a step and leaves no trace of it. The configs in `uncached` ask for no cache in it."""
    run, order = Run(), list[str]()
    trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
    with ExitStack() as stack:
        stack.enter_context(restored([model, *owners], left_out))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(eagerly())
        if plainly:
            _switch_off(model, stack)
        for config in uncached:
            # Not by `mock.patch`, which cannot undo what a config passes on to another.
            stack.callback(setattr, config, "use_cache", config.use_cache)
            config.use_cache = False
        for name, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                stack.enter_context(module.register_forward_pre_hook(partial(_count, run, name)))
                stack.enter_context(module.register_forward_hook(partial(_look, run, name)))
        for name, parameter in trainable.items():
            stack.enter_context(parameter.register_hook(partial(_note_arrival, order, name)))
        device = next(iter(trainable.values())).device
        with patches.watch_stock_checkpoints(plainly) as calls, _weigh(run, device):
            loss = _scalar(loss_fn(model))
        run.loss, run.has_graph = loss.detach().cpu(), loss.requires_grad
        run.stock_checkpoints = len(calls)
        try:
            if run.has_graph:
                loss.backward()
        except RuntimeError as error:
            if plainly:
                raise
            run.error = error.with_traceback(None)
        for name in dict.fromkeys(order):
            if (gradient := trainable[name].grad) is not None:
                run.gradients[name] = gradient.detach().to_dense().cpu()
        run.buffers = {name: each.to("cpu", copy=True) for name, each in model.named_buffers()}
    return run


def caching_configs(model: nn.Module) -> list[Any]:
    """Finds the configs that ask for a key-value cache, which any checkpointing turns off."""
    configs = [each.config for each in model.modules() if is_pretrained_model(each)]
    return [each for each in configs if getattr(each, "use_cache", None) is True]


def _scalar(loss: Any) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        what = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise TypeError(
            f"loss_fn must return the loss as a tensor of one element, not {what}. For a "
            "transformers model: lambda model: model(**batch).loss, with labels in the batch."
        )
    return loss


def _note_arrival(order: list[str], name: str, _: Tensor) -> None:
    order.append(name)


def _count(run: Run, name: str, *_: Any) -> None:
    run.calls[name] += 1


def _look(run: Run, name: str, module: nn.Module, _: Any, result: Any) -> None:
    if private.backward_id() >= 0:
        return
    with recorder.paused(), torch.no_grad():
        for each in private.tree_leaves(result):
            if isinstance(each, Tensor) and is_dense(each) and each.is_floating_point():
                if each.numel():
                    extremes = torch.stack(torch.aminmax(each.detach()))
                    run.finite.append((name, each.dtype, extremes.isfinite().all()))
                if isinstance(module, nn.Linear) and name.rpartition(".")[2] in _HEADS:
                    run.logits_bytes = max(run.logits_bytes, 4 * bytes_of(each) // each.itemsize)


_HEADS = {"lm_head", "embed_out", "head", "output", "output_layer", "decoder"}


def _switch_off(model: nn.Module, stack: ExitStack) -> None:
    """Turns off relight and the libraries' own checkpointing, until `stack` closes."""
    stack.enter_context(mock.patch.object(recorder.current, "off", True))
    for module, flag in raised_stock_flags(model):
        stack.enter_context(mock.patch.object(module, flag, False))
    for manager in {each.manager for _, each in wrappers_in(model) if not each.manager.paused}:
        stack.enter_context(mock.patch.object(manager, "paused", True))


@contextmanager
def _weigh(run: Run, device: torch.device) -> Iterator[None]:
    if device.type == "cuda":
        before = torch.cuda.memory_allocated(device)
        yield
        run.held = torch.cuda.memory_allocated(device) - before
    elif private.profiler_running():
        yield  # a second profiler would end the user's
    else:
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            yield
        results: Any = profile.kineto_results
        run.held = sum(each.nbytes() for each in results.events() if each.name() == "[memory]")
