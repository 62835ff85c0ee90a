"""Each finding that two runs can show. One fault gives one error, and not its consequences."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from relight.compat import modules
from relight.integrations.switches import raised_stock_flags
from relight.model.discovery import NoBlocksError, find_blocks
from relight.model.forward import manager_of
from relight.sizes import format_size
from relight.tools.check.findings import Finding
from relight.tools.check.runs import Run

_USE_RELIGHT = "Use relight.enable(model), which never runs a block's Python twice."
_HALF = {torch.float16, torch.bfloat16}
_NEXT_TO_NOTHING = 0.85  # of the plain run's memory is still held
_LOSS_COPIES = 3


def nothing_trainable(model: nn.Module) -> Finding | None:
    if any(parameter.requires_grad for parameter in model.parameters()):
        return None
    cause = "no parameter requires a gradient"
    fix = "Call requires_grad_() on what should train, or add adapters."
    if any("lora_" in name for name, _ in model.named_parameters()):
        cause += ", not even the adapters"
        fix = (
            "prepare_model_for_kbit_training freezes everything, so call it before get_peft_model. "
            "Load a saved adapter with is_trainable=True."
        )
    return Finding("nothing-trainable", "error", type(model).__name__, cause, fix)


def overflow(run: Run) -> Finding | None:
    assert run.loss is not None
    bad = next((name for name, grad in run.gradients.items() if not grad.isfinite().all()), None)
    if bad is None and run.loss.isfinite().all():
        return None
    first = next(((name, dtype) for name, dtype, finite in run.finite if not finite), None)
    if first and not run.loss.isfinite().all():
        place, cause = (
            first[0] or "the model",
            f"its {first[1]} output is the first not to be finite",
        )
    elif bad is not None and run.loss.isfinite().all():
        place, cause = bad.rpartition(".")[0] or bad, "its gradient is the first not to be finite"
    else:
        place, cause = "the loss", "the loss is not finite, though every module's output is"
    if torch.float16 in run.dtypes():
        fix = "fp16 ends at 65504, and no loss scale helps a forward that overflows. Train in bf16."
    else:
        fix = "Look at the weights and inputs of that place, and at labels that are all ignored."
    return Finding("overflow", "error", place, f"{cause}, with or without checkpointing", fix)


def no_gradient(model: nn.Module, run: Run, plain: Run | None) -> Finding | None:
    trainable = [name for name, each in model.named_parameters() if each.requires_grad]
    lost = [name for name in plain.gradients if name not in run.gradients] if plain else []
    # Sound without a gradient: an idle expert, an unused pooler, a block that LayerDrop skipped.
    skipped = tuple(f"{block}." for block in _block_names(model) if not run.calls[block])
    excused = {n for n in trainable if "expert" in n or "pooler" in n or n.startswith(skipped)}
    missing = [name for name in trainable if name not in run.gradients and name not in excused]
    if run.error is not None or not (lost or missing or not run.has_graph):
        return None
    names = [name for name in trainable if name in set(lost or missing)]
    place = names[0] if run.has_graph else "the loss"
    cause = f"{len(names)} of {len(trainable)} trainable parameters get no gradient"
    cause = cause if run.has_graph else "the loss has no graph"
    if lost:
        cause += ": reentrant checkpointing cuts off a block none of whose inputs requires one"
        fix = "Use relight.enable(model), or use_reentrant=False."
    else:
        cause += ", with or without checkpointing"
        fix = (
            "Look for no_grad, detach, or an adapter that is disabled or not active. "
            "Freeze parameters that this loss is not meant to reach."
        )
    return Finding("no-gradient", "error", place, cause, fix)


def gradients_differ(
    model: nn.Module, run: Run, plain: Run, plain_again: Callable[[], Run]
) -> Finding | None:
    if run.error is not None:
        cause = (
            f"backward raises, where plain training does not: {' '.join(str(run.error).split())}"
        )
        return Finding("gradients-differ", "error", "backward", cause[:400], _fix(model))
    manager = manager_of(model)
    rounds = manager is not None and manager.options.chunk_loss and plain.dtypes() & _HALF
    tolerance = 5e-2 if rounds else 1e-4
    gaps = {name: gap for name, gap in _gaps(run, plain).items() if not gap <= tolerance}
    if gaps:
        # Kernels that add in any order make plain runs differ from each other, too.
        noise = max(_gaps(plain_again(), plain).values())
        gaps = {name: gap for name, gap in gaps.items() if not gap <= 5 * noise}
    if not gaps:
        return None
    blocks = _block_names(model)
    hit = [block for name in gaps for block in blocks if name.startswith(f"{block}.")]
    place = hit[0] if hit else next(iter(gaps))
    cause = (
        f"{len(gaps)} of {len(plain.gradients)} gradients are not those of plain training, by up "
        f"to {max(gaps.values()):.1e} of their size. This is the first place that backward reaches"
        + (f", and the error spreads down to {hit[-1]}" if hit and hit[-1] != place else "")
    )
    return Finding("gradients-differ", "error", place, cause, _fix(model))


def _block_names(model: nn.Module) -> list[str]:
    try:
        return list(find_blocks(model))
    except NoBlocksError:
        return []


def _fix(model: nn.Module) -> str:
    if manager_of(model) is None:
        return f"A block does something else when it runs again. {_USE_RELIGHT}"
    return "Look for a wrong relight.replayable(), or pass the suspect tensor to relight.pin()."


def _gaps(run: Run, plain: Run) -> dict[str, float]:
    norms = {name: _norm(each) for name, each in plain.gradients.items()}
    # A gradient that is zero in theory, such as a key's bias, is all rounding.
    least = 1e-3 * max(norms.values(), default=0.0) or 1e-30
    return {
        name: _norm(run.gradients.get(name, 0) - want) / max(norms[name], least)
        for name, want in plain.gradients.items()
    }


def _norm(tensor: Tensor) -> float:
    return float(tensor.abs().float().norm())


def state_differs(model: nn.Module, run: Run, plain: Run) -> Iterator[Finding]:
    moved = [
        name
        for name, want in plain.buffers.items()
        if (got := run.buffers.get(name)) is None
        or got.shape != want.shape
        or not torch.allclose(got.double(), want.double(), rtol=1e-4, equal_nan=True)
    ]
    if moved:
        cause = f"{len(moved)} buffers end up unlike in plain training: they move again in backward"
        yield Finding("state-differs", "warning", moved[0], cause, _USE_RELIGHT)
    hooked = [name for name, module in model.named_modules() if modules.has_forward_hooks(module)]
    if twice := [name for name in hooked if run.calls[name] > plain.calls[name]]:
        cause = f"the forward hooks of {len(twice)} modules fire twice, again in backward"
        yield Finding("state-differs", "warning", twice[0], cause, _USE_RELIGHT)


def no_saving(model: nn.Module, run: Run, plain: Run) -> Finding | None:
    manager = manager_of(model)
    if manager is not None and not manager.paused:
        if any(e.kept or (e.untaped and e.layout) for e in manager.books.logbook.last.entries):
            return None  # the budget has room, so holding memory is the point
    elif not (raised_stock_flags(model) or run.stock_checkpoints):
        return None
    logits = _LOSS_COPIES * run.logits_bytes
    if logits > plain.held - run.logits_bytes > 0:
        cause = (
            f"the logits and their loss take {format_size(logits)}, more than all other "
            "activations, and checkpointing does not touch them"
        )
        fix = "Use relight.enable(model, chunk_loss=True)."
        return Finding("no-saving", "warning", "the logits", cause, fix)
    if not run.held > _NEXT_TO_NOTHING * plain.held > 0:
        return None
    cause = f"forward still holds {format_size(run.held)} of {format_size(plain.held)}"
    if manager is not None:
        fix = "relight.report(model) shows what is pinned, and why."
    elif not run.stock_checkpoints:
        cause += ": the switch is on but no block is checkpointed, as happens in eval mode"
        fix = "Call model.train(), or use relight.enable(model), which works in eval mode too."
    else:
        fix = "Checkpoint whole blocks, whose inputs are small beside what they compute."
    return Finding("no-saving", "warning", type(model).__name__, cause, fix)
