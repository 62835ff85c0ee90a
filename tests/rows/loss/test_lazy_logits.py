"""Whatever is done to lazy logits gives plain training's gradients, or raises."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import ROOT, assert_same_as_plain, causal_model, python, tokens
from torch.utils.checkpoint import checkpoint

import relight
from relight.compat import patches

pytestmark = pytest.mark.filterwarnings("ignore:.*cannot chunk this loss")


def small():
    model = causal_model(vocab_size=1500, num_hidden_layers=2)
    model.shift = torch.nn.Parameter(torch.randn(1500))
    return model


def assert_use_matches(use, budgets=("min",)):
    def step(model):
        result = model(**tokens())
        extra = use(result.logits, model.shift)
        (result.loss + extra).backward()
        return extra

    assert_same_as_plain(small, step, budgets, 1, 2e-5, chunk_loss=True)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.clone())
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0] ** 2 * gradient


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


class DoubleInPlace(Double):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)


def energy(x):
    return x.square().mean()


def written_before_a_function(logits, shift, apply=lambda f, x: f.apply(x)):
    logits.add_(shift)
    return energy(apply(Cube, logits))


def written_after_a_function(logits, shift, apply=lambda f, x: f.apply(x)):
    doubled = apply(Double, logits)
    logits.mul_(3)
    return energy(doubled) + energy(logits)


def written_by_a_function(logits, shift, apply=lambda f, x: f.apply(x)):
    apply(DoubleInPlace, logits)
    return energy(logits)


def written_through_a_view(logits, shift):
    logits[:, 1:].mul_(3)
    return energy(logits)


def written_through_a_detached_view(logits, shift):
    detached = (logits * 2).detach()
    detached[:, 1:].add_(shift)
    return energy(detached)


def made_a_leaf(logits, shift):
    leaf = logits.detach()
    same = leaf.float()
    leaf.requires_grad_()
    assert same.requires_grad and leaf.is_leaf
    return (torch.autograd.grad(energy(same), leaf)[0] * shift).sum()


def detached_in_place(logits, shift):
    logits.detach_()
    assert not logits.requires_grad and logits.grad_fn is None
    return energy(logits + shift)


def transposed_in_place(logits, shift):
    detached = logits.detach()
    logits.transpose_(0, 1)
    assert (logits.shape[:2], len(logits), detached.shape[:2]) == ((24, 2), 24, (2, 24))
    return energy(logits[3] * detached[:, 0])


def sliced_by_a_tensor_that_changes(logits, shift):
    stop = torch.tensor(9)
    part = logits[:, stop - 4 : stop]
    stop += 3
    return energy(part)


def cast_to_its_own_dtype_without_gradients(logits, shift):
    with torch.no_grad():
        same = logits.float().contiguous()
    return energy(same)


def capped(logits):
    return energy(logits.tanh() * 2) + logits.logsumexp(-1).mean()


@pytest.mark.parametrize(
    "use",
    [
        written_before_a_function,
        written_after_a_function,
        written_by_a_function,
        written_through_a_view,
        written_through_a_detached_view,
        made_a_leaf,
        detached_in_place,
        transposed_in_place,
        sliced_by_a_tensor_that_changes,
        cast_to_its_own_dtype_without_gradients,
    ],
)
def test_uses_that_need_the_real_logits(use):
    assert_use_matches(use)


@pytest.mark.parametrize(
    "run",
    [
        partial(checkpoint, capped, use_reentrant=False),
        partial(checkpoint, capped, use_reentrant=True),
        partial(checkpoint, lambda x: x.logsumexp(-1).square().mean(), use_reentrant=False),
        partial(relight.checkpoint, capped),
        lambda logits: torch.compile(capped, backend="eager")(logits),
    ],
    ids=["non-reentrant", "reentrant", "per row", "relight", "compiled"],
)
def test_logits_given_to_a_checkpoint_or_a_compiled_function(run):
    assert_use_matches(lambda logits, _: run(logits))


def test_a_checkpoint_around_the_whole_model():
    def step(model):
        def losses(batch):
            result = model(**batch)
            return result.loss.square() + result.logits.logsumexp(-1).square().mean()

        checkpoint(losses, tokens(), use_reentrant=False).backward()

    assert_same_as_plain(small, step, ["min", 2**30], 2, 2e-5, chunk_loss=True)


def test_a_function_that_escapes_the_patch_is_right_or_raises():
    """As one does on torch 2.14 whose `apply` was bound before `enable`."""

    def escaped(function, *args):
        return patches.unpatched_apply(function)(*args)

    assert_use_matches(lambda logits, _: energy(escaped(Double, logits).mul_(3)))
    assert_use_matches(lambda logits, _: energy(escaped(Cube, logits[:, 1:])))
    for use in (written_before_a_function, written_after_a_function, written_by_a_function):
        with pytest.raises(RuntimeError, match=r"bound before relight|marked as dirty"):
            assert_use_matches(partial(use, apply=escaped))


@pytest.mark.parametrize(
    "ask",
    [
        torch.autograd.grad,
        lambda loss, logits: torch.autograd.grad(loss, inputs=[logits]),
        lambda loss, logits: loss.backward(inputs=[logits]),
    ],
)
def test_a_gradient_that_would_lack_the_chunked_loss_raises(ask):
    result = relight.enable(small(), "min", chunk_loss=True)(**tokens())
    with pytest.raises(RuntimeError, match="never see the loss's gradient"):
        ask(result.loss + energy(result.logits), result.logits)


@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_batched_gradients(reduction, mapped):
    def step(model):
        batch = tokens()
        logits, target = model(**batch).logits.flatten(0, 1), batch["labels"].flatten()
        loss = F.cross_entropy(logits, target, reduction=reduction)
        inputs = [model.lm_head.weight, model.model.norm.weight]
        slopes = partial(torch.autograd.grad, loss, inputs, retain_graph=True)
        slopes = torch.vmap(slopes) if mapped else partial(slopes, is_grads_batched=True)
        return [slopes(torch.randn(3, *loss.shape)) for _ in range(2)]

    assert_same_as_plain(small, step, ["min"], 1, 2e-5, chunk_loss=True)


@pytest.mark.parametrize("engines", [("ddp", "fsdp2"), ("zero3",)], ids=" ".join)
def test_logits_that_carry_an_engines_nodes(engines):
    if "zero3" in engines:
        pytest.importorskip("deepspeed")
    result = python(ROOT / "tests" / "programs" / "sharded_head.py", *engines, processes=2)
    assert result.returncode == 0, result.stderr[-6000:]
    assert result.stdout.count("passed") == 2 * len(engines)


def test_a_float32_head_keeps_its_precision_under_the_autocast_of_a_loss():
    def step(model):
        ids = tokens(4, 64)["input_ids"]
        logits = model(input_ids=ids).logits
        with torch.autocast("cpu", torch.bfloat16):
            loss = F.cross_entropy(logits.flatten(0, 1), ids.flatten())
        (100 * loss).backward()

    assert_same_as_plain(small, step, ["min"], 1, 2e-5, chunk_loss=True)
